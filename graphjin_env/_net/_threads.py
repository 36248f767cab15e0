"""Timers, background work, and clean-up that a signal cannot cut short.

All timers share one thread, so they still fire when the system refuses to start another.
"""

from __future__ import annotations

import asyncio
import contextlib
import heapq
import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

log = logging.getLogger(__name__)

T = TypeVar("T")
Action = Callable[[], object]


@dataclass(order=True)
class Timer:
    due: float
    action: Action | None = field(compare=False)

    def cancel(self) -> None:
        self.action = None


def later(seconds: float, action: Action, *, blocks: bool = False) -> Timer:
    """Run `action` after so long. One that `blocks` gets a thread of its own, so that it delays no other timer."""
    timer = Timer(time.monotonic() + seconds, partial(in_background, action) if blocks else action)
    _clock.add(timer)
    return timer


def start_timers() -> bool:
    """Whether timers can fire. Until their thread has been started, they only pile up."""
    return _clock.start()


def start_thread(action: Action) -> bool:
    """Whether a daemon thread could be started. None can at the system's limit, or while the interpreter exits."""
    try:
        threading.Thread(target=action, name="graphjin-env", daemon=True).start()
    except RuntimeError:
        return False
    return True


def in_background(action: Action) -> None:
    """Run `action` on a new thread, or else on this one."""
    if not start_thread(action):
        action()


async def off_loop(work: Callable[[], T], on_cancel: Action | None = None, *, or_here: bool = False) -> T:
    """Await `work` on a thread of its own, so that it never queues in the loop's executor.

    Cancelling does not stop it. It runs `on_cancel`, which should, and waits up to 2 s for the work to end.
    With `or_here`, the work blocks the loop if no thread can be started, which suits clean-up.
    """
    outcome: Future[Callable[[], T] | BaseException] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            value = work()
            outcome.set_result(lambda: value)
        except BaseException as error:  # as a result, because asyncio would replace some exceptions
            outcome.set_result(error)

    if or_here:
        in_background(run)
    else:
        threading.Thread(target=run, name="graphjin-env", daemon=True).start()
    try:
        result = await asyncio.wrap_future(outcome)
    except asyncio.CancelledError:
        if on_cancel:
            in_background(on_cancel)
            await asyncio.wait([asyncio.wrap_future(outcome)], timeout=2.0)
        raise
    if isinstance(result, BaseException):
        raise result
    return result()


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C and SIGTERM back until this block has ended. The block must be short."""
    arrived: list[int] = []
    with contextlib.ExitStack() as stack:
        stack.callback(lambda: signal.raise_signal(arrived[-1]) if arrived else None)
        for number in (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ():
            if (handler := signal.getsignal(number)) is not None:  # None is a handler that Python cannot put back
                stack.callback(signal.signal, number, handler)
                signal.signal(number, lambda received, _: arrived.append(received))
        yield


def after_fork(action: Action) -> None:
    """Run `action` in each forked child, where only the forking thread lives on."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=action)


class _Clock:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._timers: list[Timer] = []
        self._changed = threading.Condition()
        self._started, self._prune_at = False, 1024

    def start(self) -> bool:
        with self._changed:
            self._started = self._started or start_thread(self._run)
            return self._started

    def add(self, timer: Timer) -> None:
        with self._changed:
            if len(self._timers) > self._prune_at:  # or cancelled timers would stay until they are due
                self._timers = sorted(other for other in self._timers if other.action)
                self._prune_at = 1024 + 2 * len(self._timers)
            heapq.heappush(self._timers, timer)
            if self.start() and self._timers[0] is timer:
                self._changed.notify()

    def _run(self) -> None:
        while True:
            try:
                self._next_action()()
            except Exception:
                log.exception("a timer failed")

    def _next_action(self) -> Action:
        with self._changed:
            while True:
                seconds = self._timers[0].due - time.monotonic() if self._timers else 3600
                if seconds > 0:
                    self._changed.wait(min(seconds, 3600))
                elif action := heapq.heappop(self._timers).action:
                    return action


_clock = _Clock()
after_fork(_clock.reset)
