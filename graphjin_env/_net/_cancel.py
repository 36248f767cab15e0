"""Cancelling an attempt from another thread.

Whatever an attempt blocks on or holds (a socket, a future, a world) says how to let go of it with `on_cancel`.
Outside a scope that does nothing, so the same code serves a lone call and a scheduled attempt.
"""

from __future__ import annotations

import random
import threading
import time
from collections.abc import Callable
from contextvars import ContextVar

from ..errors import GraphJinError


class Cancelled(BaseException):
    """Unwinds a cancelled attempt. Not an Exception, so that a policy's `except Exception` lets it pass."""


class Scope:
    def __init__(self) -> None:
        self.cancelled = False
        self.blameless_wait: str | None = None  # why the policy is not to blame if time runs out just now
        self.reason: GraphJinError | None = None  # for a user's own thread, which must not see Cancelled
        self.callbacks: list[Callable[[], object]] = []
        self.lock = threading.Lock()

    def cancel(self, reason: GraphJinError | None = None) -> None:
        """Run the callbacks, innermost first, and return when they have finished."""
        with self.lock:
            self.cancelled, self.reason = True, reason
            callbacks = self.callbacks[::-1]
        for callback in callbacks:
            callback()


current_scope: ContextVar[Scope | None] = ContextVar("graphjin_env.scope", default=None)


class on_cancel:
    """Call `callback` if the scope is cancelled during this block. Entering a cancelled scope raises Cancelled."""

    def __init__(self, callback: Callable[[], object]) -> None:
        self._callback = callback
        self._scope = current_scope.get()

    def __enter__(self) -> None:
        if self._scope:
            with self._scope.lock:
                if self._scope.cancelled:
                    raise Cancelled
                self._scope.callbacks.append(self._callback)

    def __exit__(self, *_: object) -> None:
        if self._scope:
            with self._scope.lock:
                self._scope.callbacks.remove(self._callback)

    @property
    def fired(self) -> bool:
        return self._scope is not None and self._scope.cancelled


class within:
    """Only this scope can cancel the block. With None, nothing can."""

    def __init__(self, scope: Scope | None) -> None:
        self._scope = scope

    def __enter__(self) -> None:
        self._token = current_scope.set(self._scope)

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        current_scope.reset(self._token)
        if isinstance(error, Cancelled) and self._scope and self._scope.reason:
            raise self._scope.reason from None


def note_blameless_wait(reason: str | None) -> None:
    """Say what the attempt now waits for, so that running out of time is a fault. None ends the wait."""
    if scope := current_scope.get():
        scope.blameless_wait = reason


def sleep(seconds: float) -> None:
    """`time.sleep` that cancelling cuts short."""
    if current_scope.get() is None:
        time.sleep(seconds)
        return
    woken = threading.Event()
    with on_cancel(woken.set):
        if woken.wait(seconds):
            raise Cancelled


def backoff(failures: int) -> float:
    """Seconds to wait after this many failures in a row: 0.1, doubling up to 5, with jitter."""
    return min(5.0, 0.1 * 2.0 ** min(failures - 1, 10) * _jitter.uniform(0.8, 1.2))


_jitter = random.SystemRandom()  # not the global generator, which a training run has seeded
