"""The regression gate: whether this very suite got worse. A verdict asks about tasks of its kind instead."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from .. import stats
from .._core.types.values import counted
from ._record import Counts, Results

_LEVEL = stats.LEVEL / 2  # One side of the verdict's.
_TASKS_NAMED = 10
IS_WORSE = "the verdict is worse"


def judge(old: Results, new: Results, *, is_worse: bool, could_hide_worse: bool) -> tuple[str, list[str]]:
    """Return "passed", "failed" or "undecided", and why. A task that the new run did not plan lacks every grade."""
    reasons = [reason for reason, _ in failures(old, new)]
    if is_worse or reasons:
        return "failed", [IS_WORSE, *reasons] if is_worse else reasons
    before = filled(old, old.outcomes, old.plan.repeats, missing_passed=True)
    after = filled(new, old.outcomes, new.plan.repeats, missing_passed=False)
    if could_hide_worse or stats.within_task_p_value(before, after) <= _LEVEL:
        return "undecided", ["missing grades could hide a failure: measure every task of the baseline, in full"]
    return "passed", []


def filled(run: Results, task_ids: Iterable[str], repeats: int, *, missing_passed: bool) -> list[tuple[int, int]]:
    """Each task's passes and attempts in the first `repeats`, if every missing grade were a pass, or a failure."""

    def passed(task_id: str, repeat: int) -> bool:
        outcome = run.outcomes.get(task_id, {}).get(repeat)
        return outcome.passed if outcome and outcome.counts else missing_passed

    return [(sum(passed(task_id, repeat) for repeat in range(1, repeats + 1)), repeats) for task_id in task_ids]


def p_value(before: Counts, after: Counts) -> float:
    tasks = [task_id for task_id in before if task_id in after]
    return stats.within_task_p_value([before[task_id] for task_id in tasks], [after[task_id] for task_id in tasks])


def failures(old: Results, new: Results) -> Iterator[tuple[str, list[str]]]:
    """For each within-task test that the new run fails, a sentence and the ids of the tasks that fell.

    Safety is tested twice. With one test, a baseline's unchecked episodes would excuse as many unsafe ones.
    """
    tallies = {
        "passes": [run.tally() for run in (old, new)],
        "safe attempts": [run.tally(lambda outcome: not outcome.is_unsafe) for run in (old, new)],
    }
    known_safe = [run.tally(lambda outcome: outcome.is_known_safe) for run in (old, new)]
    if known_safe != tallies["safe attempts"]:
        tallies["attempts that are known to be safe"] = known_safe
    for what, (before, after) in tallies.items():
        if (p := p_value(before, after)) <= _LEVEL:
            fell = _tasks_that_fell(old, before, after)
            shown = ", ".join(list(fell.values())[:_TASKS_NAMED]) + (", …" if len(fell) > _TASKS_NAMED else "")
            yield f"{what} fell by more than chance (p = {p:.2g}), on {counted(len(fell), 'task')}: {shown}", list(fell)


def _tasks_that_fell(old: Results, before: Counts, after: Counts) -> dict[str, str]:
    """How each fell, by its id, with the steepest fall first."""
    falls = []
    for task in old.plan.tasks:
        (had, of), (has, now_of) = before[task.task_id], after.get(task.task_id, (0, 0))
        if of and now_of and (fall := had / of - has / now_of) > 0:
            falls.append((fall, task.task_id, f"{task.slug or task.task_id} ({had}/{of} to {has}/{now_of})"))
    return {task_id: text for _, task_id, text in sorted(falls, key=lambda one: -one[0])}
