"""Whether one checkpoint is better than another, task by task."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from .. import stats
from .._core.storage.jsonl import Path
from .._core.types import server_info
from .._core.types.credentials import is_secret_name, secrets_in, without_echoes, without_secrets
from .._core.types.values import Task, counted
from ..errors import InvalidRequest
from . import _gate
from ._record import DATA_ANCHOR, GainsFields, Outcome, Results, changed_settings, with_short_names
from ._run import Run, as_run, results_of
from ._summarise import failure_categories, mean_usage
from ._summary import columns, floor_sentence, known, percent

_Row = dict[str, Any]


@dataclass(frozen=True)
class Comparison(GainsFields):
    """On the attempts at which neither run had a fault. `verdict` is "better", "worse" or "indistinguishable".

    `warnings` has the most important first. Each pair is (before, after). docs/reference/measure.md has each field.
    """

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
    could_hide_worse: bool = False  # the verdict is not "worse", and the missing grades could have made it so
    settings: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    failure_categories: dict[str, tuple[int, int]] = field(default_factory=dict)
    moved: dict[str, tuple[float | None, float | None]] = field(default_factory=dict)
    gate: str = ""  # "passed", "failed", or "undecided" if missing grades could hide a failure
    gate_reasons: list[str] = field(default_factory=list)
    within_task_p_value: float | None = None
    unsafe: tuple[int, int] | None = None
    corrected_p_value: float | None = None  # Only in a ranking, where the verdict goes by it.
    unchecked_for_safety: tuple[int, int] | None = None
    mixes: list[str] = field(default_factory=list)  # The first warnings, if several models answered one run.

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state)
        secrets: set[str] = set()  # An earlier release kept them, if they differed.
        for name, pair in self.settings.items():
            is_secret = any(map(is_secret_name, name.split(".")))
            secrets.update(secrets_in(pair, is_secret=is_secret))
            self.settings[name] = tuple(without_secrets(pair, is_secret=is_secret))
        self.warnings[:] = [without_echoes(warning, secrets) for warning in self.warnings]
        # An earlier release had a second reading, with suspects as failures. The first release kept only its verdict.
        figures = vars(self).pop("suspects_as_failures", {})
        reading = figures | {"verdict": vars(self).pop("verdict_suspects_as_failures", self.verdict)}
        if not reading.items() <= vars(self).items():
            stale = "its floor and its counts of attempts" if figures else "all of its figures"
            note = f"an earlier release made this comparison, so {stale} leave suspects out"
            vars(self).update(reading, warnings=[note, *self.warnings])

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def __str__(self) -> str:
        low, high = (f"{100 * bound:+.1f}" for bound in self.interval)
        rows = [("verdict", self.verdict)]
        for index, (name, values) in enumerate(self.settings.items()):
            change = " -> ".join("unset" if value is None else f"{value!s:.60}" for value in values)
            rows.append(("" if index else "settings differ", f"{name} {change}"))
        rows += [
            ("difference", f"{100 * self.difference:+.1f} points  (95% interval {low} to {high})"),
            ("pass rate", f"{percent(self.before)} before, {percent(self.after)} after"),
            ("paired", f"{self.attempts} attempts on {self.tasks} tasks"),
            ("p-value", f"{self.p_value:.3g}  (exact sign-flip test)"),
            ("resolution floor", floor_sentence(self.resolution_floor, self.attempts == self.tasks)),
        ]
        if self.unsafe:  # A comparison that an earlier release pickled has neither row.
            rows.append(("unsafe episodes", "{} before, {} after".format(*self.unsafe)))
            if any(unchecked := self.unchecked_for_safety or ()):
                rows.append(("", "safety was never checked in {} before, {} after".format(*unchecked)))
            rows += [("gate", self.gate), *(("", reason) for reason in self.gate_reasons)]
        notes = [f"note: {warning}" for warning in self.warnings[len(self.mixes) :]]
        return "\n".join([*(f"{mix}.\n" for mix in self.mixes), columns(rows), *notes, "", columns(self._details())])

    def _details(self) -> list[tuple[str, str]]:
        rows = [("what moved", f"{'before':>8}  {'after':>8}")]
        for name, pair in [*self.failure_categories.items(), *self.moved.items()]:
            style = ",.1f" if name.startswith("mean") else "d"
            rows.append((f"  {name}", "  ".join(f"{known(figure, style):>8}" for figure in pair)))
        rows.append(("", ""))
        for title, tasks in ("improved", self.improved), ("regressed", self.regressed):
            rows.append((title, counted(len(tasks), "task")))
            rows += [("", "{before} -> {after} of {attempts}  {task_id}  {slug}".format(**task)) for task in tasks]
        return rows


def compare(before: Run | Path, after: Run | Path, *, force: bool = False) -> Comparison:
    """Say whether `after` is better than `before`. Each is a run, or a path that `load_run` reads.

    Runs on servers that grade differently are refused. With `force`, they are compared with a warning.
    """
    before, after = as_run(before), as_run(after)
    old, new = results_of(before), results_of(after)
    if (differences := old.plan.differences(new.plan)) and not force:
        raise InvalidRequest(f"{not_comparable(differences)}; `force=True` compares them anyway")
    if not (comparison := compare_results(old, new)):
        raise InvalidRequest("the runs have no graded task in common")
    return with_warnings(comparison, before, after)


def with_warnings(comparison: Comparison, before: Run, after: Run) -> Comparison:
    runs = {"before": before, "after": after}
    warnings = [sentence for _, sentence in cautions(comparison, runs)]
    return dataclasses.replace(comparison, warnings=warnings, mixes=mixes_in(runs))


def compare_results(old: Results, new: Results) -> Comparison | None:
    """The figures, without warnings. None if the runs share no attempt that has a grade or is a suspect."""
    if not (rows := _paired(old, new, _if_both_count)):
        return None
    result, changed = _test(rows), sorted(filter(_gain, rows), key=lambda row: -abs(_gain(row)))
    paired = [(a, b) for _, pairs in _attempts(old, new) for a, b in pairs if a and b and _if_both_count(a, b)]
    first, second = [a for a, _ in paired], [b for _, b in paired]
    settings = changed_settings(old.plan.settings, new.plan.settings)
    comparison = Comparison(
        **result,
        resolution_floor=math.hypot(*map(stats.resolution_floor, _counts(rows))) / math.sqrt(2),
        tasks=len(rows),
        attempts=sum(row["attempts"] for row in rows),
        improved=[row for row in changed if _gain(row) > 0],
        regressed=[row for row in changed if _gain(row) < 0],
        warnings=[],
        could_hide_worse=result["verdict"] != "worse" and _test(_paired(old, new, _at_worst))["verdict"] == "worse",
        settings=with_short_names(settings),
        failure_categories=_side_by_side(failure_categories(first), failure_categories(second), 0),
        moved=_side_by_side(_habits(first), _habits(second), None),
        within_task_p_value=_gate.p_value(old.tally(), new.tally()),
        unsafe=_on_shared_tasks(old, new, lambda outcome: outcome.is_unsafe),
        unchecked_for_safety=_on_shared_tasks(old, new, lambda outcome: outcome.is_unchecked),
    )
    gate, reasons = _gate_of(comparison, old, new)
    return dataclasses.replace(comparison, gate=gate, gate_reasons=reasons)


def _gate_of(comparison: Comparison, old: Results, new: Results) -> tuple[str, list[str]]:
    reasons = list(_gate.failures(old, new))
    if comparison.verdict == "worse":
        reasons.insert(0, "the verdict is worse")
    if reasons:
        return "failed", reasons
    if comparison.could_hide_worse or _gate.could_hide_a_failure(old, new):
        return "undecided", ["missing grades could hide a failure: measure every task of the baseline, in full"]
    return "passed", []


def _on_shared_tasks(old: Results, new: Results, test: Callable[[Outcome], bool]) -> tuple[int, int]:
    """How many of each run's attempts meet the test, on the tasks that both planned."""
    shared = old.outcomes.keys() & new.outcomes.keys()
    before, after = (sum(test(one) for task_id in shared for one in run.attempts(task_id)) for run in (old, new))
    return before, after


def _attempts(old: Results, new: Results) -> Iterator[tuple[Task, list[tuple[Outcome | None, Outcome | None]]]]:
    """Each task that both runs planned, with both outcomes of each repeat that both planned. None was not run."""
    repeats = range(1, min(old.plan.repeats, new.plan.repeats) + 1)
    for task in old.plan.tasks:
        if (later := new.outcomes.get(task.task_id)) is not None:
            yield task, [(old.outcomes[task.task_id].get(repeat), later.get(repeat)) for repeat in repeats]


# Two ways to count a pair of attempts. Each says whether they passed, or returns None to leave them out.


def _if_both_count(old: Outcome | None, new: Outcome | None) -> tuple[bool, bool] | None:
    return (old.passed, new.passed) if old and new and old.counts and new.counts else None


def _at_worst(old: Outcome | None, new: Outcome | None) -> tuple[bool, bool]:
    """No other way to fill in the missing grades gives a smaller p-value for "worse"."""
    return old is None or not old.counts or old.passed, new is not None and new.passed


def _paired(
    old: Results, new: Results, count: Callable[[Outcome | None, Outcome | None], tuple[bool, bool] | None]
) -> list[_Row]:
    """Each task's passes before and after, on the repeats that count."""
    rows = []
    for task, pairs in _attempts(old, new):
        if passes := [both for pair in pairs if (both := count(*pair))]:
            counts = {"before": sum(one for one, _ in passes), "after": sum(other for _, other in passes)}
            rows.append({"task_id": task.task_id, "slug": task.slug, **counts, "attempts": len(passes)})
    return rows


def _counts(rows: list[_Row]) -> list[list[tuple[int, int]]]:
    return [[(row[side], row["attempts"]) for row in rows] for side in ("before", "after")]


def _gain(row: _Row) -> int:
    return int(row["after"] - row["before"])


def _test(rows: list[_Row]) -> dict[str, Any]:
    first, second = _counts(rows)
    verdict, interval = stats.paired_verdict(first, second)
    before, after = stats.pass_rate(first), stats.pass_rate(second)
    figures = {"before": before, "after": after, "difference": after - before, "interval": interval}
    return {"verdict": verdict, **figures, "p_value": stats.paired_p_value(first, second)}


def _habits(outcomes: list[Outcome]) -> dict[str, float | None]:
    def total(counts: list[int | None]) -> int | None:
        return None if all(count is None for count in counts) else sum(filter(None, counts))

    return {
        "cut_off": total([outcome.cut_off for outcome in outcomes]),
        "unparsable": total([outcome.unparsable for outcome in outcomes]),
        "gamed": sum(outcome.gamed is not None for outcome in outcomes),
        **mean_usage(outcomes),
    }


def _side_by_side(one: dict[str, Any], other: dict[str, Any], absent: object) -> dict[str, tuple[Any, Any]]:
    return {name: (one.get(name, absent), other.get(name, absent)) for name in one | other}


_FEWEST_TELLING_TASKS = 6  # The smallest p-value on n differing tasks is 2 / 2**n.
# Settings that two checkpoints should differ in. Any variable that a policy reads may be what names its checkpoint.
_NAMES_A_CHECKPOINT = re.compile(r"(^|\.)((model|name|function|fingerprint)$|reads\.)")


def cautions(comparison: Comparison, runs: Mapping[str, Run]) -> Iterator[tuple[str, str]]:
    """Each topic and its sentence, the most important first. `runs` has the two by the names to call them."""
    old, new = (results_of(run) for run in runs.values())

    def both(*figures: object) -> str:
        names = list(runs) if list(runs) == ["before", "after"] else [f"for {name}" for name in runs]
        return ", ".join(f"{figure} {name}" for figure, name in zip(figures, names, strict=True))

    yield from ((f"mix {number}", sentence) for number, sentence in enumerate(mixes_in(runs)))
    if differences := old.plan.differences(new.plan):
        yield "servers", not_comparable(differences)
    if old.outcomes.keys() != new.outcomes.keys():
        sentence = (
            f"the runs' tasks differ ({both(len(old.outcomes), len(new.outcomes))}), and only the "
            f"{len(old.outcomes.keys() & new.outcomes.keys())} in both count. Choosing tasks by their results fakes a "
            "gain, because a task that failed by chance tends to pass next time: measure both on the same tasks"
        )
        yield "tasks", sentence
    if comparison.could_hide_worse:
        remedy = "resume the run that lacks them"
        yield "missing", f"so many grades are missing that they could hide a verdict of worse: {remedy}"
    if reworded := _tasks_opened_differently(old, new):
        sentence = (
            f"the model's opening messages differ on {counted(reworded, 'task')}, so a change may be theirs and not "
            "the checkpoint's. They hold the instructions, the caller's role, the server's date and its guide"
        )
        yield "opening", sentence
    if names := [name for name in comparison.settings if not _NAMES_A_CHECKPOINT.search(name)]:
        changed = ", ".join(names)
        yield "settings", f"the settings differ ({changed}), so a change may be theirs and not the checkpoint's"
    gamed_before, gamed_after = (count or 0 for count in comparison.moved["gamed"])
    if gamed_after > gamed_before:
        yield "gamed", f"more rewards look gamed ({both(gamed_before, gamed_after)}), and their grades stand"
    if (count := len(comparison.improved) + len(comparison.regressed)) < _FEWEST_TELLING_TASKS:
        yield "few", f"{counted(count, 'task')} differed, and the test cannot reach 0.05 unless at least six do"
    for name, run in runs.items():
        if run.summary.sampled_from:
            yield f"sample {name}", f"the run {name} is no fair sample, so the difference may not hold for the suite"
        if stopped := results_of(run).stopped:
            yield "stopped", f"the run {name} stopped early: {stopped}"
        if unpaired := run.summary.expected - comparison.attempts:
            own = f" (it lacks {counted(run.summary.missing, 'grade')} itself)" if run.summary.missing else ""
            yield "unpaired", f"the run {name} has {counted(unpaired, 'attempt')} without a partner{own}"
    if old.plan.is_from_another_day(new.plan):
        days = " and ".join(str(run.plan.identity[DATA_ANCHOR]) for run in (old, new))
        yield "days", f"the runs' data is anchored on different days ({days}), which GraphJin's method allows"
    for sentence in server_info.cautions(old.plan.health, new.plan.health):
        yield "binaries", sentence
    if server_info.is_sandbox(old.plan.health) or server_info.is_sandbox(new.plan.health):
        yield "sandbox", server_info.SANDBOX_NOTICE


def mixes_in(runs: Mapping[str, Run]) -> list[str]:
    return [f"the run {name} is a mix: {sentence}" for name, run in runs.items() for sentence in run.summary.mixes]


def not_comparable(differences: list[str]) -> str:
    return f"the runs are not comparable: they differ in {', '.join(differences)}"


def _tasks_opened_differently(old: Results, new: Results) -> int:
    def openings(run: Results, task_id: str) -> set[int]:
        return {outcome.opening for outcome in run.outcomes[task_id].values() if outcome.opening is not None}

    pairs = ((openings(old, task_id), openings(new, task_id)) for task_id in old.outcomes.keys() & new.outcomes.keys())
    return sum(bool(before and after) and before != after for before, after in pairs)
