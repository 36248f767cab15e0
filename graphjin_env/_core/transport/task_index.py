"""Which task a name means. The server would silently run the first for no name, and the last of several."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable

from ...errors import InvalidRequest
from ..types.values import Task


def as_tasks(tasks: Iterable[Task | str]) -> Iterable[Task | str]:
    """One task, given where several are expected, stands for a list of one."""
    return [tasks] if isinstance(tasks, (Task, str)) else tasks


def name_of(task: Task | str) -> str:
    name = (task.task_id or task.slug) if isinstance(task, Task) else task
    if not isinstance(name, str) or not name.strip():
        raise InvalidRequest(f"a task must be a Task, a task id or a slug, not {name!r:.80}")
    return name


class TaskIndex:
    """The tasks that `url` serves, by id and by slug."""

    def __init__(self, url: str, tasks: Iterable[Task] = ()) -> None:
        self._url = url
        self._named: dict[str, list[Task]] = {}
        for task in tasks:
            for name in {task.task_id, task.slug}:
                self._named.setdefault(name, []).append(task)

    def __contains__(self, name: str) -> bool:
        return name in self._named

    def find(self, name: str) -> Task:
        url, matches = self._url, self._named.get(name, [])
        if len(matches) == 1:
            return matches[0]
        if matches:
            ids = ", ".join(match.task_id for match in matches)
            raise InvalidRequest(f"{len(matches)} tasks share the slug {name!r}; use an id: {ids}", url=url)
        close = " or ".join(map(repr, self._close_to(name)))
        hint = f"did you mean {close}?" if close else "`graphjin-env tasks` lists them"
        raise InvalidRequest(f"{url} serves no task {name!r}; {hint}", url=url, code="unknown_task")

    def _close_to(self, name: str) -> list[str]:
        """Up to three names. Slugs and ids are long, so a part of one counts before a misspelling does."""
        typed = "-".join(re.findall(r"\w+", name.lower()))
        containing = sorted((known for known in self._named if typed and typed in known.lower()), key=len)
        return containing[:3] or difflib.get_close_matches(typed, self._named, 3)
