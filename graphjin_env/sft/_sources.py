"""Each kind of input record, read into one shape. Only named fields are taken, so no score reaches a record."""

from __future__ import annotations

import itertools
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from .._model import _json
from .._model._episode import Episode
from .._model._file_kinds import TRAJECTORY_SCHEMA, what_it_is
from .._model._gaming import gamed
from .._model._grade import read_grade
from .._model._stages import expects_program, parse_problem, program_in
from .._model._traits import why_gamed
from .._model._values import Message
from .._storage._jsonl import BadRecord, Path, read_records
from ..errors import InvalidRequest
from ..evaluation._record import REPEATS_SCHEMA, STOPPED_SCHEMA, Plan
from ..training._log import Stretch, is_training_record, with_stretches
from ._chat import ChatEdits, chat_steps
from ._failures import program_failed
from ._step import Step, plain_messages

_GROUND_TRUTH_REWARD = 0.7  # an export has no score, but a reward this high includes the part for ground truth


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
    is_external: bool = False
    model_calls: int = 0  # This includes the calls that were mistakes.
    left_out: Sequence[str] = ()  # the reason for each call or reply that was taken out of a chat

    @property
    def could_teach(self) -> bool:
        """Whether it gives a record when no filter is on."""
        has_steps = any(not step.refusal for step in self.steps) or "failed_call" in self.left_out
        return has_steps and not self.refusal and not self.gamed


def read_sources(path: Path, edits: ChatEdits) -> Iterator[Source | BadRecord]:
    if os.path.isdir(path):
        raise InvalidRequest(
            f"{path} is a directory; for a run of `graphjin eval`, give what `graphjin eval export` writes"
        )
    for line, record, stretch in _lines(path):
        if isinstance(record, BadRecord):
            yield record
            continue
        version = str(record.get("schema_version"))
        try:
            if version == TRAJECTORY_SCHEMA:
                yield _from_export(record)
            elif version.startswith("graphjin-env.run/"):
                Plan.from_json(record)  # only to refuse a version that we do not know
            elif version.startswith("graphjin-env.episode/"):
                yield _from_episode(record, edits)
            elif is_training_record(record):
                if record.get("record") == "episode":
                    source = _from_episode(record["episode"], edits)
                    if stretch and not stretch.is_in_history(record.get("step")):
                        source.refusal = "abandoned"
                    yield source
            elif version not in (REPEATS_SCHEMA, STOPPED_SCHEMA):
                raise ValueError(_wrong_kind(record))
        except ValueError as error:
            yield BadRecord(path, line, error)


def _lines(path: Path) -> Iterator[tuple[int, Any, Stretch | None]]:
    """Each record with its line. Only a training log pays for finding out which of its steps were abandoned."""
    lines = read_records(path)
    for line, record in lines:
        if is_training_record(record):
            yield from with_stretches(path, itertools.chain([(line, record)], lines))
        else:
            yield line, record, None


def _from_export(record: dict[str, Any]) -> Source:
    """An export scores an outage, an overflow and a panic too, and shows no more of them than the status `error`."""
    source = _from_trajectory(record)
    if read_grade(record)[1]:
        source.refusal = "ungraded"
    elif record.get("status") == "error":
        source.refusal = source.refusal or "status_error"
    return source


def _from_trajectory(record: dict[str, Any]) -> Source:
    task_id, reward = _json.field(record, "task_id", str), _json.number(record, "reward")
    if not task_id or reward is None:
        raise ValueError(f"the trajectory has no `{'reward' if task_id else 'task_id'}`")
    recorded, resolved = _json.field(record, "prompts_recorded", bool), _json.field(record, "authorship_resolved", bool)
    steps = [_from_step(step) for step in _json.objects(record, "steps")]
    return Source(
        task_id,
        reward,
        _json.field(record, "pass", bool),
        _json.optional(_json.field(record, "provenance", dict), "split_side", str),
        _json.field(record, "reward_version", str),
        steps,
        "no_prompts" if not recorded else "unresolved_authorship" if not resolved else "",
        # In an export, an empty `program` may only be one that did not parse.
        gamed(str(record.get("answer")), [], answer_accepted=reward >= _GROUND_TRUTH_REWARD),
        bool(record.get("trace_notes")),
        model_calls=sum(step.refusal != "not_by_model" for step in steps),
    )


def _from_step(step: dict[str, Any]) -> Step:
    stage, program = _json.field(step, "stage", str), _json.field(step, "program", str)
    prompt, is_error = plain_messages(_json.objects(step, "prompt")), _json.field(step, "is_error", bool)
    refusal = ""
    if _json.field(step, "author", str) != "model":
        refusal = "not_by_model"
    elif not _asks(prompt):
        refusal = "no_prompt"
    elif not program.strip() or (not expects_program(stage) and parse_problem(stage, program)):
        refusal = "unparsable"
    if not expects_program(stage):
        return Step(stage, prompt, program, None, refusal, is_error)
    return Step(stage, prompt, f'{{"javascriptCode": {_quoted(program)}}}', program, refusal, is_error)


def _from_episode(record: dict[str, Any], edits: ChatEdits) -> Source:
    episode = Episode.from_json(record)
    side = _json.optional(record, "split_side", str)
    if episode.graded and episode.trajectory:
        source = _from_trajectory(episode.trajectory)
        source.side, source.gamed = side or source.side, why_gamed(episode)
        return source
    refusal = "ungraded" if not episode.graded else "" if episode.mode == "step" or episode.chat else "no_prompts"
    version = _json.field(record, "reward_version", str)
    source = Source(
        episode.task_id, episode.reward or 0.0, episode.passed, side, version, [], refusal, why_gamed(episode)
    )
    source.is_external, source.model_calls = episode.mode == "external", len(episode.turns)
    if episode.chat and episode.turns:
        source.steps, source.left_out = chat_steps(episode, edits)
    else:
        source.steps = list(_from_turns(episode))
    return source


def _from_turns(episode: Episode) -> Iterator[Step]:
    for index, (turn, following) in enumerate(itertools.zip_longest(episode.turns, episode.turns[1:])):
        text, thought = turn.completion.text, turn.completion.reasoning or ""
        # If a later prompt quotes the text, the server rejected it, whatever our parser says.
        quoted = {"role": "assistant", "content": text}
        rejected = parse_problem(turn.stage, text) or (following and quoted in following.messages)
        refusal = "no_prompt" if not _asks(turn.messages) else "unparsable" if rejected else ""
        program = program_in(turn.stage, text)
        failed = False if program is None else program_failed(program, episode, index)
        yield Step(turn.stage, plain_messages(turn.messages), text, program, refusal, failed, thought)


def _asks(prompt: list[Message]) -> bool:
    """Whether anything is left of the prompt without the turns that a re-ask adds."""
    return bool(prompt) and prompt[0].get("role") != "assistant"


def _wrong_kind(record: dict[str, Any]) -> str:
    version = record.get("schema_version")
    if not str(version).startswith("graphjin.eval.trajectory/") and (other := what_it_is(record)):
        return f"not an export or a run log: {other}"
    found = "there is no schema_version" if version is None else f"unknown schema version {version!r:.60}"
    return f"{found}; expected {TRAJECTORY_SCHEMA} or a run log"


_quoted = json.JSONEncoder(ensure_ascii=False).encode  # Without this, the model would learn to write \u escapes.
