"""One attempt's turn on a world: its thread, how it is ended from outside, and whether its server can be trusted."""

from __future__ import annotations

import asyncio
import math
import sys
import threading
import time
from collections.abc import Callable

from ...errors import FailureKind, GraphJinError
from ..concurrency.cancel import current_scope
from ..concurrency.loop import in_thread, now, post
from ..concurrency.threads import NO_THREAD, notify_after_fork, start_thread
from ..episodes.attempt import Attempt
from ..transport.endpoint import Endpoint
from ..transport.hold import GRACE_SECONDS
from ..transport.http import NO_DESCRIPTORS
from ..types.episode import Episode
from ..types.failures import Failure, failure
from .faults import is_final
from .gate import CallGate
from .servers import Server, unusable

_LEAST_SECONDS, _MOST_SECONDS = 2.0, 300.0  # How long a leftover call is waited for.
NO_THREADS = "no_threads"  # The `code` of the error when an attempt's thread cannot start.
_TIMEOUTS = (FailureKind.EPISODE_TIMEOUT, FailureKind.TRANSPORT_ERROR)
SERVER_LIMIT_SECONDS = 300.0  # The server ends any episode after about this long.
_TIMER_SLACK_SECONDS = 0.1


class Leftovers:
    """The threads of interrupted attempts. A process that exits while one is inside a library such as torch aborts."""

    def __init__(self) -> None:
        self.longest_episode_seconds = 0.0
        self._deadlines: dict[threading.Event, float] = {}
        notify_after_fork(self)

    def after_fork(self) -> None:
        self._deadlines = {}

    def add(self, has_ended: threading.Event, seconds_in_call: float) -> None:
        allowed = min(max(3 * self.longest_episode_seconds, _LEAST_SECONDS), _MOST_SECONDS)
        self._deadlines = self._awaited() | {has_ended: time.monotonic() + allowed - seconds_in_call}

    def wait(self, until: float = math.inf) -> None:
        """After Ctrl-C none of them is waited for, now or later."""
        if isinstance(sys.exc_info()[1] or getattr(sys, "last_value", None), KeyboardInterrupt):
            self._deadlines = {}
        for has_ended, deadline in self._awaited().items():
            while not has_ended.is_set() and time.monotonic() < min(deadline, until):
                time.sleep(0.005)  # Unlike a wait on the event, this holds no lock for Ctrl-C to catch.

    def _awaited(self) -> dict[threading.Event, float]:
        now = time.monotonic()
        return {event: deadline for event, deadline in self._deadlines.items() if deadline > now and not event.is_set()}


leftovers = Leftovers()


class Bug(Exception):
    """Carries an exception from the user's code to the thread that called us, where it is raised unchanged."""

    def __init__(self, exception: BaseException) -> None:
        self.exception = exception


Outcome = Episode | GraphJinError | Bug


class Slot:
    """A request for a world, and then the right to it. `Worlds.lend` grants it, and takes it back.

    `holder` is whose share it counts towards. It is passed over while `may_start` says no.
    """

    def __init__(
        self,
        attempt: Attempt,
        holder: object,
        patience: float,
        avoid: Server | None,
        may_start: Callable[[], bool] = lambda: True,
    ) -> None:
        self.attempt, self.holder, self.patience = attempt, holder, patience
        self.avoid, self.may_start = avoid, may_start
        self.prefer: Server | None = None  # While this server is up, no other will do.
        self.since = now()  # When it began to wait and, once it is granted, when that was.
        self.ended_at = math.inf
        self.load = 0  # How many episodes its runner had open, at its start or at its end.
        self.seconds_stopped = 0.0  # The longest that this process was seen to stand still.
        self.granted: asyncio.Future[Server] = asyncio.Future()
        self.server: Server | None = None
        self.restarts = 0  # Its server's, when it was granted.
        self.eviction: GraphJinError | None = None
        self.gate: CallGate | None = None  # Its run's. A session has none.
        self.outcome: Outcome | None = None
        self.given_back = asyncio.Event()
        self._ended = asyncio.Event()
        self._is_interrupted = False
        self._timer: asyncio.TimerHandle | None = None
        self._unwound = threading.Event()

    @property
    def error(self) -> Failure | None:
        """Why its outcome is no grade. A bug is not the server's doing, so it counts as a cancel."""
        if isinstance(self.outcome, Episode):
            return self.outcome.error
        kind = self.outcome.kind if isinstance(self.outcome, GraphJinError) else FailureKind.CANCELLED
        return failure(kind, str(self.outcome))

    @property
    def final_error(self) -> GraphJinError | Bug | None:
        """Its outcome, if that is an error that another try would only repeat."""
        assert self.server
        if isinstance(self.outcome, GraphJinError) and is_final(self.outcome, server_has_worked=self.server.has_worked):
            return self.outcome
        return self.outcome if isinstance(self.outcome, Bug) else None

    async def play(self, work: Callable[[Endpoint], Episode | None], timeout: float | None = None) -> None:
        """Run `work` on a daemon thread, until there is an `outcome`. Work that returns None calls `end` later."""
        try:
            await self._start(work)
            self._check_time(timeout or math.inf, due=math.inf)
            await self._ended.wait()
        except asyncio.CancelledError:
            self.interrupt(GraphJinError("the episode was given up", kind=FailureKind.CANCELLED))
            raise
        finally:
            if self._timer:
                self._timer.cancel()
            if self._is_interrupted:
                if self.attempt.began is not None:
                    leftovers.add(self._unwound, now() - self.attempt.last_active)
                await in_thread(self._let_go)
            else:
                leftovers.longest_episode_seconds = max(leftovers.longest_episode_seconds, self.attempt.own_seconds)

    def end(self, outcome: Outcome) -> None:
        """The first outcome is the one that counts."""
        if self.outcome is None:
            self.outcome, self.ended_at = outcome, now()
            self._ended.set()

    def interrupt(self, reason: GraphJinError) -> None:
        """End the attempt without its help. Its thread is left behind, because a policy call may never return."""
        if self.outcome is None:
            self._is_interrupted = True
            self.end(reason)

    async def check_server(self) -> GraphJinError | None:
        """Return an error if the server restarted, froze or changed during this episode. This may ask the server."""
        assert self.server
        endpoint, error = self.server.endpoint, self.error
        timed_out = error is not None and error.kind in _TIMEOUTS
        if not self.eviction and (timed_out or endpoint.watch.in_doubt):
            try:
                await in_thread(lambda: endpoint.watch.look(tries=3))
            except GraphJinError as failed:
                return self.eviction or unusable(self.server, failed)
        if self.eviction:
            return self.eviction
        if error is None or error.suspect or self.final_error:
            return None
        if endpoint.watch.restarts != self.restarts:
            return GraphJinError(f"{endpoint.url} went down: {error.message}", kind=FailureKind.UNREACHABLE)
        if endpoint.watch.silent_at > self.since:
            message = f"{endpoint.url} stood still or was out of reach during the episode: {error.message}"
            return GraphJinError(message, kind=FailureKind.UNREACHABLE)
        return None

    @property
    def shortage(self) -> str | None:
        """What this process ran out of, if that is what ended the attempt."""
        code = self.outcome.code if isinstance(self.outcome, GraphJinError) else None
        descriptors = "this process has run out of file descriptors; raise `ulimit -n`"
        return {NO_THREADS: NO_THREAD, NO_DESCRIPTORS: descriptors}.get(code or "")

    async def _start(self, work: Callable[[Endpoint], Episode | None]) -> None:
        def run() -> None:
            assert self.server
            current_scope.set(self.attempt.scope)
            outcome: Outcome | None
            try:
                outcome = work(self.server.endpoint)
            except BaseException as error:
                outcome = error if isinstance(error, GraphJinError) and error is not self.attempt.bug else Bug(error)
            self._unwound.set()
            if outcome is not None:
                post(self.end, outcome)

        if not start_thread(run):
            await asyncio.sleep(0.05)  # The thread of the attempt before this one may be just about to end.
            if not start_thread(run):
                self.end(GraphJinError(NO_THREAD, code=NO_THREADS, kind=FailureKind.UNREACHABLE))

    def _let_go(self) -> None:
        """Close the attempt's sockets and give its world back. A session's user is told why, and a policy is not."""
        assert isinstance(self.outcome, GraphJinError)
        self.attempt.scope.cancel(self.outcome if self.attempt.on_end else None)
        if self.attempt.began is None:  # It may be getting a world just now, and only its own thread learns which.
            self._unwound.wait(GRACE_SECONDS)

    def _check_time(self, timeout: float, due: float) -> None:
        """End the attempt if its time is up, or else look again soon. A look that is late shows that we stood still.

        Both `timeout` and `due`, the time of this look, are on the attempt's own clock.
        """
        used = self.attempt.own_seconds
        self.seconds_stopped = max(self.seconds_stopped, used - due - _TIMER_SLACK_SECONDS)
        message = f"the episode took more than {timeout:g} s"
        if used < timeout:
            pause = max(min(timeout - used, timeout / 10, SERVER_LIMIT_SECONDS / 10), 0.01)
            self._timer = asyncio.get_running_loop().call_later(pause, self._check_time, timeout, used + pause)
        elif wait := self.attempt.scope.blameless_wait:
            self.interrupt(GraphJinError(f"{message}, while {wait}", kind=FailureKind.POLICY_UNAVAILABLE))
        else:
            self.interrupt(GraphJinError(message, kind=FailureKind.EPISODE_TIMEOUT))
