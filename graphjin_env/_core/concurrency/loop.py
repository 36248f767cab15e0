"""The private thread that owns all scheduling state and every timer. Other threads only post to it and wait.

No user's code runs on it, and nothing on it blocks.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import inspect
import math
import selectors
import time
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar, overload

from ...errors import GraphJinError
from .threads import NO_THREAD, Action, in_background, notify_after_fork, start_thread, take

T = TypeVar("T")

clock = time.monotonic  # Tests put one here that they control.


def now() -> float:
    return clock()


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        # Not epoll, whose state a forked child would share and could undo.
        super().__init__(getattr(selectors, "PollSelector", selectors.SelectSelector)())
        self.tasks: set[asyncio.Task[Any]] = set()  # asyncio itself does not keep a waiting task alive.

    def time(self) -> float:
        return clock()


class LoopThread:
    """An event loop on a daemon thread, which starts when it is first needed. A forked child gets its own."""

    def __init__(self, new_loop: Callable[[], asyncio.AbstractEventLoop]) -> None:
        self._new_loop = new_loop
        self._loops: list[asyncio.AbstractEventLoop] = []  # If two threads start one at once, the first is used.
        self._inherited: list[asyncio.AbstractEventLoop] = []  # Freeing these would run the parent's clean-up.
        notify_after_fork(self)

    def after_fork(self) -> None:
        self._inherited += self._loops
        self._loops = []

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        if not self._loops:
            loop = self._new_loop()
            if not start_thread(loop.run_forever):
                loop.close()
                raise GraphJinError(NO_THREAD)
            self._loops.append(loop)
        return self._loops[0]


_thread = LoopThread(_Loop)


def post(action: Callable[..., object], *arguments: object) -> None:
    """Run `action` on the loop, after whatever was posted before it."""
    _thread.loop.call_soon_threadsafe(action, *arguments, context=contextvars.Context())


def later(seconds: float, action: Action, *, blocks: bool = False) -> None:
    """Do some housekeeping after so long, if the loop can be started. An action that `blocks` gets its own thread."""
    with contextlib.suppress(GraphJinError, OSError):
        post(_thread.loop.call_later, seconds, partial(in_background, action) if blocks else action)


@overload
def ask(question: Callable[[], Awaitable[T]], timeout: float = ...) -> T: ...
@overload
def ask(question: Callable[[], T], timeout: float = ...) -> T: ...
def ask(question: Callable[[], Any], timeout: float = math.inf) -> Any:
    """Run a function or a coroutine function on the loop, and return its result. Past `timeout` it raises."""
    with contextlib.suppress(RuntimeError):
        if asyncio.get_running_loop() is _thread.loop:  # The garbage collector can close a user's generator there.
            timeout = 0.0
    answers: SimpleQueue[Callable[[], Any]] = SimpleQueue()
    post(_start_answering, question, answers.put)
    if (answer := take(answers, timeout)) is None:
        raise TimeoutError
    return answer()


async def ask_async(question: Callable[[], Awaitable[T]]) -> T:
    """`ask`, for a coroutine on a user's loop. Waiting takes no thread."""
    users_loop = asyncio.get_running_loop()
    answers: asyncio.Queue[Callable[[], T]] = asyncio.Queue()

    def deliver(answer: Callable[[], T]) -> None:
        with contextlib.suppress(RuntimeError):  # That loop has been closed meanwhile.
            users_loop.call_soon_threadsafe(answers.put_nowait, answer)

    post(_start_answering, question, deliver)
    return (await answers.get())()


def _start_answering(question: Callable[[], Any], deliver: Callable[[Callable[[], Any]], object]) -> None:
    async def answer() -> None:
        outcome: asyncio.Future[Any] = asyncio.Future()
        try:
            result = question()
            outcome.set_result(await result if inspect.isawaitable(result) else result)
        except Exception as error:
            outcome.set_exception(error)
            outcome.exception()  # Or asyncio would log it, if the asker has gone.
        deliver(outcome.result)

    spawn(answer())


def spawn(coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Start a task. Call it on the loop."""
    loop = asyncio.get_running_loop()
    assert isinstance(loop, _Loop)
    task = loop.create_task(coroutine)
    loop.tasks.add(task)
    task.add_done_callback(loop.tasks.discard)
    return task


async def in_thread(work: Callable[[], T]) -> T:
    """Await blocking work on a thread of its own, or do it here if none can start. A cancel waits for its end."""
    outcome: asyncio.Future[T] = asyncio.Future()

    def run() -> None:
        try:
            post(outcome.set_result, work())
        except Exception as error:
            post(outcome.set_exception, error)

    in_background(run)
    try:
        return await asyncio.shield(outcome)
    except asyncio.CancelledError:
        await asyncio.gather(outcome, return_exceptions=True)
        raise
