"""Several servers as one pool: whether they belong together, which are up, and which takes the next attempt."""

from __future__ import annotations

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from .._model import _health
from .._net._cancel import backoff
from .._protocol._endpoint import Endpoint
from ..errors import FailureKind, GraphJinError, InvalidRequest

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 5.0  # with every server down; enough for one to boot again
_STRIKES = 3
_HEALTH_SECONDS = 10.0


@dataclass(eq=False)
class Server:
    endpoint: Endpoint
    health: dict[str, Any] = field(default_factory=dict)
    pool: int = 0
    in_use: int = 0
    up: bool = False
    has_worked: bool = False
    strikes: int = 0  # faults since it last finished an episode
    rests: int = 0  # times taken out of use since then
    silent_since: float | None = None
    probing: bool = False


@dataclass(frozen=True)
class Offer:
    """What the server or servers called `name` are, and the ids of the tasks that they serve."""

    name: str
    identity: dict[str, Any]
    task_ids: set[str]

    def mismatch(self, other: Offer) -> str | None:
        """Why the two cannot share a pool, if they cannot."""
        differences = _health.differences(self.identity, other.identity)
        if unshared := self.task_ids ^ other.task_ids:
            differences.append(f"tasks ({len(unshared)} are served by only one of them)")
        if not differences:
            return None
        pair = (
            f"{self.name} and {other.name}" if self.name != other.name else f"{self.name} before and after its restart"
        )
        return f"{pair} are not comparable: they differ in {', '.join(differences)}"


class Fleet:
    """The caller's lock guards the methods that do not use the network."""

    def __init__(self, endpoints: Sequence[Endpoint], reward_profile: str | None) -> None:
        urls = [endpoint.base_url for endpoint in endpoints]
        if not urls:
            raise InvalidRequest("give at least one server")
        if len(set(urls)) < len(urls):
            raise InvalidRequest(f"{max(urls, key=urls.count)} is listed twice, which would count its pool twice")
        self.servers = [Server(endpoint) for endpoint in endpoints]
        self._reward_profile = reward_profile
        self._reference: Offer | None = None
        errors = self.inspect_all(self.servers)
        if refusals := [error for error in errors if error.kind is FailureKind.REFUSED or not self.capacity]:
            raise refusals[0]
        for absent in errors:
            log.warning("starting without one server, which will be tried again: %s", absent)

    @property
    def capacity(self) -> int:
        return sum(server.pool for server in self.servers if server.up)

    @property
    def spokesman(self) -> Server:
        """A server to ask about what they have in common."""
        return max(self.servers, key=lambda server: (server.up, bool(server.health)))

    def inspect(self, server: Server) -> dict[str, Any]:
        """Return a server's /health if it may join. A restart can change what a server is."""
        endpoint, url = server.endpoint, server.endpoint.base_url
        health = endpoint._health(min(endpoint.timeout, _HEALTH_SECONDS))
        if not _health.pool_size(health):
            raise GraphJinError(f"{url}/health gives no pool size; is it a GraphJin environment?", url=url)
        endpoint._check_mode(health)
        identity = _health.identity(health, self._reward_profile) | {"side": _health.side(health)}
        tasks = {task.task_id for task in endpoint.tasks()} if len(self.servers) > 1 else set()
        offer = Offer(url, identity, tasks)
        self._reference = self._reference or offer
        if mismatch := self._reference.mismatch(offer):
            raise GraphJinError(mismatch, url=url)
        return health

    def inspect_all(self, servers: Sequence[Server]) -> list[GraphJinError]:
        """Admit each of these servers or take it out of use, and return what is wrong."""
        errors = []
        for server in servers:
            try:
                self.admit(server, self.inspect(server))
            except GraphJinError as error:
                server.up = False
                errors.append(error)
        return errors

    def refresh(self) -> None:
        """Before a run: a server may have died, or come back as something else, while nothing was using it."""
        for error in self.inspect_all([server for server in self.servers if server.up]):
            if error.kind is FailureKind.REFUSED and not self.capacity:
                raise error
            log.warning("a server is down, and will be tried again: %s", error)

    def admit(self, server: Server, health: dict[str, Any]) -> None:
        server.health, server.pool = health, _health.pool_size(health) or 0
        server.up, server.silent_since = True, None

    def pick(self, *, for_retry: bool) -> Server | None:
        """The least busy server with a free world. A retry waits for one that is not failing, if there is any."""
        servers = [server for server in self.servers if server.up]
        if for_retry:
            servers = [server for server in servers if server.strikes < _STRIKES] or servers
        free = [server for server in servers if server.in_use < server.pool]
        return min(free, key=lambda server: server.in_use / server.pool, default=None)

    def succeeded(self, server: Server) -> None:
        server.strikes, server.rests, server.has_worked = 0, 0, True

    def failed(self, server: Server, kind: FailureKind) -> None:
        server.strikes += 1
        if server.up and (kind is FailureKind.UNREACHABLE or server.strikes >= _STRIKES):
            log.info("resting %s after %s", server.endpoint.base_url, kind)
            server.up = False

    def rest(self, server: Server) -> float:
        """Seconds until a server that is down is asked again. They grow only while others do its work."""
        server.rests = server.rests + 1 if self.capacity else 1
        return backoff(server.rests)

    def hopeless(self, server: Server, error: GraphJinError) -> bool:
        """Note that a server did not pass inspection, and say whether all of them have failed it for too long."""
        now = time.monotonic()
        if server.silent_since is None:
            log.warning("a server is down, and will be tried again: %s", error)
            server.silent_since = now
        if any(other.silent_since is None or now - other.silent_since < PATIENCE_SECONDS for other in self.servers):
            return False
        for other in self.servers:
            other.silent_since = None  # the next run gets the same patience
        return True
