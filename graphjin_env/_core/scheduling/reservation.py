"""One session's world, from the wait for it to the end of the user's `with` block. Waiting takes no thread."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, TypeVar

from ...errors import FailureKind, GraphJinError, InvalidRequest
from ..concurrency.cancel import backoff
from ..concurrency.loop import ask, ask_async, post, spawn
from ..concurrency.threads import notify_after_fork, off_loop
from ..episodes.attempt import Attempt
from ..transport.endpoint import Endpoint
from ..types.episode import Episode
from ..types.failures import Failure
from ..types.values import Task
from . import servers
from .faults import deserves_retry
from .making_way import make_way
from .slot import Bug, Slot
from .worlds import Worlds, stop_and_wait, stop_clients

_GRANT_SECONDS = 5.0  # What the server gets to hand over a world that we believe is free, however short the wait.

S = TypeVar("S", bound=contextlib.AbstractContextManager[Any])


class Reservation(Generic[S]):
    """Gives a session to `with` or to `async with`, and its world back at the end of the block.

    `open_session` asks a server for a world, and blocks until it has one.
    """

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
        self._slot: Slot | None = None  # Of its latest try.
        self._session: S | None = None
        self._error: BaseException | None = None
        self._settled = asyncio.Event()  # There is a session or an error.
        notify_after_fork(self)

    def after_fork(self) -> None:
        self.tasks, self._slot = set(), None

    def __enter__(self) -> S:
        self._prepare()
        try:
            session: S = ask(self._start)
            return session
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, kind: Any = None, error: BaseException | None = None, traceback: Any = None) -> None:
        try:
            if self._session:
                self._session.__exit__(kind, error, traceback)
        finally:
            if self.tasks or not self._session:
                stop_and_wait(lambda: [self], _given_up())

    async def __aenter__(self) -> S:
        self._prepare()
        try:
            return await ask_async(self._start)
        except BaseException:
            await self.__aexit__()
            raise

    async def __aexit__(self, *exception: Any) -> None:
        if self._session:
            await off_loop(partial(self.__exit__, *exception), or_here=True)
        else:
            await ask_async(partial(stop_clients, lambda: [self], _given_up()))

    def _prepare(self) -> None:
        if self._was_entered:
            raise InvalidRequest("each call of step or lease gives one session")
        self._was_entered = True
        make_way(self._worlds.servers.urls, self._worlds)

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
            if self._slot:
                self._slot.interrupt(error)
            for task in self.tasks:
                task.cancel()

    async def _start(self) -> S:
        self._worlds.register(self)
        if not self._error:
            self.tasks.add(owner := spawn(self._hold_a_world()))
            owner.add_done_callback(self.tasks.discard)
        await self._wait_until_settled(self._wait)
        if self._has_a_server:
            await self._wait_until_settled(_GRANT_SECONDS)
        if not self._settled.is_set():
            holders = "other processes hold them" if self._has_a_server else f"all {self._worlds.capacity} are held"
            message = f"no world came free in {self._wait:g} s: {holders}"
            self.stop(GraphJinError(message, code="no_world_available", kind=FailureKind.REQUEST_TIMEOUT))
        if self._session:
            return self._session
        assert self._error
        raise self._error

    @property
    def _has_a_server(self) -> bool:
        return self._slot is not None and self._slot.server is not None

    async def _wait_until_settled(self, timeout: float | None) -> None:
        await asyncio.wait([spawn(self._settled.wait())], timeout=timeout)

    async def _hold_a_world(self) -> None:
        """Hold a world until the session ends. If a server does not grant one, each of the others is asked once."""
        faults: list[Failure] = []
        avoid = None
        while True:
            attempt = Attempt(Task(""), reward_profile=self._reward_profile)
            slot = self._slot = Slot(attempt, self, servers.PATIENCE_SECONDS, avoid)
            attempt.on_end = partial(self._on_end, slot)
            try:
                async with self._worlds.lend(slot):
                    await slot.play(partial(self._open, slot))
            except GraphJinError as error:
                return self._fail(error)
            if self._session or not slot.error or isinstance(slot.outcome, Episode):
                return None  # It became the user's session, which has now ended.
            faults.append(slot.error)
            if slot.final_error or not deserves_retry(faults, len(self._worlds.servers) - 1):
                assert slot.outcome
                return self._fail(slot.outcome.exception if isinstance(slot.outcome, Bug) else slot.outcome)
            self._slot, avoid = None, slot.server
            await asyncio.sleep(backoff(len(faults)))

    def _fail(self, error: BaseException) -> None:
        self._error = self._error or error
        self._settled.set()

    def _hand_over(self, slot: Slot, session: S) -> None:
        """A try that was ended before we heard of its world is not the user's session."""
        if not self._error and not isinstance(slot.outcome, GraphJinError):
            self._session = session
            self._settled.set()

    async def _await_verdict(self, slot: Slot, error: Failure | None) -> GraphJinError | None:
        """Let the owner judge the session's server, and return the reason that the episode must not count, if any."""
        if self.tasks:  # A forked child has none.
            slot.end(Episode(error=error))
            await slot.given_back.wait()
        return slot.outcome if isinstance(slot.outcome, GraphJinError) else None


def _given_up() -> GraphJinError:
    return GraphJinError("the session was given up", kind=FailureKind.CANCELLED)
