"""Each kind of input record, read into one shape. Only named fields are taken, so no score reaches a record."""

from __future__ import annotations

import dataclasses
import itertools
import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from .._core.storage.jsonl import BadRecord, Path, read_records
from .._core.types import server_info
from .._core.types.episode import Episode
from .._core.types.gaming import gamed
from .._core.types.grade import read_grade
from .._core.types.stages import expects_program, parse_problem, program_in
from .._core.types.strict_json import TRAJECTORY_SCHEMA, field, number, objects, optional, what_it_is
from .._core.types.values import Message, Task, is_cut_off
from ..evaluation._record import REPEATS_SCHEMA, STOPPED_SCHEMA, TASKS_SCHEMA, Plan
from ..training._log import Segment, is_training_record, with_segments
from ._step import Options, Step, assistant_turn, chat_steps, plain_messages, program_failed

SUITE = "capabilities.suite_fingerprint"
_GROUND_TRUTH_REWARD = 0.7  # an export has no score, but a reward this high includes the part for ground truth
_quoted = json.JSONEncoder(ensure_ascii=False).encode  # In ASCII, the model would learn to write \u escapes.


class SeenTask(NamedTuple):
    """What one record says of a task."""

    task_id: str
    slug: str
    side: str | None
    prompt: str = ""
    opening: str = ""  # An episode does not record the prompt, but the user's last message in its first turn holds it.
    path: Path = ""
    marks: frozenset[tuple[str, str]] = frozenset()


@dataclasses.dataclass(slots=True)
class Source:
    """One episode."""

    task: SeenTask
    reward: float
    passed: bool
    reward_version: str
    steps: list[Step]
    refusal: str
    gamed: str | None  # why its reward looks gamed
    has_notes: bool = False
    model_calls: int = 0  # This includes the calls that were mistakes.
    left_out: list[str] = dataclasses.field(default_factory=list)  # the reason for each step or call that was taken out


def read_sources(path: Path, options: Options, seen: set[SeenTask]) -> Iterator[Source | BadRecord]:
    """Each episode in the file. Its task is added to `seen`, and so is each task that a log's first record lists."""
    marks = suite_marks()
    for line, record, segment in _lines(path):
        if isinstance(record, BadRecord):
            yield record
            continue
        try:
            source = _episode_in(record, options)
            if not source and "tasks" in record:
                plans = [field(record, "provenance", dict), *objects(record, "other_provenances")]
                healths = [field(one, "health", dict) for plan in plans for one in objects(plan, "servers")]
                marks, sides = suite_marks(*healths), {server_info.side(health) for health in healths if health}
                side = sides.pop() if len(sides) == 1 else None
                for task in map(Task.from_json, objects(record, "tasks")):
                    seen.add(SeenTask(task.task_id, task.slug, side, task.prompt, path=path, marks=marks))
        except ValueError as error:
            yield BadRecord(path, line, error)
            continue
        if source:
            seen.add(source.task._replace(path=path, marks=suite_marks(record) or marks))
            if segment and not segment.is_in_history(record.get("step")):
                source.refusal = "abandoned"
            yield source


def suite_marks(*healths: Mapping[str, Any]) -> frozenset[tuple[str, str]]:
    """The names and values that tell one suite from another. An export has its `dataset` where /health does."""
    names = SUITE, "dataset.catalog_hash"
    return frozenset(
        (name, str(value)) for one in healths for name in names if (value := server_info.lookup(one, name))
    )


def _episode_in(record: dict[str, Any], options: Options) -> Source | None:
    version = str(record.get("schema_version"))
    if version == TRAJECTORY_SCHEMA:
        return _from_export(record, options)
    if version.startswith("graphjin-env.episode/"):
        return _from_episode(record, options)
    if is_training_record(record):
        return _from_episode(record["episode"], options) if record.get("record") == "episode" else None
    if version.startswith("graphjin-env.run/"):
        Plan.from_json(record)  # only to refuse a version that we do not know
    elif version not in (REPEATS_SCHEMA, TASKS_SCHEMA, STOPPED_SCHEMA):
        other = None if version.startswith("graphjin.eval.trajectory/") else what_it_is(record)
        found = f"unknown schema version {version!r:.60}" if record.get("schema_version") else "no schema_version"
        raise ValueError(f"not a run log or an export ({TRAJECTORY_SCHEMA}): {other or found}")
    return None


def _lines(path: Path) -> Iterator[tuple[int, Any, Segment | None]]:
    """Each record with its line. Only a training log pays for finding out which of its steps were abandoned."""
    lines = read_records(path)
    for line, record in lines:
        if is_training_record(record):
            yield from with_segments(path, itertools.chain([(line, record)], lines))
        else:
            yield line, record, None


def _from_export(record: dict[str, Any], options: Options) -> Source:
    """In an export, an outage, an overflow and a panic all have a reward. Only the status `error` gives them away."""
    source = _from_trajectory(record, options)
    if read_grade(record)[1]:
        source.refusal = "ungraded"
    elif record.get("status") == "error":
        source.refusal = source.refusal or "status_error"
    return source


def _from_trajectory(record: dict[str, Any], options: Options) -> Source:
    task_id, reward = field(record, "task_id", str), number(record, "reward")
    if not task_id or reward is None:
        raise ValueError(f"the trajectory has no `{'reward' if task_id else 'task_id'}`")
    recorded, resolved = field(record, "prompts_recorded", bool), field(record, "authorship_resolved", bool)
    steps = [_from_step(step, options) for step in objects(record, "steps")]
    side = optional(field(record, "provenance", dict), "split_side", str)
    return Source(
        SeenTask(task_id, field(record, "task_slug", str), side, field(record, "instruction", str)),
        reward,
        field(record, "pass", bool),
        field(record, "reward_version", str),
        steps,
        "no_prompts" if not recorded else "unresolved_authorship" if not resolved else "",
        # In an export, an empty `program` may only be one that did not parse.
        gamed(str(record.get("answer")), [], answer_accepted=reward >= _GROUND_TRUTH_REWARD),
        bool(record.get("trace_notes")),
        model_calls=sum(step.refusal != "not_by_model" for step in steps),
    )


def _from_step(step: dict[str, Any], options: Options) -> Step:
    stage, text = field(step, "stage", str), field(step, "program", str)
    refusal = ""
    if field(step, "author", str) != "model":
        refusal = "not_by_model"
    elif not text.strip() or (not expects_program(stage) and parse_problem(stage, text)):
        refusal = "unparsable"
    if expects_program(stage) and options.target == "json":
        text = f'{{"javascriptCode": {_quoted(text)}}}'
    prompt, answer = _asked(objects(step, "prompt"), options), assistant_turn(text, "", None)
    return Step(stage, prompt, answer, refusal, field(step, "is_error", bool) and options.drop_errors)


def _from_episode(record: dict[str, Any], options: Options) -> Source:
    episode = Episode.from_json(record)
    side = optional(record, "split_side", str)
    if episode.graded and episode.trajectory:
        source = _from_trajectory(episode.trajectory, options)
        source.task, source.gamed = source.task._replace(side=side or source.task.side), episode.gamed
        return source
    first = plain_messages(episode.turns[0].messages) if episode.turns else []
    opening = next((message["content"] for message in reversed(first) if message["role"] == "user"), "")
    task = SeenTask(episode.task_id, episode.slug, side, opening=opening)
    refusal = "ungraded" if not episode.graded else "" if episode.mode == "step" or episode.chat else "no_prompts"
    version = field(record, "reward_version", str)
    source = Source(task, episode.reward or 0.0, episode.passed, version, [], refusal, episode.gamed)
    source.model_calls = len(episode.turns)
    if not (episode.chat and episode.turns):
        source.steps = list(_from_turns(episode, options))
    elif options.format == "messages" and any(message["role"] == "assistant" for message in first):
        source.refusal = refusal or "earlier_chat"
    else:
        source.steps, source.left_out = chat_steps(episode, options)
    return source


def _from_turns(episode: Episode, options: Options) -> Iterator[Step]:
    for index, (turn, following) in enumerate(itertools.zip_longest(episode.turns, episode.turns[1:])):
        text, thought = turn.completion.text, turn.completion.reasoning or ""
        # If a later prompt quotes the text, the server rejected it, whatever our parser says.
        quoted = {"role": "assistant", "content": text}
        rejected = parse_problem(turn.stage, text) or (following and quoted in following.messages)
        refusal = "unparsable" if rejected else "cut_off" if is_cut_off(turn.completion) else ""
        program = program_in(turn.stage, text)
        failed = options.drop_errors and program is not None and program_failed(program, episode, index)
        taught = program if options.target == "program" and program is not None else text
        answer = assistant_turn(taught, thought, options.thought_place)
        yield Step(turn.stage, _asked(turn.messages, options), answer, refusal, failed)


def _asked(messages: list[Message], options: Options) -> list[Message]:
    """A step's prompt. The format `messages` ends it before the first rejected completion, which it would teach."""
    prompt = plain_messages(messages)
    first_asked = list(itertools.takewhile(lambda message: message["role"] != "assistant", prompt))
    return first_asked if options.format == "messages" or not first_asked else prompt
