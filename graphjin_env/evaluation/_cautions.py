"""What may make a comparison's verdict wrong, and what limits it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from .._core.types import server_info
from .._core.types.words import counted
from ._record import DATA_ANCHOR, Results
from ._run import Run, results_of

if TYPE_CHECKING:
    from ._compare import Comparison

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
