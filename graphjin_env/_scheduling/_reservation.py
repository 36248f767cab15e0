"""One session's wait for a world, which takes no thread until the world is free."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError, wait
from functools import partial
from typing import Generic, Protocol, TypeVar

from .._model._values import Failure, Task, failure
from .._net._cancel import within
from .._net._http import NO_DESCRIPTORS
from .._net._threads import Timer, in_background, later, off_loop, start_thread, uninterrupted
from .._protocol._endpoint import Endpoint
from .._protocol._hold import GRACE_SECONDS
from ..errors import FailureKind, GraphJinError, InvalidRequest
from ._attempt import Attempt
from ._worlds import NO_THREAD, Slot, Worlds

_GRANT_SECONDS = 5.0  # what the server gets to hand over a world that we believe is free, however short the wait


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
        self._session: Future[S] = Future()
        self._opening: Future[None] | None = None  # done once the thread that asked for the world has ended
        self._attempt: Attempt | None = None  # of the session that was handed over
        self._slot: Slot | None = None
        self._timer: Timer | None = None
        self._entered = False

    def __enter__(self) -> S:
        self._require_unused()
        try:
            self._begin()
            while not wait([self._session], 0.2).done:  # a signal that lands on another thread does not wake this one
                pass
            return self._session.result()
        except BaseException:
            self._end()
            raise

    def __exit__(self, *_: object) -> None:
        self._end()

    async def __aenter__(self) -> S:
        self._require_unused()
        try:
            self._begin()
            return await asyncio.wrap_future(self._session)
        except BaseException:
            await self.__aexit__()
            raise

    async def __aexit__(self, *_: object) -> None:
        self._give_up(_cancelled())
        if self._opening:
            await off_loop(self._end, or_here=True)

    def take(self) -> bool:
        if self._session.done():
            self._worlds.withdraw(self)
            return False
        if not (slot := self._worlds.claim(self, self._evict)):
            return False
        self._worlds.withdraw(self)
        self._slot, self._opening = slot, Future()
        if not start_thread(partial(self._open, slot, self._opening)):
            self._slot = self._opening = None
            self._worlds.release(slot)
            self._give_up(GraphJinError(NO_THREAD))
        return True

    def abort(self, error: GraphJinError) -> None:
        """Stop waiting, or else free the world. The session raises `error` from then on."""

        def end(attempt: Attempt) -> None:
            attempt.scope.cancel(error)
            attempt.end(failure(error.kind, str(error)))

        self._give_up(error)
        if self._slot and (attempt := self._attempt):
            in_background(partial(end, attempt))

    def disown(self) -> None:
        self._slot = self._opening = self._attempt = None

    def _require_unused(self) -> None:
        if self._entered:
            raise InvalidRequest("each call of step or lease gives one session")
        self._entered = True

    def _begin(self) -> None:
        self._worlds.enqueue(self)
        if self._wait is not None:
            self._timer = later(self._wait, self._expire)

    def _expire(self, *, for_good: bool = False) -> None:
        if self._slot and not for_good:
            self._timer = later(_GRANT_SECONDS, partial(self._expire, for_good=True))
            return
        holders = "other processes hold them" if self._slot else f"all {self._worlds.capacity} are held"
        message = f"no world came free in {self._wait:g} s: {holders}"
        self._give_up(GraphJinError(message, code="no_world_available", kind=FailureKind.REQUEST_TIMEOUT))

    def _give_up(self, error: BaseException) -> None:
        """Stop waiting. It changes nothing once the session has been handed over."""
        self._worlds.withdraw(self)
        with contextlib.suppress(InvalidStateError):
            self._session.set_exception(error)
        if self._timer:
            self._timer.cancel()

    def _open(self, slot: Slot, opening: Future[None]) -> None:
        endpoint = slot.server.endpoint
        try:
            on_end = partial(self._release, slot)
            attempt = Attempt(endpoint.identify(self._task), reward_profile=self._reward_profile, on_end=on_end)
            with within(attempt.scope):
                session = self._open_session(endpoint, attempt)
        except BaseException as error:
            self._failed_to_open(slot, opening, error)
        else:
            with self._worlds.changed, contextlib.suppress(InvalidStateError):
                if self._opening is opening:
                    self._session.set_result(session)
                    self._attempt = attempt
                    return
            session.close()  # nobody wants it any more
        finally:
            opening.set_result(None)

    def _failed_to_open(self, slot: Slot, opening: Future[None], error: BaseException) -> None:
        with self._worlds.changed:
            if self._opening is not opening:  # the waiter has moved on
                return
            self._drop(slot)
            if isinstance(error, GraphJinError) and error.kind is not FailureKind.REFUSED:
                self._worlds.judge(slot, failure(error.kind, str(error)), error.code)
            if isinstance(error, GraphJinError) and error.kind is FailureKind.UNREACHABLE:
                # Nothing was sent, so it can ask again. Without a descriptor, asking at once would fail at once.
                self._wait_again(0.1 if error.code == NO_DESCRIPTORS else 0)
            else:
                self._give_up(error)
            self._worlds.dispatch()

    def _evict(self, slot: Slot, error: GraphJinError) -> None:
        """End the session. If there is none yet, ask another server, because this one may never reply."""
        with self._worlds.changed:
            if self._slot is not slot:
                return
            if self._attempt is None:
                self._drop(slot)
                self._wait_again(0)
                return
        self.abort(error)

    def _wait_again(self, seconds: float) -> None:
        self._opening = None
        later(seconds, partial(self._worlds.enqueue, self))

    def _drop(self, slot: Slot) -> None:
        self._worlds.release(slot)
        if self._slot is slot:
            self._slot = None

    def _release(self, slot: Slot, error: Failure | None) -> GraphJinError | None:
        abandoned = error is not None and error.kind is FailureKind.CANCELLED
        distrust = None
        try:
            with within(None):
                distrust = None if abandoned else self._worlds.distrust(slot, error)
        finally:
            with self._worlds.changed:
                self._drop(slot)
                self._worlds.judge(slot, failure(distrust.kind, "") if distrust else error)
                self._worlds.dispatch()
        return distrust

    def _end(self) -> None:
        """Give back whatever has been granted, or is being granted just now."""
        self._give_up(_cancelled())
        with uninterrupted() if self._slot else contextlib.nullcontext():
            if opening := self._opening:
                wait([opening], GRACE_SECONDS)
            if not self._session.cancelled() and self._session.exception() is None:
                self._session.result().close()


def _cancelled() -> GraphJinError:
    return GraphJinError("the session was given up", kind=FailureKind.CANCELLED)
