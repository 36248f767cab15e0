"""Writing the training log: every episode of every batch, with each repeated prompt stored once."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from datetime import datetime, timezone
from typing import Any

from .._core.storage.append_log import AppendLog
from .._core.storage.jsonl import Path, read_records
from .._core.types import server_info
from .._core.types.episode import episode_record
from .._core.types.group import Group
from .._core.types.values import Task
from ..errors import InvalidRequest
from ._log import TRAINING_SCHEMA
from ._progress import Progress
from ._shared import Packer

log = logging.getLogger(__name__)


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
