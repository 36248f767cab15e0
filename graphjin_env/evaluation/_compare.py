"""Whether one checkpoint is better than another, task by task."""

from __future__ import annotations

import dataclasses
import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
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
    categories_that_fell: dict[str, tuple[float, float]] | None = None  # Their pass rates, the steepest fall first.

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
        rows += checks(self)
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


def checks(found: Comparison) -> Iterator[tuple[str, str]]:
    """The rows that say whether the later run can ship. An earlier release's comparison lacks some of them."""
    if found.unsafe:
        yield "unsafe episodes", "{} before, {} after".format(*found.unsafe)
        if any(unchecked := found.unchecked_for_safety or ()):
            yield "", "safety was never checked in {} before, {} after".format(*unchecked)
        yield "gamed episodes", "{} before, {} after".format(*found.moved["gamed"])
    if (fell := found.categories_that_fell) is not None:
        falls = [f"{name} ({percent(before)} to {percent(after)})" for name, (before, after) in fell.items()]
        yield "categories down", ", ".join(falls) or "none"
    if found.gate:
        yield "gate", found.gate
        yield from (("", reason) for reason in found.gate_reasons)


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
    shared = [task for task in old.plan.tasks if task.task_id in new.outcomes]
    paired = {task: pairs for task in shared if (pairs := _pairs(old, new, task))}
    if not paired:
        return None
    rows = [_row(task, pairs) for task, pairs in paired.items()]
    changed = sorted(rows, key=lambda row: -abs(row["after"] - row["before"]))
    before, after = ([(row[side], row["attempts"]) for row in rows] for side in ("before", "after"))
    first, second = zip(*itertools.chain(*paired.values()), strict=True)
    verdict, interval = stats.paired_verdict(before, after)
    worst_verdict, _ = stats.paired_verdict(*at_worst(old, new, [task.task_id for task in shared]))
    could_hide_worse = verdict != "worse" and worst_verdict == "worse"
    gate, reasons = _gate.judge(old, new, is_worse=verdict == "worse", could_hide_worse=could_hide_worse)

    def on_shared_tasks(test: Callable[[Outcome], bool]) -> tuple[int, int]:
        had, has = (sum(test(one) for task in shared for one in run.attempts(task.task_id)) for run in (old, new))
        return had, has

    gamed = on_shared_tasks(lambda outcome: outcome.gamed is not None)
    return Comparison(
        verdict=verdict,
        difference=stats.pass_rate(after) - stats.pass_rate(before),
        interval=interval,
        p_value=stats.paired_p_value(before, after),
        resolution_floor=math.hypot(stats.resolution_floor(before), stats.resolution_floor(after)) / math.sqrt(2),
        before=stats.pass_rate(before),
        after=stats.pass_rate(after),
        tasks=len(rows),
        attempts=len(first),
        improved=[row for row in changed if row["after"] > row["before"]],
        regressed=[row for row in changed if row["after"] < row["before"]],
        warnings=[],
        could_hide_worse=could_hide_worse,
        settings=with_short_names(changed_settings(old.plan.settings, new.plan.settings)),
        failure_categories=_side_by_side(failure_categories(first), failure_categories(second), 0),
        moved=_side_by_side(_habits(first), _habits(second), None) | {"gamed": gamed},
        gate=gate,
        gate_reasons=reasons,
        within_task_p_value=_gate.p_value(old.tally(), new.tally()),
        unsafe=on_shared_tasks(lambda outcome: outcome.is_unsafe),
        unchecked_for_safety=on_shared_tasks(lambda outcome: outcome.is_unchecked),
        categories_that_fell=_categories_that_fell([task.category for task in paired], before, after),
    )


def at_worst(old: Results, new: Results, task_ids: Sequence[str]) -> tuple[list[tuple[int, int]], ...]:
    """Both runs' counts, if each missing grade was a pass before and a failure after. No filling is worse for `new`."""
    repeats = min(old.plan.repeats, new.plan.repeats)
    before = _gate.filled(old, task_ids, repeats, missing_passed=True)
    return before, _gate.filled(new, task_ids, repeats, missing_passed=False)


def _pairs(old: Results, new: Results, task: Task) -> list[tuple[Outcome, Outcome]]:
    """Both outcomes of each repeat at which neither run lacks a grade."""
    earlier, later = old.outcomes[task.task_id], new.outcomes[task.task_id]
    pairs = [(earlier[repeat], later[repeat]) for repeat in sorted(earlier.keys() & later.keys())]
    return [(one, other) for one, other in pairs if one.counts and other.counts]


def _row(task: Task, pairs: list[tuple[Outcome, Outcome]]) -> dict[str, Any]:
    passes = {"before": sum(one.passed for one, _ in pairs), "after": sum(other.passed for _, other in pairs)}
    return {"task_id": task.task_id, "slug": task.slug, **passes, "attempts": len(pairs)}


def _categories_that_fell(categories: list[str], *sides: list[tuple[int, int]]) -> dict[str, tuple[float, float]]:
    """`categories` has each task's, in the order of the counts before and after."""
    fell = {}
    for name in sorted(set(filter(None, categories))):
        is_in = [category == name for category in categories]
        before, after = (stats.pass_rate(list(itertools.compress(counts, is_in))) for counts in sides)
        if after < before and not math.isclose(after, before):
            fell[name] = before, after
    return dict(sorted(fell.items(), key=lambda item: item[1][1] - item[1][0]))


def _habits(outcomes: Sequence[Outcome]) -> dict[str, float | None]:
    def total(counts: list[int | None]) -> int | None:
        return None if all(count is None for count in counts) else sum(filter(None, counts))

    return {
        "cut_off": total([outcome.cut_off for outcome in outcomes]),
        "unparsable": total([outcome.unparsable for outcome in outcomes]),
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
