"""What the page shows, as JSON. assets/data.js reads it."""

from __future__ import annotations

import itertools
import os
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from ..._core.storage.jsonl import Path, read_records
from ..._core.types import server_info
from ...errors import InvalidRequest
from ...training._log import is_training_record
from .._names import by_name, distinct_names
from .._run import Run, as_run
from ._checkpoints import checkpoints
from ._sample import Sample
from ._tables import Tables
from ._training import METRICS, training


def page_data(sources: Sequence[Run | Path], tasks: Collection[str], steps: Collection[int]) -> dict[str, Any]:
    """The transcripts of `tasks` and `steps` are kept before any others."""
    tables, sample = Tables(), Sample()
    runs: list[Run] = []
    training_logs: list[Path] = []
    for source in sources:
        if not isinstance(source, Run) and _is_training_log(source):
            training_logs.append(source)
        else:
            runs.append(as_run(source))
    measured = checkpoints(by_name(runs), tables, sample, tasks)
    names = distinct_names([("", path) for path in training_logs])
    trainings = [training(*log, tables, sample, tasks, steps) for log in zip(names, training_logs, strict=True)]
    _require_known(tasks, {name for task in tables.tasks for name in (task.task_id, task.slug)}, "task")
    _require_known(steps, {row["step"] for log in trainings for row in log["steps"]}, "training step")

    logs = [*measured["checkpoints"], *trainings]
    copies: Counter[str] = Counter()
    for log in logs:  # One log may be given twice.
        copies[log["id"]] += 1
        log["id"] += "x" * (copies[log["id"]] - 1)
    for checkpoint, run in zip(measured["checkpoints"], runs, strict=True):
        checkpoint["training"] = _training_of(run, training_logs)
    return {
        "notice": server_info.SANDBOX_NOTICE if any(server_info.is_sandbox(log["provenance"]) for log in logs) else "",
        **measured,
        "trainings": trainings,
        "metrics": METRICS,
        **tables.to_json(),
        **sample.to_json(),
    }


def _is_training_log(path: Path) -> bool:
    first = itertools.islice(read_records(path), 1) if os.path.isfile(path) else ()
    return any(is_training_record(record) for _, record in first)


def _require_known(wanted: Collection[object], known: Collection[object], what: str) -> None:
    for one in wanted:
        if one not in known:
            raise InvalidRequest(f"no log has the {what} {one!r}")


def _training_of(run: Run, logs: Sequence[Path]) -> int | None:
    """The position of the only training log, or of the only one in the run's folder."""
    folders = [os.path.dirname(os.path.abspath(path)) for path in logs]
    if len(logs) == 1:
        return 0
    folder = os.path.dirname(os.path.abspath(run.path)) if run.path else ""
    return folders.index(folder) if folders.count(folder) == 1 else None
