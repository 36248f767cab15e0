"""Which task comes next: shuffled epochs, or a curriculum. Both name a task by its position in the list."""

from __future__ import annotations

import random
from collections.abc import Iterable
from typing import Any

from .._core.transport.task_index import as_tasks
from .._core.types.checks import require_count
from .._core.types.group import Group, is_informative
from .._core.types.values import Task

_FAIR_TURN = 10  # every tenth draw goes to the task that has waited longest
_PRIOR_DIFFERED, _PRIOR_PLAYED = 0.1, 0.5  # These counts stand in for evidence that has faded.
_KEPT_A_GROUP = 0.8  # each new group of a task fades its older ones, however recent they are


class Curriculum:
    """Tasks for a Collector, drawn more often while their groups' rewards differ, since only those give a gradient.

    Every task is played once before any is played twice, and after that at least once in ten epochs' worth of groups.
    Evidence loses half of its weight in `half_life` groups, by default twice as many as there are tasks.
    It favours tasks of middling difficulty, so a batch's reward and pass rate no longer show progress.
    """

    def __init__(self, tasks: Iterable[Task | str], *, half_life: int | None = None) -> None:
        self.tasks = list(as_tasks(tasks))
        self.half_life = 2 * len(self.tasks) if half_life is None else require_count("half_life", half_life)

    def __repr__(self) -> str:
        return f"Curriculum({len(self.tasks)} tasks, half_life={self.half_life})"


class Epochs:
    """Each task once, in a seeded order, and then again in another."""

    def __init__(self, size: int, seed: int) -> None:
        self._size, self._seed, self._drawn = size, seed, 0
        self._shuffled: tuple[object, list[int]] = None, []

    def draw(self) -> int:
        epoch, position = divmod(self._drawn, self._size)
        if self._shuffled[0] != (name := f"{self._seed}/epoch {epoch}"):
            self._shuffled = name, random.Random(name).sample(range(self._size), self._size)
        self._drawn += 1
        return self._shuffled[1][position]

    def observe(self, task: int, group: Group) -> None:
        """Take note of how a task's group went."""

    def state(self) -> dict[str, Any]:
        return {"seed": self._seed, "drawn": self._drawn}

    def restore(self, state: dict[str, Any]) -> None:
        self._seed, self._drawn = require_count("seed", state["seed"], 0), require_count("drawn", state["drawn"], 0)


class Adaptive(Epochs):
    """One epoch, and then draws weighted by the square of the chance that a task's group will differ."""

    def __init__(self, size: int, seed: int, half_life: int) -> None:
        super().__init__(size, seed)
        self._fade = 0.5 ** (1 / half_life)
        self._differed, self._played, self._last_drawn = [0.0] * size, [0.0] * size, [-1] * size

    def draw(self) -> int:
        if self._drawn < self._size:
            task = super().draw()
        else:
            self._drawn += 1
            if self._drawn % _FAIR_TURN == 0:
                task = min(range(self._size), key=self._last_drawn.__getitem__)
            else:
                evidence = zip(self._differed, self._played, strict=True)
                weights = [((_PRIOR_DIFFERED + hits) / (_PRIOR_PLAYED + tries)) ** 2 for hits, tries in evidence]
                [task] = random.Random(f"{self._seed}/draw {self._drawn}").choices(range(self._size), weights)
        self._last_drawn[task] = self._drawn
        return task

    def observe(self, task: int, group: Group) -> None:
        self._differed = [self._fade * hits for hits in self._differed]
        self._played = [self._fade * tries for tries in self._played]
        if sum(not episode.error or episode.error.suspect for episode in group) >= 2:  # Faults say nothing of a task.
            self._differed[task] = _KEPT_A_GROUP * self._differed[task] + is_informative(group)
            self._played[task] = _KEPT_A_GROUP * self._played[task] + 1

    def state(self) -> dict[str, Any]:
        evidence = zip(self._differed, self._played, self._last_drawn, strict=True)
        return super().state() | {"evidence": [list(row) for row in evidence]}

    def restore(self, state: dict[str, Any]) -> None:
        """A state that was saved without a curriculum starts with no evidence."""
        super().restore(state)
        for task, (hits, tries, drawn) in enumerate(state.get("evidence", ())):
            self._differed[task], self._played[task], self._last_drawn[task] = float(hits), float(tries), int(drawn)
