"""Cancelling an attempt from another thread.

Whatever an attempt blocks on or holds (a socket, a future, a world) says how to let go of it with `on_cancel`.
Outside a scope that does nothing, so the same code serves a lone call and a scheduled attempt.
"""

from __future__ import annotations

import contextlib
import random
import threading
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from ...errors import GraphJinError


class Cancelled(BaseException):
    """Unwinds a cancelled attempt. Not an Exception, so that a policy's `except Exception` lets it pass."""


class Scope:
    def __init__(self) -> None:
        self.cancelled = False
        self.blameless_wait: str | None = None  # why the policy is not to blame if time runs out just now
        self.reason: GraphJinError | None = None  # What a user's own thread gets in place of Cancelled.
        self.callbacks: list[Callable[[], object]] = []

    def cancel(self, reason: GraphJinError | None = None) -> None:
        """Run the callbacks, innermost first, and return when they have finished."""
        self.reason, self.cancelled = reason, True
        for callback in self.callbacks[::-1]:
            callback()


current_scope: ContextVar[Scope | None] = ContextVar("graphjin_env.scope", default=None)


class on_cancel:
    """Call `callback` if the scope is cancelled during this block. Entering a cancelled scope raises Cancelled."""

    def __init__(self, callback: Callable[[], object]) -> None:
        self._callback = callback
        self._scope = current_scope.get()

    def __enter__(self) -> None:
        if self._scope:
            self._scope.callbacks.append(self._callback)  # First, so that a cancel just now is seen by one side.
            if self._scope.cancelled:
                self.__exit__()
                raise Cancelled

    def __exit__(self, *_: object) -> None:
        if self._scope:
            self._scope.callbacks.remove(self._callback)

    @property
    def fired(self) -> bool:
        return self._scope is not None and self._scope.cancelled


@contextlib.contextmanager
def within(scope: Scope | None) -> Iterator[None]:
    """Only this scope can cancel the block. With None, nothing can."""
    token = current_scope.set(scope)
    try:
        yield
    except Cancelled:
        if scope and scope.reason:
            raise scope.reason from None
        raise
    finally:
        try:  # noqa: SIM105 (a call here would be one more place for Ctrl-C to skip the reset)
            current_scope.reset(token)
        except ValueError:  # Ctrl-C skipped the block's end, and another thread is cleaning up.
            pass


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
