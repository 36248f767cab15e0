"""What the page shows, as JSON. assets/data.js reads it."""

from __future__ import annotations

import itertools
import os
from collections import Counter
from collections.abc import Sequence
from typing import Any

from ..._model import _health
from ..._storage._jsonl import Path, read_records
from ...training._log import is_training_record
from .._run import Run, as_run
from ._checkpoints import checkpoint, comparison
from ._tables import Tables
from ._training import METRICS, training


def page_data(sources: Sequence[Run | Path]) -> dict[str, Any]:
    tables = Tables()
    runs: list[Run] = []
    training_logs: list[Path] = []
    for source in sources:
        if not isinstance(source, Run) and _is_training_log(source):
            training_logs.append(source)
        else:
            runs.append(as_run(source))
    named = dict(zip(_names([(run.label, run.path) for run in runs]), runs, strict=True))
    named_logs = zip(_names([("", path) for path in training_logs]), training_logs, strict=True)
    checkpoints = [checkpoint(name, run, tables) for name, run in named.items()]
    trainings = [training(name, path, tables) for name, path in named_logs]
    from_sandbox = any(_health.is_sandbox(log["provenance"]) for log in [*checkpoints, *trainings])
    return {
        "notice": _health.SANDBOX_NOTICE if from_sandbox else "",
        "checkpoints": checkpoints,
        # Every pair is there, so that an address that names two checkpoints still works when their order changes.
        "comparisons": [comparison(dict(pair), tables) for pair in itertools.combinations(named.items(), 2)],
        "trainings": trainings,
        "metrics": METRICS,
        **tables.to_json(),
    }


def _is_training_log(path: Path) -> bool:
    first = itertools.islice(read_records(path), 1) if os.path.isfile(path) else ()
    return any(is_training_record(record) for _, record in first)


def _names(logs: Sequence[tuple[str, Path | None]]) -> list[str]:
    """A distinct name for each label and path, which does not depend on their order unless nothing else differs.

    It is the label, with as much of the path's end as it takes to tell it from the others.
    """

    def name(label: str, path: Path | None, depth: int) -> str:
        folders = os.path.abspath(path).split(os.sep) if path else []
        if not label:
            return "/".join(folders[-1 - depth :]) or "run"
        return f"{label} ({'/'.join(folders[-depth:])})" if depth and folders else label

    names = []
    for log in logs:
        others = [other for other in logs if other != log]
        unique = (depth for depth in range(32) if all(name(*other, depth) != name(*log, depth) for other in others))
        names.append(name(*log, next(unique, 0)).encode("utf-8", "replace").decode())  # an address must be Unicode
    seen: Counter[str] = Counter()
    for index, text in enumerate(names):
        seen[text] += 1
        names[index] = text if seen[text] == 1 else f"{text} #{seen[text]}"
    return names
