"""Reading a training log, and telling the steps that led to its last one from those that were abandoned.

A log is a series of segments. Each is a start or a resume, with the batches that followed it. A resume can go back
to any earlier checkpoint, so the segments form a tree, and the history is the path to the last batch.
"""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import math
import os
import pickle
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import IO, Any

from .._core.storage.files import AppendLog
from .._core.storage.jsonl import BadRecord, Path, read_records
from .._core.types import server_info, strict_json
from .._core.types.credentials import secrets_in, without_echoes, without_secrets
from .._core.types.episode import episode_record, stored_episode
from .._core.types.group import Group
from .._core.types.server_info import lookup
from .._core.types.values import Task
from ..errors import InvalidRequest
from ._progress import Progress
from ._shared import Packer, Unpacker

log = logging.getLogger(__name__)

TRAINING_SCHEMA = "graphjin-env.training/v1"

Line = tuple[int, dict[str, Any] | BadRecord]


def is_training_record(record: object) -> bool:
    return isinstance(record, dict) and str(record.get("schema_version")).startswith("graphjin-env.training/")


@dataclass(eq=False)
class Segment:
    start: dict[str, Any] = field(repr=False)  # Its first record.
    number: int = 0  # Its place in the file, which never changes.
    steps: dict[int, float | None] = field(default_factory=dict)  # The mean reward of each of its whole batches.
    warnings: list[str] = field(default_factory=list)
    abandoned_from: float = -math.inf  # Its steps from this one on did not lead to the last step.

    def __post_init__(self) -> None:
        """Earlier releases logged a policy's options as they were given."""
        self.secrets, self.start = set(secrets_in(self.start)), without_secrets(self.start)

    def is_in_history(self, step: object) -> bool:
        return isinstance(step, int) and step in self.steps and step < self.abandoned_from


def read_segments(lines: Iterable[Line]) -> list[Segment]:
    """One for each `start` record. Logs that were joined end to end each keep a history of their own."""
    logs: list[list[Segment]] = []
    for _, record in lines:
        kind = record.get("record") if isinstance(record, dict) and is_training_record(record) else None
        if isinstance(record, BadRecord) or not (logs or kind == "start"):
            continue
        if kind == "start":
            same_run = logs and logs[-1][-1].start.get("run_id") == record.get("run_id")
            if not (same_run or (logs and record.get("is_appended"))):
                logs.append([])
            logs[-1].append(Segment(record, sum(map(len, logs))))
        elif kind == "batch" and isinstance(record.get("step"), int):
            reward = lookup(record, "metrics.reward")
            logs[-1][-1].steps[record["step"]] = reward if isinstance(reward, (int, float)) else None
        elif kind == "warning":
            logs[-1][-1].warnings.append(without_echoes(str(record.get("message")), logs[-1][-1].secrets))
    for segments in logs:
        _mark_history([segment for segment in segments if segment.steps])
    return [segment for segments in logs for segment in segments]


def _mark_history(segments: list[Segment]) -> None:
    """Go back from the last segment, each time to the one whose state it was resumed from.

    A log of version 0.2.0 does not say which that was, so it is taken to be the latest that has the step before.
    """
    until = math.inf
    while segments:
        *earlier, last = segments
        last.abandoned_from, until = until, min(last.steps)
        named = [one for one in earlier if one.start.get("stretch", "") == last.start.get("resumed_from")]
        same_run = [one for one in earlier if one.start.get("run_id") == last.start.get("run_id")]
        parents = named or [one for one in same_run if until - 1 in one.steps] or same_run
        segments = earlier[: earlier.index(parents[-1]) + 1] if parents and until else []


def with_segments(path: Path, lines: Iterator[Line]) -> Iterator[tuple[int, Any, Segment | None]]:
    """Each of a file's remaining `lines`, with the segment that it is in. A training record is made whole again.

    The history is known only at the end, so a file is read twice, and a pipe is first copied to disk.
    """
    with contextlib.ExitStack() as stack:
        if path != "-" and os.path.isfile(path):
            segments = iter(read_segments(read_records(path)))
        else:
            copy = stack.enter_context(tempfile.TemporaryFile())
            for item in lines:
                pickle.dump(item, copy)
            segments, lines = iter(read_segments(_replayed(copy))), _replayed(copy)
        unpacker, segment = Unpacker(), None
        for line, record in lines:
            if isinstance(record, dict) and is_training_record(record):
                if record.get("record") == "start":
                    segment = next(segments, Segment(record))  # The log may have grown since it was first read.
                try:
                    record = _unpacked(record, unpacker)
                except ValueError as error:
                    record = BadRecord(path, line, error)
            yield line, record, segment


def _replayed(copy: IO[bytes]) -> Iterator[Line]:
    copy.seek(0)
    with contextlib.suppress(EOFError):
        while True:
            yield pickle.load(copy)


def _unpacked(record: dict[str, Any], unpacker: Unpacker) -> dict[str, Any]:
    if (version := record["schema_version"]) != TRAINING_SCHEMA:
        raise ValueError(f"unknown schema version {version!r:.60}; a newer graphjin-env may read it")
    if record.get("record") == "shared":
        unpacker.define(strict_json.field(record, "id", str), record.get("value"))
    if record.get("record") == "episode":
        return record | {"episode": unpacker.unpack(strict_json.field(record, "episode", dict))}
    return record


@dataclass
class LoggedBatch:
    step: int
    groups: list[Group]  # All that were played for it.
    metrics: dict[str, Any]
    replaced: list[int]  # The positions of the groups that were not trained on.
    is_abandoned: bool
    segment: Segment = field(repr=False, compare=False)


def read_batches(path: Path) -> Iterator[LoggedBatch]:
    """Each whole batch, in the order written. Those that are not abandoned are the history."""
    tasks: dict[str, Task] = {}
    groups: dict[int, Group] = {}
    segment = None
    for line, record, segment in with_segments(path, read_records(path)):
        if isinstance(record, BadRecord):
            if not (record.torn and segment):
                raise record
            log.warning("leaving out an unfinished last line: %s", record)
            continue
        try:
            if not is_training_record(record):
                raise ValueError(f"expected a {TRAINING_SCHEMA} record")
            if not segment:
                raise ValueError("a training log begins with its `start` record")
            if record.get("record") == "start":
                tasks = {task.task_id: task for task in map(Task.from_json, strict_json.objects(record, "tasks"))}
                groups = {}
            elif record.get("record") == "episode":
                episode = stored_episode(record["episode"], segment.secrets)
                task = tasks.get(episode.task_id) or Task(episode.task_id, episode.slug)
                groups.setdefault(strict_json.field(record, "group", int), Group(task)).append(episode)
            elif record.get("record") == "batch":
                step, metrics = strict_json.field(record, "step", int), strict_json.field(record, "metrics", dict)
                replaced, is_abandoned = strict_json.field(record, "replaced", list), not segment.is_in_history(step)
                if step in segment.steps:
                    yield LoggedBatch(step, list(groups.values()), metrics, replaced, is_abandoned, segment)
                groups = {}
        except ValueError as error:
            raise BadRecord(path, line, error) from None
    if not segment:
        raise BadRecord(path, 1, "the training log is empty")


class TrainingLogWriter(AppendLog):
    """Opens and locks the log. It only ever adds to it. `provenances` has one for each database."""

    def __init__(self, path: Path, provenances: Sequence[dict[str, Any]]) -> None:
        self._packer, self._provenances = Packer(), provenances
        super().__init__(path)

    def start(
        self, run_id: str, segment: str, progress: Progress, tasks: Sequence[Task], settings: Mapping[str, Any]
    ) -> None:
        """Begin a segment of batches: the start of a run, or a resume."""
        is_appended = not self.is_blank(TRAINING_SCHEMA)
        if is_appended:
            self._require_ours(run_id, progress.step)
            self.mend()
        else:
            self.clear()
        first, *others = self._provenances
        place = {"stretch": segment, "resumed_from": progress.segment or None, "is_appended": is_appended}
        about = {"created_at": datetime.now(timezone.utc).isoformat(timespec="seconds"), **settings}
        about |= {"provenance": first, "other_provenances": others, "tasks": list(map(dataclasses.asdict, tasks))}
        self.write(_record("start", run_id=run_id, step=progress.step, **place, **about))

    def write_warning(self, step: int, message: str) -> None:
        self.write(_record("warning", step=step, message=message))

    def write_batch(
        self, step: int, played: Sequence[tuple[Group, bool]], databases: Sequence[int], metrics: Mapping[str, float]
    ) -> None:
        """`played` has each group and whether it was replaced. The batch's own record comes last, to show it whole."""
        records = []
        for number, ((group, _), database) in enumerate(zip(played, databases, strict=True)):
            health = server_info.health_in(self._provenances[database])
            for episode in group:
                shared, packed = self._packer.pack(episode_record(episode, health))
                records += [_record("shared", id=name, value=value) for name, value in shared.items()]
                records.append(_record("episode", step=step, group=number, episode=packed))
        replaced = [number for number, (_, is_replaced) in enumerate(played) if is_replaced]
        self.write(*records, _record("batch", step=step, metrics=metrics, replaced=replaced, databases=databases))

    def _require_ours(self, run_id: str, step: int) -> None:
        """A run may go on in a log that it has written to, or start anew in any training log."""
        for _, record in read_records(self.path):
            if isinstance(record, dict) and record.get("schema_version") == TRAINING_SCHEMA:
                if record.get("run_id") == run_id:
                    return
                if step == 0:
                    log.warning(
                        "starting anew in %s, whose earlier steps stay there as abandoned. To go on from them "
                        "instead, call `load_state_dict` first",
                        self.path,
                    )
                    return
            elif isinstance(record, dict) or not record.torn:
                raise InvalidRequest(
                    f"{self.path} already exists, and is not a whole training log: choose another name"
                )
        raise InvalidRequest(
            f"{self.path} already exists, and another run than this state's wrote it: choose another name"
        )


def _record(kind: str, **fields: Any) -> dict[str, Any]:
    return {"schema_version": TRAINING_SCHEMA, "record": kind, **fields}
