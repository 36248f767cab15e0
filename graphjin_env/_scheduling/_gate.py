"""Holding policy calls back while the weights change, so that each call's weights version is known."""

from __future__ import annotations

import secrets
import threading
import time
from collections.abc import Sequence

from .._net._cancel import Cancelled
from .._policies._training import current_weights
from ._attempt import Attempt

POLL_SECONDS = 0.2  # a signal that lands on another thread does not wake a waiting one


class Gate:
    """An open gate takes no lock, on which busy workers would queue up.

    A call adds itself and then looks whether the gate is open. Closing marks the gate and then looks for calls. So one
    of the two always sees the other.
    """

    def __init__(self) -> None:
        self.version: int | None = None
        self.closed_at: float | None = None
        self._name = secrets.token_hex(8)
        self._changed = threading.Condition()
        self._inside: set[Attempt] = set()

    def close(self, *, wait: bool) -> None:
        """Let no call start, and wait for those in flight. One whose attempt was cancelled no longer matters."""
        with self._changed:
            self.closed_at = self.closed_at or time.monotonic()
            for attempt in () if wait else self._inside.copy():  # their server is about to be paused
                attempt.hold_back()
            while wait and any(not attempt.scope.cancelled for attempt in self._inside.copy()):
                self._changed.wait(POLL_SECONDS)

    def open(self) -> None:
        with self._changed:
            self.closed_at = None
            self._changed.notify_all()

    def enter(self, attempts: Sequence[Attempt]) -> None:
        """Wait until a call for these attempts may start, and note the version that will answer it."""
        self._inside.update(attempts)
        while self.closed_at is not None:
            self.leave(attempts)
            self._wait_until_open(attempts)
            self._inside.update(attempts)
        for attempt in attempts:
            attempt.versions.append(self.version)
        current_weights.set(f"{self._name}-{self.version}")

    def is_inside(self, attempt: Attempt) -> bool:
        return attempt in self._inside

    def leave(self, attempts: Sequence[Attempt]) -> None:
        current_weights.set("")
        self._inside.difference_update(attempts)
        if self.closed_at is not None:
            with self._changed:
                self._changed.notify_all()

    def _wait_until_open(self, attempts: Sequence[Attempt]) -> None:
        with self._changed:
            while self.closed_at is not None:
                if all(attempt.scope.cancelled for attempt in attempts):
                    raise Cancelled
                for attempt in attempts:
                    attempt.hold_back()
                self._changed.wait(POLL_SECONDS)
