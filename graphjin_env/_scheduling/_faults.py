"""When a fault is worth another episode, when it is part of an outage, and when a run should stop."""

from __future__ import annotations

import math
from collections import Counter, deque
from collections.abc import Sequence

from .._model._episode import Episode, usage
from .._model._values import Failure, Task
from ..errors import FailureKind, GraphJinError, InvalidRequest

FINAL_KINDS = (FailureKind.REFUSED, FailureKind.POLICY_REFUSED)  # A mistake in the set-up stops the run at once.
POLICY_KINDS = (FailureKind.POLICY_UNAVAILABLE, FailureKind.POLICY_REFUSED)  # These are not the GraphJin server's.
_FREE_RETRIES = 10  # Not endless, because a task can be what takes its server or the model down.
_GRADED_TASKS_KEPT = 4


def is_final(error: GraphJinError, *, server_has_worked: bool) -> bool:
    """A server that has been working and now refuses has a fault, such as a proxy that lost its backend."""
    ours = isinstance(error, InvalidRequest) or error.code in ("unknown_task", "invalid_reward_profile")
    broke = server_has_worked and error.kind is FailureKind.REFUSED and not ours
    return error.kind in FINAL_KINDS and not broke


def deserves_retry(faults: Sequence[Failure], retries: int, *, in_outages: int = 0) -> bool:
    """Whether to try again after the last of these faults.

    The first `in_outages` of them, and those of an unreachable server, have an allowance of their own.
    """
    charged = sum(fault.kind is not FailureKind.UNREACHABLE for fault in faults[in_outages:])
    free = len(faults) - charged
    if faults[-1].kind is FailureKind.PROVIDER_REFUSED:
        return False
    return charged <= retries and free <= max(_FREE_RETRIES, retries)


class Evidence:
    """What a runner's episodes have shown about whether its servers and its model work."""

    def __init__(self) -> None:
        self.streak: Counter[Task] = Counter()  # The faults since the last episode that ended in any other way.
        self.worked_at = -math.inf  # When the latest such episode started.
        self.graded: deque[Task] = deque(maxlen=_GRADED_TASKS_KEPT)  # The latest first.
        self._last_kind: FailureKind | None = None

    @property
    def blames_no_one_task(self) -> bool:
        """Whether the streak is on too many tasks for each to be broken. A suite can have dozens that answer 500."""
        return len(self.streak) >= (10 if self._last_kind is FailureKind.SERVER_ERROR else 3)

    def only_the_streak(self) -> Evidence:
        successor = Evidence()
        successor.streak, successor._last_kind = self.streak.copy(), self._last_kind
        return successor

    def add(self, task: Task, episode: Episode, started: float) -> None:
        if episode.error and not episode.error.suspect:
            self.streak[task] += 1
            self._last_kind = episode.error.kind
        elif not _graded_without_the_model(episode):
            self.streak.clear()
            self.worked_at = max(self.worked_at, started)
            if episode.graded:
                if task in self.graded:
                    self.graded.remove(task)
                self.graded.appendleft(task)


def _graded_without_the_model(episode: Episode) -> bool:
    """Whether the server blocked the task before any model call, which says nothing about the model."""
    return episode.graded and episode.mode != "external" and episode.status == "blocked" and not usage(episode)[0]
