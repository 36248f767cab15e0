"""Which task comes next, which groups make up a batch, and how far a collector has come.

Only the order of the draws and the rewards decide, and never an episode's speed.
"""

from __future__ import annotations

import copy
import dataclasses
import random
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .._core.transport.endpoint import as_tasks
from .._core.types import strict_json
from .._core.types.failures import Failure, require_count
from .._core.types.group import Group, is_informative
from .._core.types.values import Task, tally
from ..errors import GraphJinError, RunAborted

_FAIR_TURN = 10  # every tenth draw goes to the task that has waited longest
_PRIOR_DIFFERED, _PRIOR_PLAYED = 0.1, 0.5  # These counts stand in for evidence that has faded.
_KEPT_A_GROUP = 0.8  # each new group of a task fades its older ones, however recent they are

_MOST_TURNS_MISSED = 8

_BATCHES_WITHOUT_A_GRADE = 3
_GROUPS_WITHOUT_A_GRADE = 24  # So many, because a quarter of a suite's tasks can be broken, or too long for the model.
_SUSPECT_GROUPS_AT_THE_START = 4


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


@dataclass(frozen=True)
class Progress:
    """It is replaced whole and never changed, so that Ctrl-C cannot leave it half updated.

    A task is named by its position in the collector's list.
    """

    order: Epochs
    step: int = 0
    drawn: tuple[int, ...] = ()  # The tasks of the groups to come.
    played: int = 0  # How many groups came before those.
    # For each task that is set aside: how many turns it must still miss, and how many in all this time.
    set_aside: Mapping[int, tuple[int, int]] = field(default_factory=dict)
    segment: str = ""  # Names the start or resume that handed out the latest batch.

    def with_drawn(self, count: int) -> Progress:
        """The progress once `count` tasks are drawn and waiting."""
        if len(self.drawn) >= count:
            return self
        order, drawn, set_aside = copy.deepcopy(self.order), list(self.drawn), dict(self.set_aside)
        while len(drawn) < count:
            task = order.draw()
            left, turns = set_aside.get(task, (0, 0))
            if left:
                set_aside[task] = left - 1, turns
            else:
                drawn.append(task)
        return dataclasses.replace(self, order=order, drawn=tuple(drawn), set_aside=set_aside)

    def after_batch(self, groups: Sequence[Group], segment: str) -> Progress:
        """The progress once the first tasks that were drawn have given these groups."""
        order, set_aside = copy.deepcopy(self.order), dict(self.set_aside)
        for task, group in zip(self.drawn, groups, strict=False):
            order.observe(task, group)
            _, turns = set_aside.pop(task, (0, 0))
            if is_broken(group):
                turns = min(2 * turns or 1, _MOST_TURNS_MISSED)
                set_aside[task] = turns, turns
        return Progress(order, self.step + 1, self.drawn[len(groups) :], self.played + len(groups), set_aside, segment)

    def to_json(self) -> dict[str, Any]:
        order = self.order.state()
        optional = {
            "turns_missed": order["drawn"] - len(self.drawn) - self.played,
            "set_aside": [[task, *turns] for task, turns in self.set_aside.items()],
            "stretch": self.segment,
        }
        required = {"step": self.step, "drawn": list(self.drawn), "order": order}
        return required | {name: value for name, value in optional.items() if value}

    def restored(self, state: Mapping[str, Any], task_count: int) -> Progress:
        """The progress that `to_json` stored, under this one's kind of order."""
        order = copy.deepcopy(self.order)
        order.restore(state["order"])
        drawn = tuple(require_count("a drawn task", task, least=0) for task in state["drawn"])
        if max(drawn, default=0) >= task_count:
            raise ValueError("a drawn task is out of range")
        played = order.state()["drawn"] - len(drawn) - strict_json.field(state, "turns_missed", int)
        set_aside = {int(task): (max(0, int(left)), int(turns)) for task, left, turns in state.get("set_aside", ())}
        step = require_count("step", state["step"], least=0)
        return Progress(order, step, drawn, played, set_aside, strict_json.field(state, "stretch", str))


def is_broken(group: Group) -> bool:
    """Whether every attempt ended in a fault. The runner has waited out any outage, so the task is to blame."""
    return all(episode.error and not episode.error.suspect for episode in group)


class Selection:
    """Is shown the finished groups in the order drawn, and says which are replaced by a further one."""

    def __init__(self, refill: int) -> None:
        self.refills = 0
        self._refill = refill

    def replaces(self, group: Group) -> bool:
        """A group without any reward is always replaced. One that ties is, while there are refills left."""
        if all(episode.training_reward is None for episode in group):
            return True
        if self.refills < self._refill and not is_informative(group):
            self.refills += 1
            return True
        return False


class UngradedStreak:
    """The groups in a row in which nothing that the model did was graded. A long one ends the run."""

    def __init__(self, groups_a_batch: int, *, is_resumed: bool = False) -> None:
        self._least = _BATCHES_WITHOUT_A_GRADE * groups_a_batch
        self._errors: list[Failure] = []
        self._has_graded = is_resumed

    def add(self, group: Group) -> None:
        errors = [episode.error for episode in group if episode.error]
        if any(episode.graded and (episode.turns or episode.mode != "step") for episode in group):
            self._errors, self._has_graded = [], True
        elif errors:
            self._errors.append(errors[0])
            is_setup = not self._has_graded and all(error.suspect for error in self._errors)
            if len(self._errors) >= max(
                self._least, _SUSPECT_GROUPS_AT_THE_START if is_setup else _GROUPS_WITHOUT_A_GRADE
            ):
                raise RunAborted(_reason(self._errors))


def _reason(errors: Sequence[Failure]) -> GraphJinError:
    kinds = tally(Counter(str(error.kind) for error in errors))
    message = f"nothing can be graded: {len(errors)} groups in a row have no grade ({kinds}), last {errors[-1]}"
    return GraphJinError(message, kind=errors[-1].kind)
