"""The training log: every episode of every batch, with each repeated prompt stored once."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Any

from .._model import _health, _json
from .._model._episode import Episode, episode_record
from .._model._group import Group
from .._model._values import Task
from .._storage._append_log import AppendLog
from .._storage._jsonl import BadRecord, Path, read_records
from .._storage._shared import Packer, Unpacker
from ..errors import InvalidRequest

log = logging.getLogger(__name__)

TRAINING_SCHEMA = "graphjin-env.training/v1"


def is_training_record(record: object) -> bool:
    return isinstance(record, dict) and str(record.get("schema_version")).startswith("graphjin-env.training/")


class TrainingLogWriter(AppendLog):
    """Opens and locks the log. Only the run that wrote it, which `run_id` names, may continue it."""

    def __init__(self, path: Path, run_id: str, step: int, tasks: Sequence[Task], settings: dict[str, Any]) -> None:
        super().__init__(path)
        self._packer, self._health = Packer(), _health.health_in(settings["provenance"])
        try:
            if self.is_blank(TRAINING_SCHEMA) or not self._continues(run_id):
                self.clear()
            now, listed = datetime.now(timezone.utc).isoformat(timespec="seconds"), list(map(dataclasses.asdict, tasks))
            self.write(_record("start", run_id=run_id, step=step, created_at=now, **settings, tasks=listed))
        except BaseException:
            self.close()
            raise

    def write_batch(self, step: int, groups: Sequence[Group], metrics: Mapping[str, float]) -> None:
        """The batch's own record comes last, so a reader can tell that all of its episodes are there."""
        records = []
        for number, group in enumerate(groups):
            for episode in group:
                shared, packed = self._packer.pack(episode_record(episode, self._health))
                records += [_record("shared", id=name, value=value) for name, value in shared.items()]
                records.append(_record("episode", step=step, group=number, episode=packed))
        self.write(*records, _record("batch", step=step, metrics=metrics))

    def _continues(self, run_id: str) -> bool:
        """Whether the file is this run's. False if it is a training log without episodes, and refused otherwise."""
        records = (record for _, record in read_records(self.path))
        first = next(records, None)
        if isinstance(first, dict) and first.get("schema_version") == TRAINING_SCHEMA:
            if first.get("run_id") == run_id:
                self.mend(torn=True)
                return True
            if next(records, None) is None:
                return False
        message = "call `load_state_dict` with the state of the run that wrote it, or choose another name"
        raise InvalidRequest(f"{self.path} already exists: {message}")


def _record(kind: str, **fields: Any) -> dict[str, Any]:
    return {"schema_version": TRAINING_SCHEMA, "record": kind, **fields}


class RecordReader:
    """Reads a training log's records in order, and remembers the shared prompts that later ones refer to."""

    def __init__(self) -> None:
        self._unpacker = Unpacker()

    def episode_in(self, record: dict[str, Any]) -> dict[str, Any] | None:
        """The stored episode that a record holds, made whole again, or None for any other record."""
        if (version := record.get("schema_version")) != TRAINING_SCHEMA:
            if is_training_record(record):
                raise ValueError(f"unknown schema version {version!r:.60}; a newer graphjin-env may read it")
            raise ValueError(f"expected a {TRAINING_SCHEMA} record")
        if record.get("record") == "shared":
            self._unpacker.define(_json.field(record, "id", str), record.get("value"))
        return (
            self._unpacker.unpack(_json.field(record, "episode", dict)) if record.get("record") == "episode" else None
        )


@dataclass
class LoggedBatch:
    step: int
    groups: list[Group]
    metrics: dict[str, Any]
    start: dict[str, Any] = field(repr=False)  # the record with which the run began, or was last resumed


def read_batches(path: Path) -> Iterator[LoggedBatch]:
    """Each whole batch, in the order written. After a resume a step can come again, and the later one counts."""
    reader = RecordReader()
    start: dict[str, Any] = {}
    tasks: dict[str, Task] = {}
    groups: dict[int, Group] = {}
    for line, record in read_records(path):
        if isinstance(record, BadRecord):
            if not (record.torn and start):
                raise record
            log.warning("leaving out an unfinished last line: %s", record)
            continue
        try:
            stored = reader.episode_in(record)
            if record.get("record") == "start":
                start, groups = record, {}
                tasks = {task.task_id: task for task in map(Task.from_json, _json.objects(record, "tasks"))}
            elif not start:
                raise ValueError("a training log begins with its `start` record")
            elif stored is not None:
                episode = Episode.from_json(stored)
                task = tasks.get(episode.task_id) or Task(episode.task_id, episode.slug)
                groups.setdefault(_json.field(record, "group", int), Group(task)).append(episode)
            elif record.get("record") == "batch":
                step, metrics = _json.field(record, "step", int), _json.field(record, "metrics", dict)
                yield LoggedBatch(step, list(groups.values()), metrics, start)
                groups = {}
        except ValueError as error:
            raise BadRecord(path, line, error) from None
    if not start:
        raise BadRecord(path, 1, "the training log is empty")
