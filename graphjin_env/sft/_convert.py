"""Choosing the steps that teach the right thing, and writing them."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import itertools
import json
import math
import os
import pickle
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from .._model._checks import require_count, require_finite
from .._model._values import AGENT_STAGE, STEP_STAGES
from .._storage._files import replacing
from .._storage._jsonl import BadRecord, Path
from ..client import Environment
from ..errors import GraphJinError, InvalidRequest
from ._chat import as_one_step
from ._holdout import held_out
from ._sources import Source, read_sources
from ._step import Step
from ._summary import Ledger, Summary

FORMATS = ("messages", "prompt-completion")
TARGETS = ("json", "program")
STAGES = (*STEP_STAGES, AGENT_STAGE)

_encode = json.JSONEncoder(check_circular=False).encode  # what was read from JSON has no cycle


def convert(
    paths: Path | Iterable[Path],
    out: Path = "-",
    *,
    format: str = "messages",
    target: str = "json",
    min_reward: float = 1.0,
    include_failed: bool = False,
    allow_eval_side: bool = False,
    holdout: Path | Environment | None = None,
    stage: str | None = None,
    best_of: int | None = None,
    dedupe: bool = False,
    drop_errors: bool = False,
    skip_bad_lines: bool = False,
    keep_reasoning: bool = False,
    metadata: bool = True,
) -> Summary:
    """Write one record to `out` for each usable model step in `paths`, which are exports or run logs.

    An episode of `chat_agent` is one record with `tools`, or one for each model call as "prompt-completion".
    "-" is standard input or output. A file appears whole or not at all. If nothing is kept, it raises
    GraphJinError with the summary as its message.

    Args:
        format: "messages", or "prompt-completion", for which TRL masks the prompt.
        target: "json" is the completion as the server parses it, and "program" is the bare JavaScript.
        min_reward: Drop episodes with a lower reward.
        include_failed: Keep episodes that did not pass.
        allow_eval_side: Keep episodes that say they are from the held-out side.
        holdout: Drop the eval tasks of a split: "auto:0.8", a split file, or the eval server or its URL.
        stage: Keep only this stage's steps. Those of `chat_agent` have the stage "agent".
        best_of: Keep only this many of each task's best episodes.
        dedupe: Drop steps that repeat an earlier one exactly.
        drop_errors: Drop steps that an export marks as ending in an error, and a chat's tool calls that failed.
        skip_bad_lines: Count damaged records and go on.
        keep_reasoning: Put a completion's thought before it, between <think> and </think>.
        metadata: Give each record its `reward`, `task_id` and `stage`. Some fine-tuning services refuse them.
    """
    paths = [paths] if isinstance(paths, (str, os.PathLike)) else list(paths)
    stage = None if stage == "all" else stage
    for name, value, allowed in ("format", format, FORMATS), ("target", target, TARGETS), ("stage", stage, STAGES):
        if value is not None and value not in allowed:
            raise InvalidRequest(f"{name} must be one of {', '.join(allowed)}, not {value!r}")
    if min_reward != -math.inf:  # which keeps every reward
        min_reward = require_finite("min_reward", min_reward)
    if best_of is not None:
        best_of = require_count("best_of", best_of)
    for path in paths:
        if path != "-":
            os.stat(path)  # now, and not after the files before it

    ledger, is_held_out = Ledger(), held_out(holdout)
    summary = ledger.summary
    sieve = _Sieve(ledger, min_reward, include_failed, allow_eval_side, is_held_out, stage, drop_errors, skip_bad_lines)
    sources = sieve.sift(source for path in paths for source in read_sources(path, drop_errors))
    if not keep_reasoning:
        sources = map(_without_reasoning, sources)
    if format == "messages":
        sources = map(_for_whole_chats, sources)
    if best_of:
        sources = _best(sources, best_of, dedupe, summary)
    if dedupe:
        sources = _distinct(sources, summary)

    inputs = [*paths, holdout] if isinstance(holdout, (str, os.PathLike)) else paths
    with contextlib.nullcontext() if out == "-" else replacing(out, inputs) as file:
        for source in sources:
            ledger.keep(source)
            lines = "".join(_line(source, step, format, target, metadata) for step in source.steps)
            if file:
                file.write(lines.encode())
            else:
                sys.stdout.write(lines)
        if not summary.records:
            raise GraphJinError(f"nothing was kept\n{summary}")
    return summary


@dataclass
class _Sieve:
    ledger: Ledger
    min_reward: float
    include_failed: bool
    allow_eval_side: bool
    is_held_out: Callable[[str], bool]
    stage: str | None
    drop_errors: bool
    skip_bad_lines: bool

    def sift(self, sources: Iterable[Source | BadRecord]) -> Iterator[Source]:
        for source in sources:
            if isinstance(source, BadRecord):
                if not self.skip_bad_lines:
                    raise source
                self.ledger.skip(source)
                continue
            refusal = self._episode_refusal(source)
            self.ledger.read(source, refusal)
            if refusal:
                continue
            reasons = [self._step_refusal(step) for step in source.steps]
            if any(reasons) or source.calls_left_out:
                self.ledger.dropped.update([*filter(None, reasons), *source.calls_left_out])
                source.steps = [step for step, reason in zip(source.steps, reasons, strict=True) if not reason]
            if source.steps:
                yield source

    def _episode_refusal(self, source: Source) -> str:
        if source.refusal:
            return source.refusal
        if source.side == "eval" and not self.allow_eval_side:
            return "eval_side"
        if self.is_held_out(source.task_id):
            return "holdout"
        if source.reward < self.min_reward - 1e-7:  # 0.7 + 0.2 + 0.1 is a hair under 1, and a float32 is coarser
            return "low_reward"
        if not source.passed and not self.include_failed:
            return "failed"
        return source.gamed or ("" if source.steps else "no_steps")

    def _step_refusal(self, step: Step) -> str:
        if self.stage and step.stage != self.stage:
            return "other_stage"
        return step.refusal or ("error" if step.is_error and self.drop_errors else "")


def _without_reasoning(source: Source) -> Source:
    for step in source.steps:
        step.reasoning = ""
    return source


def _for_whole_chats(source: Source) -> Source:
    """Trainers learn from every assistant turn of `messages`, so each must be a good one, and be there once.

    A tool-calling chat becomes one record. Any other prompt has an assistant turn only where a re-ask quotes
    the completion that was rejected, so it is cut back to the prompt that was first asked.
    """
    if source.is_external:
        return dataclasses.replace(source, steps=[as_one_step(source.steps)])
    for step in source.steps:
        step.prompt = list(itertools.takewhile(lambda message: message["role"] != "assistant", step.prompt))
    return source


def _best(sources: Iterable[Source], n: int, dedupe: bool, summary: Summary) -> Iterator[Source]:
    """Each task's n best, in input order: passed, then by reward, then the shorter. They wait on disk."""
    leaders: dict[str, list[tuple[tuple[bool, float, int], int, bytes]]] = {}
    with tempfile.TemporaryFile() as spool:
        for source in sources:
            digest = b"".join(map(_digest, source.steps)) if dedupe else b""
            length = source.model_calls or len(source.steps)
            entry = (not source.passed, -source.reward, length), spool.tell(), digest
            ranked = sorted([*leaders.get(source.task_id, []), entry])
            # A copy must not take the place of a different episode.
            copies = [other for other in ranked if dedupe and other[2] == digest][1:]
            leaders[source.task_id] = [other for other in ranked if other not in copies][:n]
            summary.dropped["best_of"] += len(ranked) - len(leaders[source.task_id])
            if entry in leaders[source.task_id]:
                pickle.dump(source, spool)
        for offset in sorted(offset for ranked in leaders.values() for _, offset, _ in ranked):
            spool.seek(offset)
            yield pickle.load(spool)


def _distinct(sources: Iterable[Source], summary: Summary) -> Iterator[Source]:
    seen: set[bytes] = set()
    for source in sources:
        fresh = {digest: step for step in source.steps if (digest := _digest(step)) not in seen}
        seen.update(fresh)
        summary.dropped["duplicate"] += len(source.steps) - len(fresh)
        if fresh:
            yield dataclasses.replace(source, steps=list(fresh.values()))


def _digest(step: Step) -> bytes:
    taught = [step.prompt, step.reasoning, step.completion, step.tool_calls, step.tools]
    return hashlib.sha256(json.dumps(taught).encode()).digest()[:16]


def _line(source: Source, step: Step, format: str, target: str, metadata: bool) -> str:
    chat = [{key: _mended(value) for key, value in message.items()} for message in [*step.prompt, step.answer(target)]]
    record: dict[str, Any] = (
        {"messages": chat} if format == "messages" else {"prompt": chat[:-1], "completion": chat[-1:]}
    )
    if step.tools:
        record["tools"] = _mended(step.tools)
    if metadata:
        record |= {"reward": source.reward, "task_id": _mended(source.task_id), "stage": _mended(step.stage)}
    return _encode(record) + "\n"  # in ASCII, so that no reader takes U+2028 for the end of a line


def _mended(value: Any) -> Any:
    """Arrow refuses a whole file for one lone surrogate, so it becomes U+FFFD."""
    if not isinstance(value, str):
        return json.loads(_mended(json.dumps(value, ensure_ascii=False)))
    try:
        if not value.isascii():
            value.encode("utf-16")  # the quickest way to look for one
    except UnicodeEncodeError:
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return value
