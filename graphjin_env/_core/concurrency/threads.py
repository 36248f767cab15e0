"""Daemon threads, clean-up that a signal cannot cut short, and `fork`.

In a forked child only the forking thread lives on. So whatever has a lock, a thread, a connection or a world of the
parent's must drop it there.
"""

from __future__ import annotations

import asyncio
import contextlib
import math
import os
import signal
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextvars import ContextVar
from functools import partial
from queue import Empty, SimpleQueue
from typing import Generic, Protocol, TypeVar

T = TypeVar("T")

Action = Callable[[], object]

NO_THREAD = "this process cannot start another thread; raise its limit (ulimit -u, or the container's pids limit)"

_POLL_SECONDS = 0.2  # A signal that lands on another thread does not wake a waiting one.
_working_for: ContextVar[int] = ContextVar("graphjin_env.working_for")


class WeakRegistry(Generic[T]):
    """The objects that were added and still exist.

    Unlike a WeakSet it can be read while other threads change it, and runs no Python code when an object dies.
    Python would swallow a Ctrl-C that arrived in such code.
    """

    def __init__(self) -> None:
        self._references: set[weakref.ref[T]] = set()

    def add(self, item: T) -> None:
        self._references.add(weakref.ref(item, self._references.discard))

    def list(self) -> list[T]:
        return [item for reference in list(self._references) if (item := reference()) is not None]


class ForkAware(Protocol):
    def after_fork(self) -> None:
        """Forget what belongs to the parent process. It runs in the child, and must not wait for anything."""


_objects: WeakRegistry[ForkAware] = WeakRegistry()


def notify_after_fork(item: ForkAware) -> None:
    _objects.add(item)


def _notify_all() -> None:
    for item in _objects.list():
        item.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_notify_all)


def start_thread(action: Action) -> bool:
    """Whether a daemon thread could be started. None can at the system's limit, or while the interpreter exits."""
    try:
        threading.Thread(target=action, name="graphjin-env", daemon=True).start()
    except RuntimeError:
        return False
    return True


class ReusedThreads:
    """Daemon threads that wait for another action when they are done, because starting one is slow.

    They must not run a user's code, whose thread-local state would carry over.
    """

    def __init__(self) -> None:
        self._idle: list[SimpleQueue[Action]] = []
        notify_after_fork(self)

    def after_fork(self) -> None:
        self._idle = []

    def start(self, action: Action) -> bool:
        """As `start_thread`. Only one thread may call it."""
        is_new = not self._idle
        inbox = SimpleQueue() if is_new else self._idle.pop()
        inbox.put(action)
        return start_thread(partial(self._serve, inbox)) if is_new else True

    def _serve(self, inbox: SimpleQueue[Action]) -> None:
        while True:
            inbox.get()()
            self._idle.append(inbox)


def in_background(action: Action) -> None:
    """Run `action` on a new thread, or else on this one."""
    if not start_thread(action):
        action()


def take(queue: SimpleQueue[T], timeout: float = math.inf) -> T | None:
    """The next item, or None after `timeout`. It is how a user's thread waits: Ctrl-C cannot leave a lock held."""
    deadline = time.monotonic() + timeout
    while True:
        # A timed `get` that has to look twice can find its time gone, and CPython then waits for ever.
        # A `get` that does not wait comes first, which takes that first look for it.
        with contextlib.suppress(Empty):
            return queue.get_nowait()
        if (left := deadline - time.monotonic()) <= 0:
            return None
        with contextlib.suppress(Empty):
            return queue.get(timeout=min(left, _POLL_SECONDS))


def users_thread() -> int:
    """The id of this thread or, under `off_loop`, of the thread that is waiting for it."""
    return _working_for.get(threading.get_ident())


async def off_loop(work: Callable[[], T], on_cancel: Action | None = None, *, or_here: bool = False) -> T:
    """Await `work` on a thread of its own, so that it never queues in the loop's executor.

    Cancelling does not stop it. It runs `on_cancel`, which should, and waits up to 2 s for the work to end.
    With `or_here`, the work blocks the loop if no thread can be started, which suits clean-up.
    """
    outcome: Future[Callable[[], T] | BaseException] = Future()
    outcome.set_running_or_notify_cancel()
    waiting_thread = users_thread()
    _working_for.set(waiting_thread)  # `asyncio.to_thread` hands it on, so the caller's later threads count as its own.

    def run() -> None:
        _working_for.set(waiting_thread)
        try:
            value = work()
            outcome.set_result(lambda: value)
        except BaseException as error:  # Pass it on as a value, because asyncio would replace some exceptions.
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
