"""The worlds of one or more servers, shared by whatever plays episodes in this process."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ._core.episodes.attempt import Attempt
from ._core.episodes.lease import Lease, open_lease
from ._core.episodes.session import MAX_TURNS, StepSession
from ._core.scheduling import servers
from ._core.scheduling.reservation import Reservation, S
from ._core.scheduling.worlds import Worlds
from ._core.transport.endpoint import BaseEnvironment, Endpoint, check_reward_profile, endpoint_for, name_of
from ._core.types.failures import require_count, require_seconds
from ._core.types.values import Task
from .errors import InvalidRequest

__all__ = ["Pool"]

Servers = str | BaseEnvironment | Sequence[str | BaseEnvironment]


class Pool:
    """The one cap on worlds, for Runners, step sessions and leases alike.

    `url_or_urls` names the servers, which must be comparable. `concurrency` is the most worlds that it may hold.
    `reward_profile` is "rl" or "benchmark", by default the servers' own. Processes that share the servers divide
    each one's worlds exactly if each gives its own `rank`, from 0, and the number of `ranks`.

        with Pool(url) as pool, pool.lease(task) as lease:
            episode = lease.submit(agent(lease))
    """

    def __init__(
        self,
        url_or_urls: Servers,
        concurrency: int | None = None,
        reward_profile: str | None = None,
        *,
        rank: int = 0,
        ranks: int = 1,
    ) -> None:
        rank, ranks = require_count("rank", rank, least=0), require_count("ranks", ranks)
        if rank >= ranks:
            raise InvalidRequest(f"rank counts from 0, so it must be less than ranks={ranks}, and it is {rank}")
        self._worlds = worlds_for(url_or_urls, concurrency, reward_profile, mode=None)
        if ranks > 1:
            self._worlds.keep_to_share(rank, ranks)

    @property
    def capacity(self) -> int:
        """How many worlds can be held at once, on the servers that are up."""
        return self._worlds.capacity

    @property
    def provenance(self) -> dict[str, Any]:
        """The reward's version and profile, what the servers agree on, and each one's /health. It has no secret."""
        return self._worlds.provenance(self._worlds.reward_profile)

    def tasks(self) -> list[Task]:
        """The tasks that the servers serve."""
        return self._worlds.served(servers.PATIENCE_SECONDS)

    def step(
        self,
        task: Task | str,
        wait: float | None = None,
        *,
        reward_profile: str | None = None,
        max_turns: int = MAX_TURNS,
    ) -> Reservation[StepSession]:
        """A step episode, for `with` or `async with`. Under `async with`, waiting for a world takes no thread.

        Past `wait` seconds without a world, entering raises a GraphJinError with the code "no_world_available".
        `reward_profile` is by default the pool's.
        """
        return self._reserve(
            task, wait, reward_profile, partial(StepSession, max_turns=require_count("max_turns", max_turns))
        )

    def lease(
        self, task: Task | str, wait: float | None = None, *, reward_profile: str | None = None
    ) -> Reservation[Lease]:
        """An external episode. It is entered, and waits, as `step` does."""
        return self._reserve(task, wait, reward_profile, open_lease)

    def close(self) -> None:
        """End every wait, run and session, and free their worlds. It can be called twice, and from any thread."""
        self._worlds.close()

    def __enter__(self) -> Pool:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Pool({[server.endpoint.url for server in self._worlds.servers]}, capacity={self.capacity})"

    def _reserve(
        self,
        task: Task | str,
        wait: float | None,
        reward_profile: str | None,
        open_session: Callable[[Endpoint, Attempt], S],
    ) -> Reservation[S]:
        name_of(task)  # Refuse a bad task now, and not after the wait.
        check_reward_profile(reward_profile)
        return Reservation(self._worlds, task, open_session, wait and require_seconds("wait", wait), reward_profile)


def worlds_for(source: Pool | Servers, concurrency: int | None, reward_profile: str | None, mode: str | None) -> Worlds:
    """A pool's worlds, or else new ones."""
    if isinstance(source, Pool):
        source._worlds.servers.require_mode(mode)
        return source._worlds
    servers = [source] if isinstance(source, (str, BaseEnvironment)) else source
    return Worlds([endpoint_for(server) for server in servers], concurrency, reward_profile, mode)
