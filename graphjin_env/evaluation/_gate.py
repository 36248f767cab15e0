"""The regression gate: whether this very suite got worse. A verdict asks about tasks of its kind instead."""

from __future__ import annotations

from collections.abc import Iterator

from .. import stats
from .._core.types.values import counted
from ._record import Counts, Results

_LEVEL = stats.LEVEL / 2  # One side of the verdict's.
_TASKS_NAMED = 10


def p_value(before: Counts, after: Counts) -> float:
    tasks = [task_id for task_id in before if task_id in after]
    return stats.within_task_p_value([before[task_id] for task_id in tasks], [after[task_id] for task_id in tasks])


def failures(old: Results, new: Results) -> Iterator[str]:
    """A sentence for each within-task test that the new run fails.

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
            yield f"{what} fell by more than chance (p = {p:.2g}), on {_tasks_that_fell(old, before, after)}"


def could_hide_a_failure(old: Results, new: Results) -> bool:
    """Whether the passes would fail the test, if each missing grade had been a pass before and a failure after.

    A task that the new run did not plan is missing all of its grades.
    """
    had, has = old.tally(), new.tally()
    planned = old.plan.repeats
    before = {task_id: (passed + planned - attempts, planned) for task_id, (passed, attempts) in had.items()}
    after = {task_id: (has[task_id][0] if task_id in has else 0, new.plan.repeats) for task_id in had}
    return p_value(before, after) <= _LEVEL


def _tasks_that_fell(old: Results, before: Counts, after: Counts) -> str:
    """Their names, with the steepest fall first."""
    falls = []
    for task in old.plan.tasks:
        (had, of), (has, now_of) = before[task.task_id], after.get(task.task_id, (0, 0))
        if of and now_of and (fall := had / of - has / now_of) > 0:
            falls.append((fall, f"{task.slug or task.task_id} ({had}/{of} to {has}/{now_of})"))
    names = [name for _, name in sorted(falls, key=lambda pair: -pair[0])]
    shown = ", ".join(names[:_TASKS_NAMED]) + (", …" if len(names) > _TASKS_NAMED else "")
    return f"{counted(len(names), 'task')}: {shown}"
