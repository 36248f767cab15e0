"""The threads of attempts that were ended from outside, which may still be inside a policy call.

Python aborts the process if it shuts down while such a thread is in native code, such as torch's. So closing and
exiting wait for them. A call that takes far longer than any episode has is taken to hang, and is not waited for.
"""

from __future__ import annotations

import math
import sys
import threading
import time

from ..concurrency.fork import notify_after_fork

_LEAST_SECONDS, _MOST_SECONDS = 2.0, 300.0


class Leftovers:
    def __init__(self) -> None:
        self.longest_episode_seconds = 0.0
        self._deadlines: dict[threading.Event, float] = {}
        notify_after_fork(self)

    def after_fork(self) -> None:
        self._deadlines = {}

    def add(self, has_ended: threading.Event, seconds_in_call: float) -> None:
        allowed = min(max(3 * self.longest_episode_seconds, _LEAST_SECONDS), _MOST_SECONDS)
        self._deadlines = self._awaited() | {has_ended: time.monotonic() + allowed - seconds_in_call}

    def wait(self, until: float = math.inf) -> None:
        """After Ctrl-C none of them is waited for, now or later."""
        if isinstance(sys.exc_info()[1] or getattr(sys, "last_value", None), KeyboardInterrupt):
            self._deadlines = {}
        for has_ended, deadline in self._awaited().items():
            while not has_ended.is_set() and time.monotonic() < min(deadline, until):
                time.sleep(0.005)  # Unlike a wait on the event, this holds no lock for Ctrl-C to catch.

    def _awaited(self) -> dict[threading.Event, float]:
        now = time.monotonic()
        return {event: deadline for event, deadline in self._deadlines.items() if deadline > now and not event.is_set()}


leftovers = Leftovers()
