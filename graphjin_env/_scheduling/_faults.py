"""When a fault is worth another episode, and when faults mean that a run should stop."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from .._model._values import Failure, Task
from ..errors import FailureKind, GraphJinError, InvalidRequest

FINAL_KINDS = (FailureKind.REFUSED, FailureKind.POLICY_REFUSED)  # a mistake in the set-up, so the run stops at once
POLICY_KINDS = (FailureKind.POLICY_UNAVAILABLE, FailureKind.POLICY_REFUSED)  # no fault of the GraphJin server
_FREE_RETRIES = 10  # not endless, because a task can be what takes its server down


def is_final(error: GraphJinError, *, server_has_worked: bool) -> bool:
    """A server that has been working and now refuses has a fault, such as a proxy that lost its backend."""
    ours = isinstance(error, InvalidRequest) or error.code in ("unknown_task", "invalid_reward_profile")
    broke = server_has_worked and error.kind is FailureKind.REFUSED and not ours
    return error.kind in FINAL_KINDS and not broke


def deserves_retry(fault: Failure, earlier: Sequence[Failure], retries: int) -> bool:
    """A server that cannot be reached is not held against the attempt, so it has an allowance of its own."""
    unreachable = sum(one.kind is FailureKind.UNREACHABLE for one in earlier)
    if fault.kind is FailureKind.UNREACHABLE:
        return unreachable < max(_FREE_RETRIES, retries)
    return len(earlier) - unreachable < retries and fault.kind is not FailureKind.PROVIDER_REFUSED


class Streak:
    """The faults since the last episode that ended in any other way."""

    def __init__(self) -> None:
        self._faults: Counter[Task] = Counter()

    def add(self, task: Task, error: Failure | None) -> None:
        if error is None or error.suspect:
            self._faults.clear()
        else:
            self._faults[task] += 1

    def verdict(self, last: Failure, worlds: int) -> GraphJinError | None:
        """The reason to stop, if there is one. One broken task is none, nor is one blip that hits every world."""
        count = self._faults.total()
        if last.kind is FailureKind.PROVIDER_REFUSED:  # not at the first: the server guesses it from a policy's words
            hopeless = count >= 3
        else:
            hopeless = count >= max(20, 3 * worlds) * (1 if len(self._faults) >= 3 else 10)
        if not hopeless:
            return None
        self._faults.clear()
        return GraphJinError(f"nothing can be graded: {count} attempts in a row failed, last {last}", kind=last.kind)
