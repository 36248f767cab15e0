"""When a fault is worth another episode, when it is part of an outage, and when a run should stop."""

from __future__ import annotations

import math
import zlib
from collections import Counter
from collections.abc import Iterable, Sequence

from ...errors import FailureKind, GraphJinError, InvalidRequest
from ..concurrency.loop import now
from ..types.episode import Episode, usage
from ..types.failures import Failure
from ..types.values import Task

FINAL_KINDS = (FailureKind.REFUSED, FailureKind.POLICY_REFUSED)  # A mistake in the set-up stops the run at once.
_FREE_RETRIES = 10  # Not endless, because a task can be what takes its server or the model down.
_WORKED, _UNTRIED, _WORKED_BEFORE, _NEVER_WORKED = range(4)  # What is known of a task, in the order of probing.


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


class RecentResults:
    """What a runner's episodes have shown about whether its servers and its model work."""

    def __init__(self) -> None:
        self.streak: Counter[Task] = Counter()  # The faults since the last episode that ended in any other way.
        self.worked_at = -math.inf  # When the latest such episode started.
        self.has_graded = False
        self._probe_order: dict[Task, tuple[int, float]] = {}
        self._last_kind: FailureKind | None = None

    @property
    def failures_span_many_tasks(self) -> bool:
        """Whether the streak is on too many tasks for each to be broken. A suite can have dozens that answer 500."""
        return len(self.streak) >= (10 if self._last_kind is FailureKind.SERVER_ERROR else 3)

    def only_the_streak(self) -> RecentResults:
        successor = RecentResults()
        successor.streak, successor._last_kind = self.streak.copy(), self._last_kind
        return successor

    @property
    def task_to_probe(self) -> Task:
        """The one that worked last, or else one that is untried, or else the one that failed longest ago."""
        return min(self._probe_order, key=self._probe_order.__getitem__)

    @property
    def has_untried_task(self) -> bool:
        return self._probe_order[self.task_to_probe][0] == _UNTRIED

    def learn_of(self, tasks: Iterable[Task]) -> None:
        """Let probes use these tasks. A checksum orders them, because broken tasks tend to stand side by side."""
        for task in tasks:
            if task not in self._probe_order:
                self._probe_order[task] = _UNTRIED, zlib.crc32(ascii(task.task_id).encode())

    def note_task(self, task: Task, episode: Episode) -> None:
        if shows_the_model_works(episode):
            self._probe_order[task] = _WORKED, -now()
        else:
            has_worked = self._probe_order[task][0] in (_WORKED, _WORKED_BEFORE)
            self._probe_order[task] = _WORKED_BEFORE if has_worked else _NEVER_WORKED, now()

    def add(self, task: Task, episode: Episode, started: float) -> None:
        if episode.error and not episode.error.suspect:
            self.streak[task] += 1
            self._last_kind = episode.error.kind
        elif episode.error or shows_the_model_works(episode):
            self.streak.clear()
            self.worked_at = max(self.worked_at, started)
            self.has_graded = self.has_graded or episode.graded


def shows_the_model_works(episode: Episode) -> bool:
    """Whether it has a grade, other than for a task that the server blocked before any model call."""
    was_blocked_at_once = episode.mode != "external" and episode.status == "blocked" and not usage(episode)[0]
    return episode.graded and not was_blocked_at_once
