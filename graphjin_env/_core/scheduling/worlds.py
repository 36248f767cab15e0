"""The one cap on worlds. `Worlds.lend` is the only code that takes, judges and gives back a world.

All of this state belongs to the loop's thread. The first few methods of Worlds are for other threads.
"""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import copy
import logging
import os
import random
import sys
import time
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial
from typing import Any, Protocol, TypeVar

from ...errors import FailureKind, GraphJinError
from .. import __version__
from ..concurrency.cancel import backoff
from ..concurrency.loop import ask, in_thread, now, post, spawn
from ..concurrency.threads import NO_THREAD, WeakRegistry, notify_after_fork, uninterrupted
from ..transport.endpoint import Endpoint, check_reward_profile
from ..transport.http import NO_DESCRIPTORS
from ..types import server_info
from ..types.failures import NEEDS_A_WITNESS, POLICY_KINDS, require_count
from ..types.values import Task
from .faults import RecentResults
from .servers import NOT_COMPARABLE, STRIKES, Server, Servers, unusable
from .slot import Slot, leftovers
from .stalls import StallWatch

if sys.platform != "win32":
    import resource

log = logging.getLogger(__name__)
T = TypeVar("T")

_DRAIN_SECONDS = 1.6  # A process must be able to exit within 2 s of Ctrl-C.
_SHRUNK_SECONDS = 300.0
_AVOID_SECONDS = 30.0  # After this a retry takes any world, because the other servers' may never come free.
_DOWN = (FailureKind.UNREACHABLE, FailureKind.CONNECTION_LOST, FailureKind.SERVER_ERROR)
_SOCKETS_A_WORLD = {"hosted": 1, "step": 2}  # To the server and to the model. External mode adds one for MCP.


class Client(Protocol):
    """A run or a session."""

    tasks: set[asyncio.Task[None]]

    def stop(self, error: GraphJinError) -> None:
        """Cancel its tasks, and tell its user why."""


class Worlds:
    """The worlds of some servers. `mode` is the drive mode that they must serve, if there is only one."""

    def __init__(
        self, endpoints: Sequence[Endpoint], concurrency: int | None, reward_profile: str | None, mode: str | None
    ) -> None:
        check_reward_profile(reward_profile)
        self.reward_profile = reward_profile
        self.servers = Servers(endpoints, reward_profile, mode)
        self._concurrency = sys.maxsize if concurrency is None else require_count("concurrency", concurrency)
        self._cap, self._rank, self._ranks = self._concurrency, 0, 1
        self._is_closed = self._has_warned = False
        self._left_behind: deque[RecentResults] = deque(maxlen=1)
        self._usable_at = now()  # When a server last passed a check.
        self.after_fork()
        self._check(self.servers, is_first=True)
        self._sockets_a_world = _SOCKETS_A_WORLD.get(mode or "", 3)
        self._room = _spare_descriptors() // self._sockets_a_world or 1
        self._regrowing: asyncio.TimerHandle | None = None
        for server in self.servers:
            server.endpoint.watch.listener = partial(post, self._on_health, server)
            if self._cap < self.servers.worlds:  # Other processes have the rest, and must not all begin at one server.
                server.last_used = now() - random.SystemRandom().random()
        all_worlds.add(self)
        notify_after_fork(self)

    def keep_to_share(self, rank: int, ranks: int) -> None:
        """Use only this rank's share of the worlds. Call it before any use."""
        if self.servers.worlds < ranks:
            message = "%d ranks share %d worlds, so their episodes will wait in the servers"
            log.warning(message, ranks, self.servers.worlds)
        self._rank, self._ranks = rank, ranks
        self._deal_out()

    def _deal_out(self) -> None:
        """Deal the worlds out to the ranks in turn. It is done again when a server that was booting answers."""
        worlds = [server for server in self.servers for _ in range(server.pool)]
        ours = worlds[self._rank % len(worlds) :: self._ranks]
        self._cap = min(self._concurrency, len(ours))
        for server in self.servers:
            server.share = ours.count(server)

    def after_fork(self) -> None:
        self.slots: set[Slot] = set()
        self.clients: WeakRegistry[Client] = WeakRegistry()
        self._waiting: dict[Slot, None] = {}  # In the order of their turns.
        self._held: Counter[object] = Counter()
        self._stalls = StallWatch(self.slots, self._waiting)
        for server in self.servers:
            server.in_use, server.is_being_checked = 0, False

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
        profile = server_info.identity(health, reward_profile)["reward_profile"]
        return {
            "reward_version": health.get("reward_version"),
            "reward_profile": profile,
            "identity": self.servers.identity(health) | {"reward_profile": profile},
            "servers": [{"url": one.endpoint.url, "health": copy.deepcopy(one.health)} for one in self.servers],
            "client_version": __version__,
        }

    def leave_streak(self, recent: RecentResults) -> None:
        """Keep a closed runner's faults in a row. A loop that makes a runner for each step must be stopped too."""
        self._left_behind.append(recent.only_the_streak())

    def take_over_streak(self) -> RecentResults:
        try:
            return self._left_behind.pop()
        except IndexError:
            return RecentResults()

    def refresh(self) -> None:
        """Before a run: a server may have died, or come back as something else, while nothing was using it."""
        self._check([server for server in self.servers if server.up], is_first=False)

    def served(self, patience: float) -> list[Task]:
        """The servers' tasks. While all are down, they are the ones that were last read, if any were."""

        def read(server: Server) -> list[Task]:
            return server.tasks if server.tasks and not server.up else self.servers.tasks_of(server, server.health)

        self.refresh()
        return list(self._ask_a_server(read, patience))

    def find(self, task: Task | str, patience: float) -> Task:
        return self._ask_a_server(lambda server: server.endpoint.find_task(task), patience)

    def close(self) -> None:
        def stop_all() -> list[Client]:
            self._is_closed = True
            return self.clients.list()

        stop_and_wait(stop_all, _closed_error())
        for server in self.servers:
            server.endpoint.transport.close()

    def _ask_a_server(self, question: Callable[[Server], T], patience: float) -> T:
        """Wait an outage out, as a run does."""
        deadline = now() + patience
        while True:
            try:
                return question(self.servers.representative)
            except GraphJinError as error:
                if error.kind not in _DOWN or self._is_closed or now() >= deadline:
                    raise
            self.refresh()
            if self.servers.worlds:  # One is up, so this is no outage.
                return question(self.servers.representative)
            ask(partial(asyncio.sleep, backoff(3)))

    def _check(self, servers: Sequence[Server], *, is_first: bool) -> None:
        """Ask these servers now. At first one must answer, and none refuse. Later, only a wrong one is an error."""
        answers = [self.servers.inspect(server) for server in servers]
        errors = [answer for answer in answers if isinstance(answer, GraphJinError)]
        none_works = len(errors) == len(answers)
        for error in errors:
            if is_first and (none_works or error.kind is FailureKind.REFUSED):
                raise error
        ask(lambda: list(map(self._note_check, servers, answers)))
        for error in errors:
            if none_works and error.code == NOT_COMPARABLE:
                raise error

    # Everything below runs on the loop.

    def register(self, client: Client) -> None:
        self.clients.add(client)
        if self._is_closed:
            client.stop(_closed_error())

    def held_by(self, holder: object) -> int:
        return self._held[holder]

    def has_free_world(self) -> bool:
        """Episodes that are still open on a resting server count towards our own limits, and fill no other server."""
        return len(self.slots) < min(self._cap, self._room) and self.servers.pick() is not None

    @contextlib.asynccontextmanager
    async def lend(self, slot: Slot) -> AsyncIterator[None]:
        """Wait for a world, let the block play on it, judge how that went, and give the world back.

        It raises if no server has been usable for the slot's patience.
        """
        loop = asyncio.get_running_loop()
        self._waiting[slot] = None
        try:
            self.dispatch()
            if slot.avoid and not slot.server:
                loop.call_later(_AVOID_SECONDS, self._stop_avoiding, slot)
            server = await slot.granted
            yield
            await self._judge(slot, server)
        finally:
            self._waiting.pop(slot, None)
            if slot.server:
                self._take_back(slot, slot.server)
            slot.given_back.set()
            loop.call_soon(self.dispatch)  # After the owner has acted on the result.

    def dispatch(self) -> None:
        """Give each free world to the first in line who can use it."""
        granted = []
        for slot in self._waiting:
            if not self.has_free_world():
                break
            if slot.granted.done() or not slot.may_start():
                continue
            if server := self.servers.pick(slot.avoid, slot.prefer):
                self._grant(slot, server)
                granted.append(slot)
        for slot in granted:
            del self._waiting[slot]
        if self._waiting and self._room <= len(self.slots) and self._room < min(self.servers.worlds, self._cap):
            self._warn_once("more would leave this process too few file descriptors; raise `ulimit -n`")
        if self.slots or self._waiting:
            self._stalls.start()
            for server in self.servers:
                if not server.up and not server.is_being_checked:
                    server.is_being_checked = True
                    spawn(self._check_after_a_rest(server))

    def _stop_avoiding(self, slot: Slot) -> None:
        slot.avoid = None
        self.dispatch()

    def _grant(self, slot: Slot, server: Server) -> None:
        slot.server, slot.restarts = server, server.endpoint.watch.restarts
        slot.since = server.last_used = now()
        self.slots.add(slot)
        self._held[slot.holder] += 1
        server.in_use += 1
        server.endpoint.watch.follow(slot)
        slot.granted.set_result(server)

    def _take_back(self, slot: Slot, server: Server) -> None:
        self.slots.remove(slot)
        self._stalls.note_end(slot)
        self._held -= Counter([slot.holder])
        server.in_use -= 1
        server.endpoint.watch.unfollow(slot)

    async def _judge(self, slot: Slot, server: Server) -> None:
        """Replace the outcome with an error if the server cannot be trusted, and count it for or against the server."""
        if slot.error and slot.error.kind is FailureKind.CANCELLED:
            server.has_worked = server.has_worked or bool(slot.attempt.episode_id)
            return
        if not slot.shortage:
            slot.outcome = await slot.check_server() or slot.outcome
        if shortage := slot.shortage:  # The check can meet one too.
            if shortage == NO_THREAD and self._room == len(self.slots) == 1:
                slot.outcome = GraphJinError(NO_THREAD)  # There cannot be fewer. It is final if nothing has worked.
            self._shrink(shortage)
        else:
            self._record_result(slot, server)

    def _record_result(self, slot: Slot, server: Server) -> None:
        error = slot.error
        if error is None or error.suspect:
            server.strikes, server.rests, server.has_worked = 0, 0, True
        elif error.kind not in (*POLICY_KINDS, *NEEDS_A_WITNESS) and not slot.final_error:
            server.strikes += 1
            if server.up and (error.kind is FailureKind.UNREACHABLE or server.strikes >= STRIKES):
                log.info("resting %s after %s", server.endpoint.url, error.kind)
                server.up = False

    async def _check_after_a_rest(self, server: Server) -> None:
        """The rests grow longer, but stay under a second while no other server does its work."""
        server.rests += 1
        await asyncio.sleep(backoff(server.rests if self.servers.worlds else min(server.rests, 3)))
        self._note_check(server, await in_thread(partial(self.servers.inspect, server)))
        server.is_being_checked = False
        if server.failure and all(other.failure for other in self.servers):
            self._end_waits(server.failure)
        self.dispatch()

    def _note_check(self, server: Server, answer: dict[str, Any] | GraphJinError) -> None:
        if isinstance(answer, GraphJinError):
            if not server.failure:
                log.warning("a server is down, and will be tried again: %s", answer)
            server.up, server.failure = False, answer
        else:
            is_resized = server.pool != server_info.pool_size(answer)
            server.health, server.pool = answer, server_info.pool_size(answer) or 0
            server.up, server.failure = True, None
            self._usable_at = now()
            if is_resized and self._ranks > 1:
                self._deal_out()

    def _end_waits(self, cause: GraphJinError) -> None:
        """No server is usable. Tell those who have run out of patience, or all if waiting cannot help."""
        hopeless = all(server.failure and server.failure.code == NOT_COMPARABLE for server in self.servers)
        for slot in self._waiting:
            if not slot.may_start():  # Its run is paused, which costs no patience.
                slot.since = now()
            elif (hopeless or now() - max(slot.since, self._usable_at) >= slot.patience) and not slot.granted.done():
                message = f"nothing can be graded: no server is usable; {cause}"
                slot.granted.set_exception(GraphJinError(message, url=cause.url, status=cause.status, kind=cause.kind))

    def _on_health(self, server: Server, answer: dict[str, Any] | GraphJinError) -> None:
        """Rest a server that has gone silent or come back as something else, and end the episodes on it."""
        cause = answer if isinstance(answer, GraphJinError) else self.servers.objection(server, answer)
        if cause is None and server.up:
            self._note_check(server, answer)
        elif cause and cause.code != NO_DESCRIPTORS:
            server.up = False
            for slot in self.slots:
                if slot.server is server and not slot.eviction:
                    slot.eviction = unusable(server, cause)
                    slot.interrupt(slot.eviction)

    def _shrink(self, reason: str) -> None:
        """Use fewer worlds for a while, which leaves room for clean-up too."""
        self._room = max(1, min(self._room, (len(self.slots) - 1) * 3 // 4))
        self._warn_once(reason)
        if self._regrowing:
            self._regrowing.cancel()
        self._regrowing = asyncio.get_running_loop().call_later(_SHRUNK_SECONDS, self._regrow)

    def _regrow(self) -> None:
        """The shortage may have passed. If it has not, the pool shrinks again."""
        self._room = max(self._room, len(self.slots) + _spare_descriptors() // self._sockets_a_world)
        self.dispatch()

    def _warn_once(self, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning("using %d of %d worlds, because %s", self._room, self.servers.worlds, reason)


async def stop_clients(choose: Callable[[], Sequence[Client]], error: GraphJinError) -> None:
    """Stop the chosen runs and sessions, and wait a moment for their worlds to go back."""
    clients = choose()
    for client in clients:
        client.stop(error)
    if tasks := [task for client in clients for task in client.tasks]:
        await asyncio.wait(tasks, timeout=_DRAIN_SECONDS)


def stop_and_wait(choose: Callable[[], Sequence[Client]], error: GraphJinError) -> None:
    """`stop_clients`, from a user's thread. A second Ctrl-C waits too."""
    if not sys.is_finalizing():  # The loop no longer runs then, and all has been closed before.
        deadline = time.monotonic() + _DRAIN_SECONDS
        with uninterrupted(), contextlib.suppress(TimeoutError):
            ask(partial(stop_clients, choose, error), _DRAIN_SECONDS + 0.2)
        leftovers.wait(until=deadline)


def _closed_error() -> GraphJinError:
    return GraphJinError("the pool was closed", kind=FailureKind.CANCELLED)


def _spare_descriptors() -> int:
    """How many more files this process may open, less an eighth of its limit, which is left to the user's code."""
    if sys.platform == "win32" or (limit := resource.getrlimit(resource.RLIMIT_NOFILE)[0]) < 0:
        return sys.maxsize
    in_use = 0
    with contextlib.suppress(OSError):
        in_use = len(os.listdir("/dev/fd"))
    return max(0, limit * 7 // 8 - in_use)


all_worlds: WeakRegistry[Worlds] = WeakRegistry()


@atexit.register
def _close_all() -> None:
    with uninterrupted():
        for worlds in all_worlds.list():
            if worlds.clients.list():
                worlds.close()
    leftovers.wait()
