"""How far a collector has come: its step, the tasks that it has drawn, and those that it has set aside."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .._core.types import strict_json
from .._core.types.checks import require_count
from .._core.types.group import Group
from ._order import Epochs

_MOST_TURNS_MISSED = 8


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
