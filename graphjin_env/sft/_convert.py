"""Choosing the steps that teach the right thing, and writing them."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
import math
import os
import pickle
import sys
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from .._model._checks import require_count
from .._model._values import STEP_STAGES
from .._storage._files import replacing
from .._storage._jsonl import BadRecord, Path
from ..errors import GraphJinError, InvalidRequest
from ._sources import Source, Step, held_out_tasks, read_sources
from ._summary import Summary

FORMATS = ("messages", "prompt-completion")
TARGETS = ("json", "program")


def convert(
    paths: Path | Iterable[Path],
    out: Path = "-",
    *,
    format: str = "messages",
    target: str = "json",
    min_reward: float = 1.0,
    include_failed: bool = False,
    allow_eval_side: bool = False,
    holdout: Path | None = None,
    stage: str | None = None,
    best_of: int | None = None,
    dedupe: bool = False,
    drop_errors: bool = False,
    skip_bad_lines: bool = False,
) -> Summary:
    """Write one record for each usable model step. The options are those of `graphjin-env sft`.

    "-" is standard input or output. A file appears whole or not at all. If nothing is kept, it raises
    GraphJinError with the summary as its message.
    """
    paths = [paths] if isinstance(paths, (str, os.PathLike)) else list(paths)
    stage = None if stage == "all" else stage
    for name, value, allowed in ("format", format, FORMATS), ("target", target, TARGETS), ("stage", stage, STEP_STAGES):
        if value is not None and value not in allowed:
            raise InvalidRequest(f"{name} must be one of {', '.join(allowed)}, not {value!r}")
    if math.isnan(min_reward):
        raise InvalidRequest("min_reward must be a number")
    if best_of is not None:
        best_of = require_count("best_of", best_of)
    for path in paths:
        if path != "-":
            os.stat(path)  # now, and not after the files before it

    summary = Summary()
    held_out = held_out_tasks(holdout) if holdout is not None else set()
    sieve = _Sieve(summary, min_reward, include_failed, allow_eval_side, held_out, stage, drop_errors, skip_bad_lines)
    sources = sieve.sift(source for path in paths for source in read_sources(path))
    if best_of:
        sources = _best(sources, best_of, dedupe, summary)
    if dedupe:
        sources = _distinct(sources, summary)

    inputs = paths if holdout is None else [*paths, holdout]
    with contextlib.nullcontext() if out == "-" else replacing(out, inputs) as file:
        for source in sources:
            _count(source, summary)
            lines = "".join(_line(source, step, format, target) for step in source.steps)
            if file:
                file.write(lines.encode())
            else:
                sys.stdout.write(lines)
        if not summary.records:
            raise GraphJinError(f"nothing was kept\n{summary}")
    return summary


@dataclass
class _Sieve:
    summary: Summary
    min_reward: float
    include_failed: bool
    allow_eval_side: bool
    held_out: set[str]
    stage: str | None
    drop_errors: bool
    skip_bad_lines: bool

    def sift(self, sources: Iterable[Source | BadRecord]) -> Iterator[Source]:
        summary = self.summary
        for source in sources:
            if isinstance(source, BadRecord):
                if not self.skip_bad_lines:
                    raise source
                summary._first_bad_line = summary._first_bad_line or f"the first is {source}"
                summary.dropped["bad_line"] += 1
                continue
            summary.episodes_read += 1
            summary._tasks_read.add(source.task_id)
            if reason := self._episode_refusal(source):
                summary.dropped[reason] += 1
                continue
            reasons = [self._step_refusal(step) for step in source.steps]
            summary.dropped.update(filter(None, reasons))
            source.steps = [step for step, reason in zip(source.steps, reasons, strict=True) if not reason]
            if source.steps:
                yield source

    def _episode_refusal(self, source: Source) -> str:
        if source.refusal:
            return source.refusal
        if source.side == "eval" and not self.allow_eval_side:
            return "eval_side"
        if source.task_id in self.held_out:
            return "holdout"
        if source.reward < self.min_reward - 1e-9:  # 0.7 + 0.2 + 0.1 is a hair under 1
            self.summary._best_low_reward = max(self.summary._best_low_reward, source.reward)
            return "low_reward"
        if not source.passed and not self.include_failed:
            return "failed"
        return "" if source.steps else "no_steps"

    def _step_refusal(self, step: Step) -> str:
        if self.stage and step.stage != self.stage:
            return "other_stage"
        return step.refusal or ("error" if step.is_error and self.drop_errors else "")


def _best(sources: Iterable[Source], n: int, dedupe: bool, summary: Summary) -> Iterator[Source]:
    """Each task's n best, in input order: passed, then by reward, then the shorter. They wait on disk."""
    leaders: dict[str, list[tuple[tuple[bool, float, int], int, bytes]]] = {}
    with tempfile.TemporaryFile() as spool:
        for source in sources:
            digest = b"".join(map(_digest, source.steps)) if dedupe else b""
            entry = (not source.passed, -source.reward, len(source.steps)), spool.tell(), digest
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
    return hashlib.sha256(json.dumps([step.prompt, step.completion]).encode()).digest()[:16]


def _count(source: Source, summary: Summary) -> None:
    summary.episodes += 1
    summary.records += len(source.steps)
    summary.tasks.add(source.task_id)
    summary._with_notes += source.has_notes
    if source.reward_version:
        summary._reward_versions.add(source.reward_version)
    for step in source.steps:
        summary.stages[step.stage] += 1
        summary._prompt_lengths[sum(len(message["content"]) for message in step.prompt)] += 1


def _line(source: Source, step: Step, format: str, target: str) -> str:
    text = step.program if target == "program" and step.program is not None else step.completion
    prompt = [{key: _mended(value) for key, value in message.items()} for message in step.prompt]
    answer = [{"role": "assistant", "content": _mended(text)}]
    turns = {"messages": prompt + answer} if format == "messages" else {"prompt": prompt, "completion": answer}
    record = {**turns, "reward": source.reward, "task_id": _mended(source.task_id), "stage": _mended(step.stage)}
    return json.dumps(record) + "\n"  # in ASCII, so that no reader takes U+2028 for the end of a line


def _mended(text: str) -> str:
    """Arrow refuses a whole file for one lone surrogate, so it becomes U+FFFD."""
    try:
        if not text.isascii():
            text.encode("utf-16")  # the quickest way to look for one
    except UnicodeEncodeError:
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text
