"""Many episodes, in any drive mode, on every world of one or more servers."""

from __future__ import annotations

import asyncio
import copy
import functools
import threading
from collections.abc import Callable, Generator, Iterable, Sequence, Sized
from concurrent.futures import Future
from typing import Any

from ._model import _health
from ._model._checks import require_count
from ._model._episode import Episode
from ._model._group import Group
from ._model._values import Task
from ._policies._policy import Batched, Completer, check_callable, describe, leaves
from ._protocol._endpoint import Endpoint, check_reward_profile
from ._protocol._task_index import as_tasks
from ._scheduling._collection import Collection, Order
from ._scheduling._fleet import Fleet
from ._scheduling._scheduler import Play, Scheduler
from ._version import __version__
from .client import Environment
from .errors import InvalidRequest
from .external import Agent, ExternalEnvironment
from .step import StepEnvironment

__all__ = ["Runner"]

Tasks = Iterable[Task | str]


class Runner:
    """Collects groups of episodes. `policy` means step episodes, `agent` external ones, and neither hosted ones.

    A fault is retried as a new episode, up to `retries` times. `suspect_reward` is the reward for an ungraded
    episode that the policy may have caused. `concurrency` is this process's share of the worlds.
    `on_episode` is called with each episode as it ends. docs/runner.md has the details.
    """

    def __init__(
        self,
        url_or_urls: str | Endpoint | Sequence[str | Endpoint],
        policy: Completer | None = None,
        *,
        agent: Agent | None = None,
        concurrency: int | None = None,
        retries: int = 2,
        episode_timeout: float | None = None,
        max_turns: int = 32,
        reward_profile: str | None = None,
        include_trajectory: bool = False,
        suspect_reward: float | None = None,
        on_episode: Callable[[Episode], object] | None = None,
    ) -> None:
        check_reward_profile(reward_profile)
        max_turns = require_count("max_turns", max_turns)
        for name, value in ("policy", policy), ("agent", agent), ("on_episode", on_episode):
            if value is not None:
                check_callable(name, value)
        kind: type[Endpoint]
        play: Play
        if policy is not None and agent is not None:
            raise InvalidRequest("give a policy for step episodes or an agent for external ones, not both")
        if policy is not None:
            kind, play = StepEnvironment, functools.partial(StepEnvironment._play, policy=policy, max_turns=max_turns)
        elif agent is not None:
            kind, play = ExternalEnvironment, functools.partial(ExternalEnvironment._play, agent=agent)
        else:
            kind, play = Environment, functools.partial(Environment._play, include_trajectory=include_trajectory)
        urls = [url_or_urls] if isinstance(url_or_urls, (str, Endpoint)) else url_or_urls
        self._policy, self._agent, self._on_episode = policy, agent, on_episode
        self._is_batched = policy is not None and any(isinstance(leaf, Batched) for leaf in leaves(policy))
        self._streaming: set[int] = set()  # the threads that have a stream open
        self._reward_profile = reward_profile
        self._limits = {"max_turns": max_turns, "episode_timeout": episode_timeout}
        self._fleet = Fleet([kind(url) for url in urls], reward_profile)
        self._scheduler = Scheduler(
            self._fleet,
            functools.partial(play, reward_profile=reward_profile),
            kind._mode,
            concurrency=concurrency,
            retries=retries,
            episode_timeout=episode_timeout,
            suspect_reward=suspect_reward,
        )

    @property
    def provenance(self) -> dict[str, Any]:
        """What produces the results: the drive mode, the policy, each server and its /health. It holds no secret."""
        health = self._fleet.spokesman.health
        player = self._agent if self._policy is None else self._policy
        servers = [{"url": server.endpoint.base_url, "health": server.health} for server in self._fleet.servers]
        return {
            "mode": self._scheduler.mode,
            "reward_version": health.get("reward_version"),
            "reward_profile": _health.identity(health, self._reward_profile)["reward_profile"],
            "policy": None if player is None else describe(player),
            **self._limits,
            "servers": copy.deepcopy(servers),
            "client_version": __version__,
        }

    def tasks(self) -> list[Task]:
        """The tasks that the servers serve."""
        self._fleet.refresh()
        return self._fleet.spokesman.endpoint.tasks()

    def run(self, tasks: Tasks, n: int = 1, *, informative: int | None = None) -> list[Group]:
        """One group of n attempts for each task, in task order. It returns with no world held.

        With `informative`, it returns the first that many groups to finish with rewards that differ, or fewer
        if the tasks run out. It raises RunAborted, with the finished groups, when nothing can be graded any more.
        """
        with Collection(self._scheduler, self._orders(tasks, n, informative), self._on_episode) as collection:
            return collection.groups(informative)

    def stream(self, tasks: Tasks, n: int = 1) -> Generator[Group, None, None]:
        """Each group as it completes. `tasks` may be endless. Close the stream to free its worlds.

        Episodes stay open while you handle a group, so use `run` for a policy that changes between groups.
        """
        collection = Collection(self._scheduler, iter(self._orders(tasks, n)), self._on_episode)

        def groups() -> Generator[Group, None, None]:
            self._streaming.add(thread := threading.get_ident())
            try:
                with collection:
                    while completed := collection.next_group():
                        yield completed[1]
            finally:
                self._streaming.discard(thread)

        return groups()

    async def run_async(self, tasks: Tasks, n: int = 1, *, informative: int | None = None) -> list[Group]:
        """`run` for asyncio. An async policy runs on this loop. Cancelling frees every world."""
        if self._is_batched:
            raise InvalidRequest("a batched policy would block the event loop; use run or stream")
        orders = await asyncio.to_thread(self._orders, tasks, n, informative)  # a slug can take a request
        collection = Collection(self._scheduler, orders, self._on_episode, asyncio.get_running_loop())
        outcome: Future[list[Group] | BaseException] = Future()

        def collect() -> None:
            try:
                with collection:
                    groups = collection.groups(informative)
                outcome.set_result(groups)
            except BaseException as error:  # as a result, because asyncio would replace some exceptions
                outcome.set_result(error)

        outcome.set_running_or_notify_cancel()
        threading.Thread(target=collect, name="graphjin-env-collect", daemon=True).start()
        try:
            result = await asyncio.wrap_future(outcome)
        except asyncio.CancelledError:
            collection.cancel()
            await asyncio.wait([asyncio.wrap_future(outcome)], timeout=2.0)
            raise
        if isinstance(result, BaseException):
            raise result
        return result

    def state(self) -> dict[str, Any]:
        """Attempts queued and running, totals since the start, and each server's health and use. Thread-safe."""
        return self._scheduler.state()

    def close(self) -> None:
        """Stop every run and free its worlds. It can be called twice, and from any thread."""
        self._scheduler.close()
        for server in self._fleet.servers:
            server.endpoint.close()

    def __enter__(self) -> Runner:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Runner({[server.endpoint.base_url for server in self._fleet.servers]}, mode={self._scheduler.mode!r})"

    def _task(self, task: Task | str) -> Task:
        return self._fleet.spokesman.endpoint._task(task)

    def _orders(self, tasks: Tasks, n: int, informative: int | None = None) -> Iterable[Order]:
        """A finite collection is checked whole, so that a mistyped name costs no episode."""
        n = require_count("n", n)
        if informative is not None:
            informative = require_count("informative", informative)
            require_count("n, for rewards to differ,", n, least=2)
        if self._is_batched and threading.get_ident() in self._streaming:
            raise InvalidRequest("a stream is holding the worlds until this thread answers its prompts; close it first")
        self._fleet.refresh()
        tasks = as_tasks(tasks)
        orders = ((self._task(task), range(1, n + 1)) for task in tasks)
        return list(orders) if isinstance(tasks, Sized) else orders

    def _run_each(self, attempts: Iterable[tuple[Task, int]], keep: Callable[[Episode], object]) -> None:
        """Run single attempts with the given repeat labels, in the given order, holding on to none."""

        def on_episode(episode: Episode) -> object:
            keep(episode)
            return self._on_episode and self._on_episode(episode)

        with Collection(self._scheduler, [(task, [repeat]) for task, repeat in attempts], on_episode) as collection:
            while collection.next_group():
                pass
