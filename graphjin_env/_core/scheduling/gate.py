"""Holding policy calls back while the weights change, so that each call's weights version is known."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
import threading
from collections.abc import Iterator, Sequence

from ..concurrency.cancel import Cancelled
from ..concurrency.loop import now, post
from ..episodes.attempt import Attempt


class CallGate:
    """Stands between one run's attempts and their policy. Only their threads and the loop take its lock."""

    def __init__(self, *, is_batched: bool) -> None:
        self.is_closed = False
        self.opened_at = now()
        self._name = secrets.token_hex(8)
        self._version: int | None = None
        self._changed = threading.Condition()
        self._attempts: set[Attempt] = set()
        self._inside: set[Attempt] = set()  # Their calls are in flight.
        self._is_waiting_for_calls = False
        self._caller_is_away = is_batched  # Only the caller's thread answers a batched policy's prompts.
        self._a_call_ended = asyncio.Event()

    @property
    def is_pausing(self) -> bool:
        """Whether its run is waiting for its own user."""
        return self.is_closed or self._caller_is_away

    @contextlib.contextmanager
    def guarding(self, attempt: Attempt) -> Iterator[None]:
        with self._changed:
            self._attempts.add(attempt)
            self._update_stopwatch(attempt)
        try:
            yield
        finally:
            self.leave([attempt])  # The call of an attempt that has ended no longer matters.
            with self._changed:
                self._attempts.remove(attempt)
                if self.is_closed:
                    self._changed.notify_all()

    async def close(self, *, wait: bool) -> None:
        """Let no call start and, with `wait`, return when those in flight have ended."""
        with self._changed:
            self.is_closed, self._is_waiting_for_calls = True, wait
            self._update_stopwatches()
        while wait and self._inside:
            self._a_call_ended.clear()
            await self._a_call_ended.wait()

    def open(self, version: int | None) -> None:
        with self._changed:
            if self.is_closed:
                self.opened_at = now()
            self.is_closed, self._version = False, version
            self._update_stopwatches()
            self._changed.notify_all()

    def note_caller(self, is_away: bool) -> None:
        with self._changed:
            self._caller_is_away = is_away
            self._update_stopwatches()

    def enter(self, attempt: Attempt) -> str:
        """Wait until the attempt's call may start, and return a name for the weights that will answer it."""
        with self._changed:
            while not (weights := self.try_to_enter([attempt])):
                if attempt not in self._attempts:
                    raise Cancelled
                self._changed.wait()
            return weights

    def try_to_enter(self, attempts: Sequence[Attempt]) -> str | None:
        with self._changed:
            if self.is_closed:
                return None
            self._inside.update(self._attempts.intersection(attempts))
            for attempt in attempts:
                attempt.versions.append(self._version)
            return f"{self._name}-{self._version}"

    def is_inside(self, attempt: Attempt) -> bool:
        return attempt in self._inside

    def leave(self, attempts: Sequence[Attempt]) -> None:
        with self._changed:
            self._inside.difference_update(attempts)
            if self.is_closed:
                for attempt in attempts:
                    self._update_stopwatch(attempt)
                post(self._a_call_ended.set)

    def _update_stopwatches(self) -> None:
        for attempt in self._attempts:
            self._update_stopwatch(attempt)

    def _update_stopwatch(self, attempt: Attempt) -> None:
        """A call that we wait for is not paused: its time must be able to run out, or a hung one would stop us."""
        is_waited_for = self._is_waiting_for_calls and attempt in self._inside
        attempt.paused.set(running=self.is_pausing and not is_waited_for)
