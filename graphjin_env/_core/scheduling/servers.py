"""Several servers: whether they belong together, which are up, and which takes the next episode."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ...errors import FailureKind, GraphJinError, InvalidRequest
from ..transport.endpoint import Endpoint, mode_is_off
from ..types import server_info
from ..types.values import Task

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 120.0  # How long an outage is waited out, unless the user says otherwise.
STRIKES = 3
NOT_COMPARABLE = "not_comparable"  # The `code` of an error about a server that waiting will not mend.
_HEALTH_SECONDS = 10.0


@dataclass(eq=False)
class Server:
    endpoint: Endpoint
    health: dict[str, Any] = field(default_factory=dict)
    pool: int = 0
    share: float = math.inf  # How many of its worlds are this process's, when ranks divide them.
    in_use: int = 0
    last_used: float = -math.inf
    up: bool = False
    has_worked: bool = False
    strikes: int = 0  # Faults since it last finished an episode.
    rests: int = 0  # How often it has been left alone since then.
    failure: GraphJinError | None = None  # Why it failed its latest check.
    is_being_checked: bool = False
    tasks: list[Task] = field(default_factory=list)
    tasks_read_at: object = None  # Its restarts and its count of tasks, when its list was read.


class Servers(list[Server]):
    """The first server to answer sets what all must be. Only Worlds changes whether one is up or in use."""

    def __init__(self, endpoints: Sequence[Endpoint], reward_profile: str | None, mode: str | None) -> None:
        urls = [endpoint.url for endpoint in endpoints]
        if not urls:
            raise InvalidRequest("give at least one server")
        if len(set(urls)) < len(urls):
            raise InvalidRequest(f"{max(urls, key=urls.count)} is listed twice, which would count its pool twice")
        super().__init__(map(Server, endpoints))
        self.urls = set(urls)
        self._reward_profile, self._mode = reward_profile, mode
        self._first: tuple[str, dict[str, Any], set[str]] | None = None  # Its URL, /health and task ids.
        self._cautions: set[str] = set()

    @property
    def worlds(self) -> int:
        return sum(server.pool for server in self if server.up)

    @property
    def representative(self) -> Server:
        """A server to ask about what they have in common."""
        return max(self, key=lambda server: (server.up, bool(server.health)))

    def identity(self, health: server_info.Health) -> dict[str, Any]:
        """What the servers must agree on."""
        split = {"side": server_info.side(health), "split": server_info.lookup(health, "capabilities.split") or "none"}
        return server_info.identity(health, self._reward_profile) | split

    def inspect(self, server: Server) -> dict[str, Any] | GraphJinError:
        """Ask a server for its /health. Return that if it may join, or else why not. A restart can change a server."""
        try:
            health = server.endpoint.watch.look(_HEALTH_SECONDS, tries=3)
            must_match = len(self) > 1 and server_info.pool_size(health)
            task_ids = {task.task_id for task in self.tasks_of(server, health)} if must_match else set()
        except GraphJinError as error:
            return error
        if objection := self.objection(server, health, task_ids):
            return objection
        self._first = self._first or (server.endpoint.url, health, task_ids)
        for caution in set(server_info.cautions(self._first[1], health)) - self._cautions:
            self._cautions.add(caution)
            log.warning("%s and %s: %s", self._first[0], server.endpoint.url, caution)
        return health

    def tasks_of(self, server: Server, health: server_info.Health) -> list[Task]:
        """Its tasks. The list can be long, and only a restart changes it, so it is read once."""
        life = server.endpoint.watch.restarts, health.get("tasks")
        if server.tasks_read_at != life:
            server.tasks, server.tasks_read_at = server.endpoint.tasks(), life
        return server.tasks

    def objection(
        self, server: Server, health: dict[str, Any], task_ids: set[str] | None = None
    ) -> GraphJinError | None:
        """Why a server that answers with this /health cannot be used, if it cannot."""
        url = server.endpoint.url
        if not server_info.pool_size(health):
            return GraphJinError(f"{url}/health gives no pool size; is it a GraphJin environment?", url=url)
        if error := _lacks_mode(url, health, self._mode):
            return error
        if self._first is None:
            return None
        first_url, first_health, first_ids = self._first
        differences = server_info.differences(self.identity(first_health), self.identity(health))
        if task_ids is not None and (unshared := first_ids ^ task_ids):
            differences.append(f"tasks ({len(unshared)} are served by only one of them)")
        if not differences:
            return None
        pair = f"{first_url} and {url}" if first_url != url else f"{url} before and after its restart"
        message = f"{pair} are not comparable: they differ in {', '.join(differences)}"
        return GraphJinError(message, url=url, code=NOT_COMPARABLE)

    def require_mode(self, mode: str | None) -> None:
        for server in self:
            if error := _lacks_mode(server.endpoint.url, server.health, mode):
                raise error

    def pick(self, avoid: Server | None = None, prefer: Server | None = None) -> Server | None:
        """The least busy server with a free world or, among equals, the one that has been left alone longest.

        A retry, which has a server to `avoid`, waits for another one that is not failing, if there is any.
        A probe waits for the server that it `prefer`s, if that is up.
        A rank goes past its share of a server only when it cannot use its share of another.
        """
        servers = [prefer] if prefer and prefer.up else [server for server in self if server.up]
        if avoid:
            servers = [server for server in servers if server is not avoid and server.strikes < STRIKES] or servers
        free = [server for server in servers if server.in_use < server.pool]
        free = [server for server in free if server.in_use < server.share] or free
        return min(free, key=lambda server: (server.in_use / server.pool, server.last_used), default=None)


def unusable(server: Server, cause: GraphJinError) -> GraphJinError:
    url = server.endpoint.url
    return GraphJinError(f"{url} failed its check: {cause}", url=url, code=cause.code, kind=FailureKind.UNREACHABLE)


def _lacks_mode(url: str, health: server_info.Health, mode: str | None) -> GraphJinError | None:
    if mode in ("step", "external") and server_info.serves(health, mode) is False:
        return GraphJinError(f"{url}: {mode_is_off(mode)}", url=url, code=NOT_COMPARABLE)
    return None
