"""When a fault is worth another episode, when it is part of an outage, and when a run should stop."""

from __future__ import annotations

import math
from collections import Counter, OrderedDict
from collections.abc import Sequence

from .._model._episode import Episode, usage
from .._model._values import Failure, Task
from ..errors import FailureKind, GraphJinError, InvalidRequest

FINAL_KINDS = (FailureKind.REFUSED, FailureKind.POLICY_REFUSED)  # A mistake in the set-up stops the run at once.
POLICY_KINDS = (FailureKind.POLICY_UNAVAILABLE, FailureKind.POLICY_REFUSED)  # These are not the GraphJin server's.
_FREE_RETRIES = 10  # Not endless, because a task can be what takes its server down.
_GRADED_TASKS_KEPT = 4


def is_final(error: GraphJinError, *, server_has_worked: bool) -> bool:
    """A server that has been working and now refuses has a fault, such as a proxy that lost its backend."""
    ours = isinstance(error, InvalidRequest) or error.code in ("unknown_task", "invalid_reward_profile")
    broke = server_has_worked and error.kind is FailureKind.REFUSED and not ours
    return error.kind in FINAL_KINDS and not broke


def deserves_retry(faults: Sequence[Failure], retries: int) -> bool:
    """Whether to try again after the last of these. An unreachable server has an allowance of its own."""
    unreachable = sum(fault.kind is FailureKind.UNREACHABLE for fault in faults)
    if faults[-1].kind is FailureKind.UNREACHABLE:
        return unreachable <= max(_FREE_RETRIES, retries)
    return len(faults) - unreachable <= retries and faults[-1].kind is not FailureKind.PROVIDER_REFUSED


class Evidence:
    """What a runner's episodes have shown about whether its servers and its model work. Times are the loop's."""

    def __init__(self, streak: Counter[Task]) -> None:
        self.streak = streak  # The faults since the last episode that ended in any other way.
        self.worked_at = -math.inf  # When the latest such episode started.
        self.outage_since: float | None = None
        self.outage_ended_at = -math.inf
        self._graded: OrderedDict[Task, None] = OrderedDict()

    @property
    def has_graded(self) -> bool:
        return bool(self._graded)

    def add(self, task: Task, episode: Episode, started: float, ended: float) -> None:
        if episode.error and not episode.error.suspect:
            self.streak[task] += 1
        elif not _graded_without_the_model(episode):
            self.streak.clear()
            self.worked_at = max(self.worked_at, started)
            if self.outage_since is not None and started >= self.outage_since:
                self.outage_since, self.outage_ended_at = None, ended
            if episode.graded:
                self._graded[task] = None
                if len(self._graded) > _GRADED_TASKS_KEPT:
                    self._graded.popitem(last=False)

    def task_that_has_worked(self) -> Task:
        """They take turns, because any one of them may have broken since."""
        task = next(iter(self._graded))
        self._graded.move_to_end(task)
        return task

    def reason_to_stop(self, last: Failure, worlds: int) -> GraphJinError | None:
        """Whether the streak is hopeless. One broken task is no reason, nor is one blip that hits every world."""
        count = self.streak.total()
        if last.kind is FailureKind.PROVIDER_REFUSED:  # Not at the first: the server guesses it from a policy's words.
            hopeless = count >= 3
        else:
            hopeless = count >= max(20, 3 * worlds) * (1 if len(self.streak) >= 3 else 10)
        if not hopeless:
            return None
        self.streak.clear()
        return GraphJinError(f"nothing can be graded: {count} attempts in a row failed, last {last}", kind=last.kind)


def _graded_without_the_model(episode: Episode) -> bool:
    """Whether the server blocked the task before any model call, which says nothing about the model."""
    return episode.graded and episode.mode != "external" and episode.status == "blocked" and not usage(episode)[0]
