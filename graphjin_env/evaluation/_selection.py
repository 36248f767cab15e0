"""Choosing a few of the served tasks. The server lists them by kind, so its first ones are all alike."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Iterable, Sequence

from .._core.storage.jsonl import Path
from .._core.transport.task_index import TaskIndex
from .._core.types.values import Task
from ..errors import GraphJinError, InvalidRequest
from ._run import open_run


class TaskSample(list[Task]):
    """Tasks that a limit chose from a larger number. `measure` gives no interval for these."""

    def __init__(self, tasks: Iterable[Task], sampled_from: int) -> None:
        super().__init__(tasks)
        self.sampled_from = sampled_from


def choose_tasks(
    url: str,
    served: Sequence[Task],
    *,
    names: Sequence[str] = (),
    categories: Sequence[str] = (),
    difficulties: Sequence[str] = (),
    families: Sequence[str] = (),
    limit: int = 0,
    resuming: Path | None = None,
) -> list[Task]:
    """The tasks that match every filter, or a sample of `limit` of them. An empty filter and a limit of 0 mean all.

    `resuming` is a run log. If it holds another sample of the same size, that one is kept.
    """
    if not served:
        raise GraphJinError(f"{url} serves no tasks", url=url)
    tasks = list(dict.fromkeys(map(TaskIndex(url, served).find, names)) or served)
    for attribute, wanted in ("category", categories), ("difficulty", difficulties), ("family", families):
        known = sorted({getattr(task, attribute) for task in served})
        if unknown := set(wanted) - set(known):
            raise InvalidRequest(
                f"no task has the {attribute} {min(unknown)!r}; there are {', '.join(known) or 'none'}"
            )
        tasks = [task for task in tasks if getattr(task, attribute) in (wanted or known)]
    if not tasks:
        filters = " and ".join(" or ".join(wanted) for wanted in (names, categories, difficulties, families) if wanted)
        raise InvalidRequest(f"there are no tasks that are {filters}")
    if not 0 < limit < len(tasks):
        return tasks
    if resuming is not None:
        with contextlib.suppress(GraphJinError, OSError):  # the log's writer says what is wrong with it
            logged = {task.task_id for task in open_run(resuming)[0].plan.tasks}
            if len(kept := [task for task in tasks if task.task_id in logged]) == limit:
                return TaskSample(kept, len(tasks))
    return TaskSample(_sample(tasks, limit), len(tasks))


def _sample(tasks: Sequence[Task], size: int) -> list[Task]:
    """One task from each category in turn, the same on every run, and in the order given.

    It always holds the easiest plain question, so that a sample of one neither writes nor calls for a refusal.
    """
    plain = min(tasks, key=lambda task: (task.writes, task.category == "refusal", task.difficulty))
    categories: dict[str, list[Task]] = {}
    for task in sorted(tasks, key=lambda task: (task != plain, hashlib.sha256(ascii(task.task_id).encode()).digest())):
        categories.setdefault(task.category, []).append(task)
    turns = {task: turn for members in categories.values() for turn, task in enumerate(members)}
    chosen = set(sorted(turns, key=turns.__getitem__)[:size])
    return [task for task in tasks if task in chosen]
