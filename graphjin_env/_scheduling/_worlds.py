"""The one cap on worlds: whoever wants one waits here, and takes a turn when one is free.

There is no dispatcher thread. Whoever changes the state starts what can start, under the one lock.
"""

from __future__ import annotations

import atexit
import contextlib
import copy
import logging
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

from .._model import _health
from .._model._checks import require_count
from .._model._values import Failure
from .._net._http import NO_DESCRIPTORS
from .._net._threads import Timer, after_fork, later, start_timers, uninterrupted
from .._protocol._endpoint import Endpoint, check_reward_profile
from .._version import __version__
from ..errors import FailureKind, GraphJinError
from ._faults import POLICY_KINDS, Streak
from ._servers import Server, Servers

if sys.platform != "win32":
    import resource

log = logging.getLogger(__name__)

DRAIN_SECONDS = 1.6  # a process must be able to exit within 2 s of Ctrl-C
NO_THREAD = "this process cannot start another thread; raise its limit (ulimit -u, or the container's pids limit)"

_SHRUNK_SECONDS = 300.0
_TIMEOUTS = (FailureKind.EPISODE_TIMEOUT, FailureKind.TRANSPORT_ERROR)
_SOCKETS_A_WORLD = {"hosted": 1, "step": 2}  # to the server and to the model; external mode adds one for MCP

Evict = Callable[["Slot", GraphJinError], object]


class Taker(Protocol):
    """Whatever wants worlds: a Runner's scheduler, or one waiting session."""

    def take(self) -> bool:
        """Claim one world if it can use one now, and say whether it did. It is called under the lock."""

    def abort(self, error: GraphJinError) -> None:
        """Stop waiting, and begin to give every world back."""

    def disown(self) -> None:
        """Forget the work of the parent process, in a forked child."""


@dataclass(eq=False)
class Slot:
    """The right to one of a server's worlds. `evict(slot, why)` takes it away from another thread, without waiting."""

    server: Server
    evict: Evict
    taken_at: float = field(default_factory=time.monotonic)
    error: GraphJinError | None = None  # why it was evicted


class Worlds:
    """The worlds of some servers. `mode` is the drive mode that they must serve, if there is only one."""

    def __init__(
        self, endpoints: Sequence[Endpoint], concurrency: int | None, reward_profile: str | None, mode: str | None
    ) -> None:
        check_reward_profile(reward_profile)
        self.reward_profile = reward_profile
        self._cap = sys.maxsize if concurrency is None else require_count("concurrency", concurrency)
        self.servers = Servers(endpoints, reward_profile, mode)
        self.closed = False
        self.last_streak: Streak | None = None  # a closed runner's faults in a row, which the next goes on counting
        self._sockets_a_world = _SOCKETS_A_WORLD.get(mode or "", 3)
        self._room = _spare_descriptors() // self._sockets_a_world or 1
        self._regrowing: Timer | None = None
        self._has_warned = False
        self._takers: weakref.WeakSet[Taker] = weakref.WeakSet()
        self._start_afresh()
        for server in self.servers:
            server.endpoint.watch.listener = partial(self._heard, server)
        _everywhere.add(self)

    @property
    def capacity(self) -> int:
        """How many worlds may be held now."""
        return min(self.servers.worlds, self._cap, self._room)

    @property
    def full_capacity(self) -> int:
        """How many could be held if no server were resting."""
        return min(sum(server.pool for server in self.servers), self._cap, self._room)

    def provenance(self, reward_profile: str | None) -> dict[str, Any]:
        health = self.servers.representative.health
        profile = _health.identity(health, reward_profile)["reward_profile"]
        return {
            "reward_version": health.get("reward_version"),
            "reward_profile": profile,
            "identity": self.servers.identity(health) | {"reward_profile": profile},
            "servers": [{"url": one.endpoint.url, "health": copy.deepcopy(one.health)} for one in self.servers],
            "client_version": __version__,
        }

    def enqueue(self, taker: Taker) -> None:
        """Offer it worlds, in turn with the others, until it withdraws."""
        with self.changed:
            self._takers.add(taker)
            if self.closed:
                taker.abort(GraphJinError("the pool was closed", kind=FailureKind.CANCELLED))
            elif not start_timers():
                taker.abort(GraphJinError(NO_THREAD))
            else:
                self._waiting[taker] = None
                self.dispatch()

    def withdraw(self, taker: Taker) -> None:
        with self.changed:
            self._waiting.pop(taker, None)

    def dispatch(self) -> None:
        with self.changed:
            if self.closed:
                return
            while self._has_free_world() and any(taker.take() for taker in list(self._waiting)):
                pass
            if self._waiting and len(self._slots) >= self._room and self._room < min(self.servers.worlds, self._cap):
                self._warn_once("more would leave this process too few file descriptors; raise `ulimit -n`")
            if self._slots or self._waiting:
                for server in self.servers:
                    if not server.up and not server.probing:
                        server.probing = True
                        later(self.servers.rest(server), partial(self._probe, server), blocks=True)

    def claim(self, taker: Taker, evict: Evict, *, for_retry: bool = False) -> Slot | None:
        """For a taker's `take`. One that gets a world goes to the back of the queue."""
        if not (server := self.servers.pick(for_retry=for_retry)):
            return None
        self._waiting[taker] = self._waiting.pop(taker, None)
        slot = Slot(server, evict)
        self._slots.add(slot)
        server.in_use += 1
        server.endpoint.watch.follow(slot)
        return slot

    def release(self, slot: Slot) -> None:
        """The caller must `dispatch` afterwards."""
        with self.changed:
            if slot in self._slots:
                self._slots.remove(slot)
                slot.server.in_use -= 1
                slot.server.endpoint.watch.unfollow(slot)
                self.changed.notify_all()

    def distrust(self, slot: Slot, error: Failure | GraphJinError | None) -> GraphJinError | None:
        """Why an episode that has just ended is a fault whatever it says, if it is. This may ask the server."""
        watch = slot.server.endpoint.watch
        timed_out = error is not None and error.kind in _TIMEOUTS
        if not slot.error and (timed_out or watch.in_doubt) and getattr(error, "code", None) != NO_DESCRIPTORS:
            try:
                watch.look(tries=3)
            except GraphJinError as failed:
                return slot.error or _unusable(slot.server, failed)
        if timed_out and not slot.error and watch.stalled_at > slot.taken_at:
            message = f"{slot.server.endpoint.url} stood still during the episode, which then ran out of time"
            return GraphJinError(message, kind=FailureKind.SERVER_ERROR)
        return slot.error

    def judge(self, slot: Slot, error: Failure | None, code: str | None = None) -> None:
        """Count an episode's end for or against its server."""
        if code == NO_DESCRIPTORS:
            self.shrink("this process has run out of file descriptors; raise `ulimit -n`")
        elif error is None or error.suspect:
            self.servers.succeeded(slot.server)
        elif error.kind not in (*POLICY_KINDS, FailureKind.CANCELLED):
            self.servers.failed(slot.server, error.kind)

    def shrink(self, reason: str) -> bool:
        """Use fewer worlds for a while, which leaves room for clean-up too. False if there cannot be fewer."""
        before, self._room = self.capacity, max(1, min(self._room, len(self._slots) * 3 // 4))
        self._warn_once(reason)
        if self._regrowing:
            self._regrowing.cancel()
        self._regrowing = later(_SHRUNK_SECONDS, self._regrow)
        return bool(self._slots) or before > 1

    def close(self) -> None:
        with self.changed:
            self.closed = True
        with uninterrupted() if self._slots else contextlib.nullcontext():
            self._abort_all(GraphJinError("the pool was closed", kind=FailureKind.CANCELLED))
            with self.changed:
                self.changed.wait_for(lambda: not self._slots, DRAIN_SECONDS)
        for server in self.servers:
            server.endpoint.transport.close()

    def _start_afresh(self) -> None:
        self.changed = threading.Condition()
        self._slots: set[Slot] = set()
        self._waiting: dict[Taker, None] = {}  # in the order of their turns
        for server in self.servers:
            server.in_use, server.probing = 0, False
        for taker in list(self._takers):
            taker.disown()

    def _regrow(self) -> None:
        """The shortage may have passed. If it has not, the pool shrinks again."""
        with self.changed:
            self._room = max(self._room, len(self._slots) + _spare_descriptors() // self._sockets_a_world)
            self.dispatch()

    def _has_free_world(self) -> bool:
        """Episodes that are still open on a resting server count towards our own limits, and fill no other server."""
        return len(self._slots) < min(self._cap, self._room) and self.servers.pick(for_retry=False) is not None

    def _abort_all(self, error: GraphJinError) -> None:
        with self.changed:
            takers = list(self._takers)
        for taker in takers:
            taker.abort(error)

    def _warn_once(self, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning("using %d of %d worlds, because %s", self._room, self.servers.worlds, reason)

    def _heard(self, server: Server, answer: dict[str, Any] | GraphJinError) -> None:
        """Rest a server that has gone silent or come back as something else, and end the episodes on it."""
        cause = answer if isinstance(answer, GraphJinError) else self.servers.objection(server, answer)
        if cause and cause.code == NO_DESCRIPTORS:
            return
        with self.changed:
            if cause is None:
                if server.up and isinstance(answer, dict):
                    self.servers.admit(server, answer)
                return
            server.up, error = False, _unusable(server, cause)
            evicted = [slot for slot in self._slots if slot.server is server and not slot.error]
            for slot in evicted:
                slot.error = error
        for slot in evicted:
            slot.evict(slot, error)

    def _probe(self, server: Server) -> None:
        try:
            health = self.servers.inspect(server)
        except GraphJinError as error:
            with self.changed:
                hopeless = self.servers.hopeless(server, error)
            if hopeless:
                message = f"nothing can be graded: no server is usable; {error}"
                self._abort_all(GraphJinError(message, url=error.url, status=error.status, kind=error.kind))
        else:
            with self.changed:
                self.servers.admit(server, health)
        finally:
            server.probing = False
            self.dispatch()


def _unusable(server: Server, cause: GraphJinError) -> GraphJinError:
    url = server.endpoint.url
    return GraphJinError(f"{url} failed its check: {cause}", url=url, code=cause.code, kind=FailureKind.UNREACHABLE)


def _spare_descriptors() -> int:
    """How many more files this process may open, less an eighth of its limit, which is left to the user's code."""
    if sys.platform == "win32" or (limit := resource.getrlimit(resource.RLIMIT_NOFILE)[0]) < 0:
        return sys.maxsize
    in_use = 0
    with contextlib.suppress(OSError):
        in_use = len(os.listdir("/dev/fd"))
    return max(0, limit * 7 // 8 - in_use)


_everywhere: weakref.WeakSet[Worlds] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    with uninterrupted():
        for worlds in list(_everywhere):
            worlds.close()


@after_fork
def _disown_all() -> None:
    for worlds in list(_everywhere):
        worlds._start_afresh()
