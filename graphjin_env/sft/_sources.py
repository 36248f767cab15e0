"""Each kind of input record, read into one shape. Only named fields are taken, so no score reaches a record."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from .._model import _json
from .._model._episode import Episode
from .._model._gaming import gamed
from .._model._stages import expects_program, parse_problem, program_in
from .._model._traits import why_gamed
from .._model._values import Message
from .._storage._jsonl import BadRecord, Path, read_records
from ..evaluation._record import Plan
from ..training._log import RecordReader, is_training_record

_TRAJECTORY_SCHEMA = "graphjin.eval.trajectory/v1"


@dataclass(slots=True)
class Step:
    stage: str
    prompt: list[Message]
    completion: str  # as the server can parse it
    program: str | None  # the bare JavaScript, if this stage writes any
    refusal: str  # why it cannot be a record
    is_error: bool = False
    reasoning: str = ""


@dataclass(slots=True)
class Source:
    """One episode."""

    task_id: str
    reward: float
    passed: bool
    side: str | None
    reward_version: str
    steps: list[Step]
    refusal: str
    gamed: str | None  # why its reward looks gamed
    has_notes: bool = False


def read_sources(path: Path) -> Iterator[Source | BadRecord]:
    training = RecordReader()
    for line, record in read_records(path):
        if isinstance(record, BadRecord):
            yield record
            continue
        version = str(record.get("schema_version"))
        try:
            if version == _TRAJECTORY_SCHEMA:
                yield _from_trajectory(record)
            elif version.startswith("graphjin-env.run/"):
                Plan.from_json(record)  # only to refuse a version that we do not know
            elif version.startswith("graphjin-env.episode/"):
                yield _from_episode(record)
            elif is_training_record(record):
                if (stored := training.episode_in(record)) is not None:
                    yield _from_episode(stored)
            else:
                raise ValueError(_wrong_kind(record))
        except ValueError as error:
            yield BadRecord(path, line, error)


def _from_trajectory(record: dict[str, Any]) -> Source:
    task_id, reward = _json.field(record, "task_id", str), _json.number(record, "reward")
    if not task_id or reward is None:
        raise ValueError(f"the trajectory has no `{'reward' if task_id else 'task_id'}`")
    recorded, resolved = _json.field(record, "prompts_recorded", bool), _json.field(record, "authorship_resolved", bool)
    return Source(
        task_id,
        reward,
        _json.field(record, "pass", bool),
        _json.optional(_json.field(record, "provenance", dict), "split_side", str),
        _json.field(record, "reward_version", str),
        [_from_step(step) for step in _json.objects(record, "steps")],
        "no_prompts" if not recorded else "unresolved_authorship" if not resolved else "",
        gamed(str(record.get("answer")), []),  # in an export, an empty `program` may only be one that did not parse
        bool(record.get("trace_notes")),
    )


def _from_step(step: dict[str, Any]) -> Step:
    stage, program = _json.field(step, "stage", str), _json.field(step, "program", str)
    prompt, is_error = _messages(_json.objects(step, "prompt")), _json.field(step, "is_error", bool)
    refusal = ""
    if _json.field(step, "author", str) != "model":
        refusal = "not_by_model"
    elif not prompt:
        refusal = "no_prompt"
    elif not program.strip() or (not expects_program(stage) and parse_problem(stage, program)):
        refusal = "unparsable"
    if not expects_program(stage):
        return Step(stage, prompt, program, None, refusal, is_error)
    return Step(stage, prompt, _wrap({"javascriptCode": program}), program, refusal, is_error)


def _from_episode(record: dict[str, Any]) -> Source:
    episode = Episode.from_json(record)
    side = _json.optional(record, "split_side", str)
    if episode.graded and episode.trajectory:
        source = _from_trajectory(episode.trajectory)
        source.side = side or source.side
        return source
    steps = []
    for turn in episode.turns:
        text, thought = turn.completion.text, turn.completion.reasoning or ""
        refusal = "no_prompt" if not turn.messages else "unparsable" if parse_problem(turn.stage, text) else ""
        program = program_in(turn.stage, text)
        steps.append(Step(turn.stage, _messages(turn.messages), text, program, refusal, reasoning=thought))
    refusal = "ungraded" if not episode.graded else "" if episode.mode == "step" else "no_prompts"
    version = _json.field(record, "reward_version", str)
    return Source(
        episode.task_id, episode.reward or 0.0, episode.passed, side, version, steps, refusal, why_gamed(episode)
    )


def _messages(messages: list[Message]) -> list[Message]:
    if not all(_json.field(message, "role", str) for message in messages):
        raise ValueError("a prompt's message has no `role`")
    return [{"role": message["role"], "content": _json.field(message, "content", str)} for message in messages]


def _wrong_kind(record: dict[str, Any]) -> str:
    version = record.get("schema_version")
    if ".split/" in str(version):
        return "this is a split file, not an export; give it as `holdout=`"
    if ".suite/" in str(version) or "tasks" in record:
        return "this is a task suite, not an export; `graphjin eval export` writes those"
    if "messages" in record or {"prompt", "completion"} <= record.keys():
        return "this is already SFT output, not an export"
    found = "there is no schema_version" if version is None else f"unknown schema version {version!r:.60}"
    return f"{found}; expected {_TRAJECTORY_SCHEMA} or a run log"


_wrap = json.JSONEncoder(ensure_ascii=False).encode  # or the model would learn to write \u escapes
