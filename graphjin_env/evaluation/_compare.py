"""Whether one checkpoint is better than another, task by task."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from .. import stats
from .._model import _health
from .._model._words import counted, tally
from .._storage._jsonl import Path
from ..errors import InvalidRequest
from ._record import Results
from ._run import Run, as_run, results_of
from ._summary import columns, floor_sentence, percent

_Row = dict[str, Any]
_FEWEST_TELLING_TASKS = 6  # the smallest p-value on n differing tasks is 2 / 2**n


@dataclass(frozen=True)
class Comparison:
    """On the attempts that both runs graded. `verdict` is "better", "worse" or "indistinguishable"."""

    verdict: str
    verdict_suspects_as_failures: str  # a checkpoint that has begun to loop loses only this one
    difference: float
    interval: tuple[float, float]
    p_value: float
    resolution_floor: float
    before: float
    after: float
    tasks: int
    attempts: int
    improved: list[dict[str, Any]]
    regressed: list[dict[str, Any]]
    warnings: list[str]

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def __str__(self) -> str:
        low, high = (f"{100 * bound:+.1f}" for bound in self.interval)
        rows = [
            ("paired", f"{self.attempts} attempts on {self.tasks} tasks"),
            ("pass rate", f"{percent(self.before)} before, {percent(self.after)} after"),
            ("difference", f"{100 * self.difference:+.1f} points  (95% interval {low} to {high})"),
            ("p-value", f"{self.p_value:.3g}  (exact sign-flip test)"),
            ("resolution floor", floor_sentence(self.resolution_floor, self.attempts == self.tasks)),
        ]
        for title, tasks in ("improved", self.improved), ("regressed", self.regressed):
            rows.append((title, counted(len(tasks), "task")))
            rows += [("", "{before} -> {after} of {attempts}  {task_id}  {slug}".format(**task)) for task in tasks]
        rows.append(("verdict", self.verdict))
        return "\n".join([columns(rows), *(f"note: {warning}" for warning in self.warnings)])


def compare(before: Run | Path, after: Run | Path, *, force: bool = False) -> Comparison:
    """Say whether `after` is better than `before`. Each is a run or the path of its log.

    Runs on servers that grade differently are refused. With `force`, they are compared with a warning.
    """
    runs = {"before": as_run(before), "after": as_run(after)}
    old, new = (results_of(run) for run in runs.values())
    warnings = []
    if differences := old.plan.differences(new.plan):
        warnings.append(f"the runs are not comparable: they differ in {', '.join(differences)}")
        if not force:
            raise InvalidRequest(f"{warnings[0]}; `force=True` compares them anyway")
    warnings += _health.cautions(old.plan.health, new.plan.health)

    rows = _paired(old, new, suspects_fail=False)
    if not rows:
        raise InvalidRequest("the runs have no graded task in common")
    first, second = _counts(rows)
    changed = sorted((row for row in rows if _gain(row)), key=lambda row: -abs(_gain(row)))
    attempts = sum(row["attempts"] for row in rows)
    verdict, cautious = _verdict(rows), _verdict(_paired(old, new, suspects_fail=True))

    if cautious != verdict:
        warnings.append(
            f"the verdict is {cautious} if ungraded episodes that the policy may have caused count as failures"
        )
    if len(changed) < _FEWEST_TELLING_TASKS:
        warnings.append(
            f"{counted(len(changed), 'task')} differed, and the test cannot reach 0.05 unless at least six do"
        )
    for name, run in runs.items():
        if unpaired := run.summary.expected - attempts:
            own = f" (its ungraded: {tally(run.summary.ungraded)})" if run.summary.ungraded else ""
            warnings.append(f"the run {name} has {counted(unpaired, 'attempt')} without a graded partner{own}")
    if _health.is_sandbox(old.plan.health) or _health.is_sandbox(new.plan.health):
        warnings.append(_health.SANDBOX_NOTICE)
    return Comparison(
        verdict=verdict,
        verdict_suspects_as_failures=cautious,
        difference=stats.pass_rate(second) - stats.pass_rate(first),
        interval=stats.paired_interval(first, second),
        p_value=stats.paired_p_value(first, second),
        resolution_floor=math.hypot(stats.resolution_floor(first), stats.resolution_floor(second)) / math.sqrt(2),
        before=stats.pass_rate(first),
        after=stats.pass_rate(second),
        tasks=len(rows),
        attempts=attempts,
        improved=[row for row in changed if _gain(row) > 0],
        regressed=[row for row in changed if _gain(row) < 0],
        warnings=warnings,
    )


def _paired(old: Results, new: Results, *, suspects_fail: bool) -> list[_Row]:
    """Each task's passes before and after, on the repeats that count in both runs."""

    def passes(results: Results, task_id: str) -> dict[int, bool]:
        outcomes = results.outcomes.get(task_id, {}).items()
        return {n: o.passed for n, o in outcomes if o.error is None or (suspects_fail and o.error.suspect)}

    rows = []
    for task in old.plan.tasks:
        earlier, later = passes(old, task.task_id), passes(new, task.task_id)
        if shared := earlier.keys() & later.keys():
            counts = {"before": sum(earlier[n] for n in shared), "after": sum(later[n] for n in shared)}
            rows.append({"task_id": task.task_id, "slug": task.slug, **counts, "attempts": len(shared)})
    return rows


def _counts(rows: list[_Row]) -> list[list[tuple[int, int]]]:
    return [[(row[side], row["attempts"]) for row in rows] for side in ("before", "after")]


def _gain(row: _Row) -> int:
    return int(row["after"] - row["before"])


def _verdict(rows: list[_Row]) -> str:
    first, second = _counts(rows)
    gained = sum(map(_gain, rows))
    agree = gained * (stats.pass_rate(second) - stats.pass_rate(first)) > 0  # with unequal attempts they may not
    if agree and stats.paired_p_value(first, second) < 0.05:
        return "better" if gained > 0 else "worse"
    return "indistinguishable"
