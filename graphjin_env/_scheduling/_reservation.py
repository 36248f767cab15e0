"""One session's world, from the wait for it to the end of the user's `with` block. Waiting takes no thread."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Generic, Protocol, TypeVar

from .._model._episode import Episode
from .._model._values import Failure, Task
from .._net._cancel import backoff
from .._net._fork import notify_after_fork
from .._net._loop import ask, ask_async, post, spawn
from .._net._threads import off_loop
from .._protocol._endpoint import Endpoint
from ..errors import FailureKind, GraphJinError, InvalidRequest
from . import _servers
from ._attempt import Attempt
from ._deadlocks import make_way, open_frames, refuse_endless_wait
from ._faults import deserves_retry
from ._slot import Bug, Slot
from ._worlds import Worlds, stop_and_wait, stop_clients

_GRANT_SECONDS = 5.0  # What the server gets to hand over a world that we believe is free, however short the wait.


class Session(Protocol):
    def close(self) -> None: ...


S = TypeVar("S", bound=Session)
S_co = TypeVar("S_co", covariant=True)


class SessionContext(Protocol[S_co]):
    """Gives a session to `with` or to `async with`, and its world back at the end of the block."""

    def __enter__(self) -> S_co: ...
    def __exit__(self, *_: object) -> None: ...
    async def __aenter__(self) -> S_co: ...
    async def __aexit__(self, *_: object) -> None: ...


class Reservation(Generic[S]):
    """A SessionContext. `open_session` asks a server for a world, and blocks until it has one."""

    def __init__(
        self,
        worlds: Worlds,
        task: Task | str,
        open_session: Callable[[Endpoint, Attempt], S],
        wait: float | None,
        reward_profile: str | None,
    ) -> None:
        self._worlds, self._task, self._open_session, self._wait = worlds, task, open_session, wait
        self._reward_profile = reward_profile or worlds.reward_profile
        self.tasks: set[asyncio.Task[None]] = set()
        self._was_entered = False
        self._frame: FrameType | None = None
        self._slot: Slot | None = None  # Of its latest try.
        self._is_open = False  # That try has become the user's session.
        self._session: S | None = None
        self._error: BaseException | None = None
        self._settled = asyncio.Event()  # There is a session or an error.
        notify_after_fork(self)

    def after_fork(self) -> None:
        self.tasks, self._slot = set(), None

    def __enter__(self) -> S:
        self._prepare()
        if self._wait is None:
            refuse_endless_wait(self._worlds)
        self._frame = next(open_frames(), None)
        try:
            return ask(self._start)
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        try:
            if self._session:
                self._session.close()
        finally:
            self._frame = None
            if self.tasks or not self._session:
                stop_and_wait(lambda: [self], _given_up())

    async def __aenter__(self) -> S:
        self._prepare()
        try:
            return await ask_async(self._start)
        except BaseException:
            await self.__aexit__()
            raise

    async def __aexit__(self, *_: object) -> None:
        if self._session:
            await off_loop(self.__exit__, or_here=True)
        else:
            await ask_async(partial(stop_clients, lambda: [self], _given_up()))

    def _prepare(self) -> None:
        if self._was_entered:
            raise InvalidRequest("each call of step or lease gives one session")
        self._was_entered = True
        make_way(self._worlds.servers.urls)

    def _open(self, slot: Slot, endpoint: Endpoint) -> None:
        """Called on the slot's thread."""
        slot.attempt.task = endpoint.identify(self._task)
        post(self._hand_over, slot, self._open_session(endpoint, slot.attempt))

    def _on_end(self, slot: Slot, error: Failure | None) -> GraphJinError | None:
        """Called on whichever thread ends the session."""
        with contextlib.suppress(TimeoutError):
            return ask(partial(self._await_verdict, slot, error))
        return None

    # Everything below runs on the loop.

    def stop(self, error: GraphJinError) -> None:
        """Stop waiting, or else free the world. The session raises `error` from then on."""
        if not self._error:
            self._fail(error)
            if self._slot and self._slot.server:
                self._slot.interrupt(error)
            for task in self.tasks:
                task.cancel()

    async def _start(self) -> S:
        self._worlds.register(self)
        if not self._error:
            self.tasks.add(owner := spawn(self._own()))
            owner.add_done_callback(self.tasks.discard)
        settled = spawn(self._settled.wait())
        await asyncio.wait([settled], timeout=self._wait)
        if not settled.done() and self._slot and self._slot.server:
            await asyncio.wait([settled], timeout=_GRANT_SECONDS)
        if not self._settled.is_set():
            granted = self._slot and self._slot.server
            holders = "other processes hold them" if granted else f"all {self._worlds.capacity} are held"
            message = f"no world came free in {self._wait:g} s: {holders}"
            self.stop(GraphJinError(message, code="no_world_available", kind=FailureKind.REQUEST_TIMEOUT))
        if self._session:
            return self._session
        assert self._error
        raise self._error

    async def _own(self) -> None:
        """Hold a world until the session ends. If a server does not grant one, each of the others is asked once."""
        faults: list[Failure] = []
        avoid = None
        while True:
            attempt = Attempt(Task(""), reward_profile=self._reward_profile)
            slot = self._slot = Slot(attempt, self, _servers.PATIENCE_SECONDS, avoid)
            slot.opened_in, attempt.on_end = self._frame, partial(self._on_end, slot)
            try:
                async with self._worlds.lend(slot):
                    await slot.play(partial(self._open, slot))
            except GraphJinError as error:
                return self._fail(error)
            finally:
                slot.opened_in = None
            if self._is_open or isinstance(slot.outcome, Episode):
                return None
            assert slot.error
            faults.append(slot.error)
            if slot.is_final or not deserves_retry(faults, len(self._worlds.servers) - 1):
                return self._fail(slot.outcome.exception if isinstance(slot.outcome, Bug) else slot.outcome)
            self._slot, avoid = None, slot.server
            await asyncio.sleep(backoff(len(faults)))

    def _fail(self, error: BaseException) -> None:
        self._error = self._error or error
        self._settled.set()

    def _accept(self, slot: Slot) -> bool:
        """Whether this try is the user's session. One that was ended before we heard of its world is not."""
        self._is_open = self._is_open or (slot is self._slot and not slot.has_ended)
        return self._is_open and slot is self._slot

    def _hand_over(self, slot: Slot, session: S) -> None:
        if self._accept(slot) and not self._error:
            self._session = session
            self._settled.set()

    async def _await_verdict(self, slot: Slot, error: Failure | None) -> GraphJinError | None:
        """Let the owner judge the session's server, and return the reason that the episode must not count, if any."""
        if not self._accept(slot):
            return None
        slot.end(Episode(error=error))
        if self.tasks:
            await asyncio.wait(self.tasks)
        return slot.outcome if isinstance(slot.outcome, GraphJinError) else None


def _given_up() -> GraphJinError:
    return GraphJinError("the session was given up", kind=FailureKind.CANCELLED)
