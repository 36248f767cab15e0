"""Several servers: whether they belong together, which are up, and which takes the next episode."""

from __future__ import annotations

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from .._model import _health
from .._model._values import Task
from .._net._cancel import backoff
from .._protocol._endpoint import Endpoint, mode_is_off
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
    down_since: float | None = None
    probing: bool = False


class Servers(list[Server]):
    """The first server to answer sets what all must be. The caller's lock guards what does not use the network."""

    def __init__(self, endpoints: Sequence[Endpoint], reward_profile: str | None, mode: str | None) -> None:
        urls = [endpoint.url for endpoint in endpoints]
        if not urls:
            raise InvalidRequest("give at least one server")
        if len(set(urls)) < len(urls):
            raise InvalidRequest(f"{max(urls, key=urls.count)} is listed twice, which would count its pool twice")
        super().__init__(map(Server, endpoints))
        self._reward_profile, self._mode = reward_profile, mode
        self._first: tuple[str, dict[str, Any], set[str]] | None = None  # its URL, /health and task ids
        self._cautions: set[str] = set()
        errors = self._inspect_all(self)
        if refusals := [error for error in errors if error.kind is FailureKind.REFUSED or not self.worlds]:
            raise refusals[0]
        for absent in errors:
            log.warning("starting without one server, which will be tried again: %s", absent)

    @property
    def worlds(self) -> int:
        return sum(server.pool for server in self if server.up)

    @property
    def representative(self) -> Server:
        """A server to ask about what they have in common."""
        return max(self, key=lambda server: (server.up, bool(server.health)))

    def identity(self, health: _health.Health) -> dict[str, Any]:
        """What the servers must agree on."""
        split = {"side": _health.side(health), "split": _health.lookup(health, "capabilities.split") or "none"}
        return _health.identity(health, self._reward_profile) | split

    def inspect(self, server: Server) -> dict[str, Any]:
        """Return a server's /health if it may join. A restart can change what a server is."""
        endpoint = server.endpoint
        health = endpoint.watch.look(_HEALTH_SECONDS, tries=3)
        task_ids = {task.task_id for task in endpoint.tasks()} if len(self) > 1 and _health.pool_size(health) else set()
        if objection := self.objection(server, health, task_ids):
            raise objection
        self._first = self._first or (endpoint.url, health, task_ids)
        for caution in set(_health.cautions(self._first[1], health)) - self._cautions:
            self._cautions.add(caution)
            log.warning("%s and %s: %s", self._first[0], endpoint.url, caution)
        return health

    def objection(
        self, server: Server, health: dict[str, Any], task_ids: set[str] | None = None
    ) -> GraphJinError | None:
        """Why a server that answers with this /health cannot be used, if it cannot."""
        url = server.endpoint.url
        if not _health.pool_size(health):
            return GraphJinError(f"{url}/health gives no pool size; is it a GraphJin environment?", url=url)
        if error := _lacks_mode(url, health, self._mode):
            return error
        if self._first is None:
            return None
        first_url, first_health, first_ids = self._first
        differences = _health.differences(self.identity(first_health), self.identity(health))
        if task_ids is not None and (unshared := first_ids ^ task_ids):
            differences.append(f"tasks ({len(unshared)} are served by only one of them)")
        if not differences:
            return None
        pair = f"{first_url} and {url}" if first_url != url else f"{url} before and after its restart"
        return GraphJinError(f"{pair} are not comparable: they differ in {', '.join(differences)}", url=url)

    def require_mode(self, mode: str | None) -> None:
        for server in self:
            if error := _lacks_mode(server.endpoint.url, server.health, mode):
                raise error

    def served(self) -> list[Task]:
        self.refresh()
        return self.representative.endpoint.tasks()

    def refresh(self) -> None:
        """Before a run: a server may have died, or come back as something else, while nothing was using it."""
        for error in self._inspect_all([server for server in self if server.up]):
            if error.kind is FailureKind.REFUSED and not self.worlds:
                raise error
            log.warning("a server is down, and will be tried again: %s", error)

    def admit(self, server: Server, health: dict[str, Any]) -> None:
        server.health, server.pool = health, _health.pool_size(health) or 0
        server.up, server.down_since = True, None

    def pick(self, *, for_retry: bool) -> Server | None:
        """The least busy server with a free world. A retry waits for one that is not failing, if there is any."""
        servers = [server for server in self if server.up]
        if for_retry:
            servers = [server for server in servers if server.strikes < _STRIKES] or servers
        free = [server for server in servers if server.in_use < server.pool]
        return min(free, key=lambda server: server.in_use / server.pool, default=None)

    def succeeded(self, server: Server) -> None:
        server.strikes, server.rests, server.has_worked = 0, 0, True

    def failed(self, server: Server, kind: FailureKind) -> None:
        server.strikes += 1
        if server.up and (kind is FailureKind.UNREACHABLE or server.strikes >= _STRIKES):
            log.info("resting %s after %s", server.endpoint.url, kind)
            server.up = False

    def rest(self, server: Server) -> float:
        """Seconds until a server that is down is asked again. They grow only while others do its work."""
        server.rests = server.rests + 1 if self.worlds else 1
        return backoff(server.rests)

    def hopeless(self, server: Server, error: GraphJinError) -> bool:
        """Note that a server did not pass inspection, and say whether all of them have failed it for too long."""
        now = time.monotonic()
        if server.down_since is None:
            log.warning("a server is down, and will be tried again: %s", error)
            server.down_since = now
        if any(other.down_since is None or now - other.down_since < PATIENCE_SECONDS for other in self):
            return False
        for other in self:
            other.down_since = None  # the next run gets the same patience
        return True

    def _inspect_all(self, servers: Sequence[Server]) -> list[GraphJinError]:
        """Admit each of these servers or take it out of use, and return what is wrong."""
        errors = []
        for server in servers:
            try:
                self.admit(server, self.inspect(server))
            except GraphJinError as error:
                server.up = False
                errors.append(error)
        return errors


def _lacks_mode(url: str, health: _health.Health, mode: str | None) -> GraphJinError | None:
    if mode in ("step", "external") and _health.serves(health, mode) is False:
        return GraphJinError(f"{url}: {mode_is_off(mode)}", url=url)
    return None
