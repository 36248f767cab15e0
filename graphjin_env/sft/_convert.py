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
from ._chat import ChatEdits, as_one_step
from ._holdout import held_out
from ._sources import Source, read_sources
from ._step import Step, with_thought_placed
from ._summary import Ledger, Summary

FORMATS = ("messages", "prompt-completion")
TARGETS = ("json", "program")
STAGES = (*STEP_STAGES, AGENT_STAGE)
REASONING_FIELDS = ("reasoning_content", "thinking")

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
    reasoning_field: str | None = None,
    split_calls: bool = False,
) -> Summary:
    """Write one record to `out` for each usable model step in `paths`, which are exports or run logs.

    An episode of `chat_agent` is one record with `tools`, or one for each model call as "prompt-completion".
    "-" is standard input or output. A file appears whole or not at all. If nothing is kept, it raises
    GraphJinError with the summary as its message. Adding a filter never brings in a record.

    Args:
        format: "messages", or "prompt-completion", for which TRL masks the prompt.
        target: "json" is the completion as the server parses it, and "program" is the bare JavaScript.
        min_reward: Drop episodes with a lower reward.
        include_failed: Keep episodes that did not pass.
        allow_eval_side: Keep episodes that say they are from the held-out side.
        holdout: Drop the eval tasks of a split: "auto:0.8", a split file, or the eval server or its URL.
        stage: Keep only this stage's steps. Those of `chat_agent` have the stage "agent".
        best_of: Keep only this many of each task's best episodes, which are chosen whatever the other filters are.
        dedupe: Drop steps that repeat an earlier one exactly.
        drop_errors: Drop programs that are seen to have failed, and a chat's tool calls that failed.
        skip_bad_lines: Count damaged records and go on.
        keep_reasoning: Put a completion's thought before it, between <think> and </think>.
        metadata: Give each record its `reward`, `task_id` and `stage`. Some fine-tuning services refuse them.
        reasoning_field: Keep a thought in this field of its message: "reasoning_content", or "thinking" for gpt-oss.
        split_calls: Write a turn with several tool calls as a turn for each.
    """
    paths = [paths] if isinstance(paths, (str, os.PathLike)) else list(paths)
    stage = None if stage == "all" else stage
    for name, value, allowed in [
        ("format", format, FORMATS),
        ("target", target, TARGETS),
        ("stage", stage, STAGES),
        ("reasoning_field", reasoning_field, REASONING_FIELDS),
    ]:
        if value is not None and value not in allowed:
            raise InvalidRequest(f"{name} must be one of {', '.join(allowed)}, not {value!r}")
    if min_reward != -math.inf:  # Minus infinity is allowed, and keeps every reward.
        min_reward = require_finite("min_reward", min_reward)
    if best_of is not None:
        best_of = require_count("best_of", best_of)
    for path in paths:
        if path != "-":
            os.stat(path)  # Report a missing file now, before the others are read.

    ledger, is_held_out = Ledger(drop_errors=drop_errors, has_holdout=holdout is not None), held_out(holdout)
    summary = ledger.summary
    sieve = _Sieve(ledger, min_reward, include_failed, allow_eval_side, is_held_out, stage, drop_errors, skip_bad_lines)
    edits = ChatEdits(drop_errors, split_calls)
    reading = (source for path in paths for source in read_sources(path, edits))
    sources = sieve.sift(reading)
    if best_of:
        sources = _best(sources, best_of, summary)
    sources = (source for source in sources if source.steps)
    if not (keep_reasoning or reasoning_field):
        sources = map(_without_reasoning, sources)
    if format == "messages":
        sources = map(_for_whole_chats, sources)
    if dedupe:
        sources = _distinct(sources, summary)

    inputs = [*paths, holdout] if isinstance(holdout, (str, os.PathLike)) else paths
    with contextlib.closing(reading), contextlib.nullcontext() if out == "-" else replacing(out, inputs) as file:
        for source in sources:
            ledger.keep(source)
            lines = "".join(_line(source, step, format, target, reasoning_field, metadata) for step in source.steps)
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
        """Every episode that could teach, with the steps that the filters leave it, which may be none."""
        for source in sources:
            if isinstance(source, BadRecord):
                if not self.skip_bad_lines:
                    raise source
                self.ledger.skip(source)
                continue
            refusal, could_teach = self._episode_refusal(source), source.could_teach
            self.ledger.read(source, refusal)
            source.steps = [] if refusal else self._steps_kept(source)
            if could_teach:
                yield source

    def _steps_kept(self, source: Source) -> list[Step]:
        reasons = [self._step_refusal(step) for step in source.steps]
        self.ledger.dropped.update([*filter(None, reasons), *source.left_out])
        return [step for step, reason in zip(source.steps, reasons, strict=True) if not reason]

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
        return source.gamed or ("" if source.steps or source.left_out else "no_steps")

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


def _best(sources: Iterable[Source], n: int, summary: Summary) -> Iterator[Source]:
    """Keep each task's n best episodes, in input order. Passing counts most, then the reward, then being short.

    An episode that another filter emptied keeps its place, or that filter would bring in the next one.
    """
    leaders: dict[str, list[tuple[tuple[bool, float, int], int, bool]]] = {}
    with tempfile.TemporaryFile() as spool:
        for source in sources:
            entry = (not source.passed, -source.reward, source.model_calls), spool.tell(), bool(source.steps)
            ranked = sorted([*leaders.get(source.task_id, []), entry])
            leaders[source.task_id] = ranked[:n]
            summary.dropped["best_of"] += sum(has_steps for _, _, has_steps in ranked[n:])
            if entry in ranked[:n]:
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


def _line(source: Source, step: Step, format: str, target: str, reasoning_field: str | None, metadata: bool) -> str:
    messages = [with_thought_placed(message, reasoning_field) for message in [*step.prompt, step.answer(target)]]
    chat = [{key: _mended(value) for key, value in message.items()} for message in messages]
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
