"""A measured checkpoint, and what `compare` says of two."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ...errors import InvalidRequest
from .._compare import compare
from .._run import Run, results_of
from ._sample import Sample
from ._tables import Tables


def checkpoint(name: str, run: Run, tables: Tables) -> dict[str, Any]:
    results, summary = results_of(run), run.summary.to_json()
    del summary["by_task"]  # `attempts` says more
    repeats = range(1, results.plan.repeats + 1)
    attempts = [
        [tables.task(task), [tables.outcome(results.outcomes[task.task_id].get(repeat)) for repeat in repeats]]
        for task in results.plan.tasks
    ]
    sample = Sample()
    for episode in run.episodes() if run.path else ():
        rank = episode.repeat, tables.task_numbers[episode.task_id]
        sample.offer(rank, f"{episode.task_id}/{episode.repeat}", episode)
    return {
        "name": name,
        "provenance": summary.pop("provenance"),
        "summary": summary,
        "attempts": attempts,
        "episodes": sum(map(len, results.outcomes.values())),
        "sampling": run.path and "the first attempts at each task",
        **sample.to_json(),
    }


def comparison(pair: Mapping[str, Run], tables: Tables) -> dict[str, Any]:
    """`pair` has the earlier run and then the later one, by name."""
    try:
        found = compare(*pair.values()).to_json()
    except InvalidRequest as refusal:
        return {"names": list(pair), "refused": str(refusal)}
    for change in "improved", "regressed":
        found[change] = [tables.task_numbers[row["task_id"]] for row in found[change]]
    return {"names": list(pair), **found}
