"""Whether one checkpoint is better than another, task by task."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from .. import _health, stats
from .._jsonl import Path
from .._words import counted
from ..errors import InvalidRequest
from ._run import Run, as_run
from ._summary import columns, floor_sentence, percent

_FEWEST_TELLING_TASKS = 6  # the smallest p-value on n differing tasks is 2 / 2**n


@dataclass(frozen=True)
class Comparison:
    """On the attempts that both runs graded. `verdict` is "better", "worse" or "indistinguishable"."""

    verdict: str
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
    """Compare two runs or run logs. Runs that are not comparable are refused, unless `force` is set."""
    old, new = as_run(before)._results, as_run(after)._results
    warnings = []
    if differences := _health.differences(old.plan.identity, new.plan.identity):
        warnings.append(f"the runs are not comparable: they differ in {', '.join(differences)}")
        if not force:
            raise InvalidRequest(f"{warnings[0]}; --force compares them anyway")

    rows: list[dict[str, Any]] = []
    for task in old.plan.tasks:
        earlier, later = old.graded(task.task_id), new.graded(task.task_id) if task.task_id in new.outcomes else {}
        if shared := earlier.keys() & later.keys():
            passes = {"before": sum(earlier[n].passed for n in shared), "after": sum(later[n].passed for n in shared)}
            rows.append({"task_id": task.task_id, "slug": task.slug, **passes, "attempts": len(shared)})
    if not rows:
        raise InvalidRequest("the runs have no graded task in common")

    first, second = ([(row[side], row["attempts"]) for row in rows] for side in ("before", "after"))
    difference, p_value = stats.pass_rate(second) - stats.pass_rate(first), stats.paired_p_value(first, second)
    gained = sum(row["after"] - row["before"] for row in rows)
    changed = sorted(
        (row for row in rows if row["after"] != row["before"]), key=lambda r: -abs(r["after"] - r["before"])
    )
    attempts = sum(row["attempts"] for row in rows)

    if len(changed) < _FEWEST_TELLING_TASKS:
        warnings.append(
            f"{counted(len(changed), 'task')} differed, and the test cannot reach 0.05 unless at least six do"
        )
    for name, plan in ("before", old.plan), ("after", new.plan):
        if unpaired := len(plan.tasks) * plan.repeats - attempts:
            warnings.append(f"{unpaired} attempts of the run {name} are left out, because both runs did not grade them")
    if _health.is_sandbox(old.plan.health) or _health.is_sandbox(new.plan.health):
        warnings.append(_health.SANDBOX_NOTICE)
    decided = p_value < 0.05 and difference * gained > 0  # with unequal attempts, rates and counts can disagree
    return Comparison(
        verdict=("better" if gained > 0 else "worse") if decided else "indistinguishable",
        difference=difference,
        interval=stats.paired_interval(first, second),
        p_value=p_value,
        resolution_floor=math.hypot(stats.resolution_floor(first), stats.resolution_floor(second)) / math.sqrt(2),
        before=stats.pass_rate(first),
        after=stats.pass_rate(second),
        tasks=len(rows),
        attempts=attempts,
        improved=[row for row in changed if row["after"] > row["before"]],
        regressed=[row for row in changed if row["after"] < row["before"]],
        warnings=warnings,
    )
