"""A training log's steps, read in one pass."""

from __future__ import annotations

from typing import Any

from ..._model import _json
from ..._model._group import is_informative
from ..._storage._jsonl import Path
from ...training._log import LoggedBatch, read_batches
from .._outcome import Outcome
from ._sample import Rank, Sample
from ._tables import Tables

METRICS = (
    "reward",
    "pass_rate",
    "groups_that_differ",
    "ungraded",
    "retried",
    "lag/mean",
    "lag/max",
    "completions/cut_off",
    "completions/unparsable",
)
_GROUP_HEAD = 2  # a group is its task and whether its rewards differ, and then its outcomes


def training(name: str, path: Path, tables: Tables) -> dict[str, Any]:
    sample = Sample()
    steps: dict[int, tuple[list[float | None], list[list[int]]]] = {}
    start: dict[str, Any] = {}
    resumed_at: list[int] = []
    abandoned = 0
    for batch in read_batches(path):
        if batch.is_abandoned or batch.step in steps:
            abandoned += 1
            continue
        if start and batch.stretch.start is not start:
            resumed_at.append(batch.step)
        start = batch.stretch.start
        steps[batch.step] = _metrics(batch), _groups(batch, tables)
        for number, group in enumerate(batch.groups):
            for index, episode in enumerate(group):
                sample.offer(_rank(batch.step, number, index), f"{batch.step}/{number}/{index}", episode)

    notes = []
    if resumed_at:
        listed = ", ".join(map(str, resumed_at))
        notes.append(f"The run was resumed at step {listed}.")
    if abandoned:
        notes.append(f"{abandoned} steps were abandoned at a resume, and are left out.")
    return {
        "name": name,
        "settings": f"{start.get('groups')} groups of {start.get('n')} a step · staleness {start.get('staleness')}",
        "provenance": _json.field(start, "provenance", dict),
        "notes": notes,
        "steps": [[step, *steps[step]] for step in sorted(steps)],
        "episodes": sum(len(row) - _GROUP_HEAD for _, groups in steps.values() for row in groups),
        "sampling": "the first groups of evenly spaced steps",
        **sample.to_json(),
    }


def _metrics(batch: LoggedBatch) -> list[float | None]:
    values = (batch.metrics.get(name) for name in METRICS)
    return [round(value, 4) if isinstance(value, (int, float)) else None for value in values]


def _groups(batch: LoggedBatch, tables: Tables) -> list[list[int]]:
    return [
        [tables.task(group.task), int(is_informative(group)), *(tables.outcome(Outcome.of(one)) for one in group)]
        for group in batch.groups
    ]


def _rank(step: int, group: int, index: int) -> Rank:
    """Every step's first group ranks before any second one. Steps rank by their bits in reverse: 0, 4, 2, 6, 1, ...

    So the steps of the lowest ranks are spread evenly, however long the log turns out to be.
    """
    return group, int(f"{step % 2**32:032b}"[::-1], 2), index
