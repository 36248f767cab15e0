"""One limiter for all of a policy's requests, so that a rate limit slows them down together."""

from __future__ import annotations

import threading
import time
from collections import deque

from ...errors import FailureKind, PolicyError
from ..concurrency.cancel import note_blameless_wait, on_cancel, sleep

PATIENCE_SECONDS = 120.0  # Limits run by the minute, so this outlasts one.
_MIN_GAP_SECONDS, _MAX_GAP_SECONDS = 0.05, 5.0


class RateLimiter:
    """Lets requests out in order of arrival, with a gap between them. Refusals widen the gap, and the rest close it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._queue: deque[threading.Event] = deque()
        self._gap = self._opens_at = self._widened_at = self._passed_at = 0.0
        self._refusal: PolicyError | None = None
        self._fault: PolicyError | None = None  # Of the latest request that the limit let through.

    def wait(self, since: float) -> None:
        """Return when a request may go out. Raise PolicyError if it has been held back too long, counting `since`."""
        turn = threading.Event()
        with self._lock:
            if self._refusal is None or not (self._gap or self._queue or time.monotonic() < self._opens_at):
                return
            refusal = self._refusal
            self._queue.append(turn)
            self._queue[0].set()
        try:
            note_blameless_wait(f"the policy was held back by a rate limit: {refusal}")
            deadline = since + PATIENCE_SECONDS
            with on_cancel(turn.set):
                turn.wait(deadline - time.monotonic())
            while (delay := min(self._opens_at, deadline) - time.monotonic()) > 0:
                sleep(delay)
            if time.monotonic() >= deadline:
                raise self._giving_up(refusal, since)
            with self._lock:
                self._opens_at = max(self._opens_at, time.monotonic() + self._gap)
        finally:
            with self._lock:
                self._queue.remove(turn)
                if self._queue:
                    self._queue[0].set()

    def refused(self, refusal: PolicyError, sent_at: float, retry_after: float) -> None:
        with self._lock:
            now = time.monotonic()
            if sent_at >= self._widened_at:  # Requests that were out together count as one refusal.
                self._gap, self._widened_at = min(max(2 * self._gap, _MIN_GAP_SECONDS), _MAX_GAP_SECONDS), now
            self._refusal, self._opens_at = refusal, max(self._opens_at, now + max(self._gap, retry_after))

    def passed(self, fault: PolicyError | None) -> None:
        """A request got past the limit. If it met a fault, the limit is not the trouble, and must not hide it."""
        with self._lock:
            self._passed_at, self._fault = time.monotonic(), fault
            self._gap = (0.25 if fault else 0.7) * self._gap if self._gap > _MIN_GAP_SECONDS / 10 else 0.0

    def _giving_up(self, refusal: PolicyError, since: float) -> PolicyError:
        """If no request at all got through, new episodes would only wait as long again, so the run stops."""
        some_passed = self._passed_at > since
        if some_passed and (fault := self._fault):
            return PolicyError(f"between rate limits, {fault}", url=fault.url, status=fault.status)
        kind = FailureKind.POLICY_UNAVAILABLE if some_passed else FailureKind.POLICY_REFUSED
        message = f"a rate limit did not lift in {PATIENCE_SECONDS:g} s: {refusal}"
        return PolicyError(message, url=refusal.url, status=refusal.status, kind=kind)
