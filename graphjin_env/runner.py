"""Many episodes, in any drive mode, on every world of one or more servers."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from ._core.concurrency.loop import ask, post
from ._core.concurrency.threads import off_loop
from ._core.episodes.lease import Agent, play_external
from ._core.episodes.session import MAX_TURNS, play_step
from ._core.policies.openai import OpenAIPolicy, loaded_weights
from ._core.policies.policy import Completer, check_callable, describe, is_batched, leaves
from ._core.scheduling import servers
from ._core.scheduling.dispatcher import close_for_runs, runner_closed, state_of
from ._core.scheduling.queue import WorkQueue
from ._core.scheduling.scheduler import Play, Scheduler
from ._core.scheduling.worlds import stop_and_wait
from ._core.transport.endpoint import as_tasks, check_reward_profile
from ._core.types.credentials import without_secrets
from ._core.types.episode import Episode
from ._core.types.failures import require_count, require_finite, require_seconds
from ._core.types.group import Group
from ._core.types.values import Task
from .client import play_hosted, warn_if_step_server
from .errors import InvalidRequest, RunAborted
from .external import ChatAgent
from .pool import Pool, Servers, worlds_for

__all__ = ["Runner"]

Tasks = Iterable[Task | str]


class Runner:
    """Collects groups of episodes. `policy` means step episodes, `agent` external ones, and neither hosted ones.

        with Runner(url, policy) as runner:
            groups = runner.run(runner.tasks()[:4], n=8)

    Args:
        url_or_urls: A server, several, or a Pool to share with others.
        concurrency: How many worlds this runner may hold. By default, all.
        retries: How many new episodes an attempt gets after faults.
        episode_timeout: The seconds after which an episode is ended, counted from when it has a world.
        max_turns: How many completions a step episode may ask for.
        reward_profile: "rl" or "benchmark". By default, the pool's or the server's.
        include_trajectory: Whether hosted episodes keep the executor's steps.
        suspect_reward: What an ending that is the model's doing earns. None keeps such episodes out of training.
        on_episode: Called with each episode as it ends, on the thread that called us.
        patience: The seconds for which an outage is waited out. By default 120, and 1,800 under a Collector.
    """

    def __init__(
        self,
        url_or_urls: Pool | Servers,
        policy: Completer | None = None,
        *,
        agent: Agent | None = None,
        concurrency: int | None = None,
        retries: int = 2,
        episode_timeout: float | None = None,
        max_turns: int = MAX_TURNS,
        reward_profile: str | None = None,
        include_trajectory: bool = False,
        suspect_reward: float | None = 0.0,
        on_episode: Callable[[Episode], object] | None = None,
        patience: float | None = None,
    ) -> None:
        check_reward_profile(reward_profile)
        self._max_turns = require_count("max_turns", max_turns)
        self._patience = patience and require_seconds("patience", patience)
        for name, value in ("policy", policy), ("agent", agent), ("on_episode", on_episode):
            if value is not None:
                check_callable(name, value)
        if policy is not None and agent is not None:
            raise InvalidRequest("give a policy for step episodes or an agent for external ones, not both")
        play: Play
        if policy is not None:
            mode, play = "step", partial(play_step, policy=policy, max_turns=self._max_turns)
        elif agent is not None:
            mode, play = "external", partial(play_external, agent=agent)
        else:
            mode, play = "hosted", partial(play_hosted, include_trajectory=include_trajectory)
        self._player = agent if policy is None else policy
        self._is_batched = policy is not None and is_batched(policy)
        self._on_episode = on_episode
        self._owns_worlds = not isinstance(url_or_urls, Pool)
        self._worlds = worlds_for(url_or_urls, concurrency, reward_profile, mode)
        self._scheduler = Scheduler(
            self._worlds,
            play,
            mode,
            retries=require_count("retries", retries, least=0),
            concurrency=sys.maxsize if concurrency is None else require_count("concurrency", concurrency),
            reward_profile=reward_profile or self._worlds.reward_profile,
            episode_timeout=None if episode_timeout is None else require_seconds("episode_timeout", episode_timeout),
            suspect_reward=None if suspect_reward is None else require_finite("suspect_reward", suspect_reward),
        )
        for server in self._worlds.servers if mode == "hosted" else ():
            warn_if_step_server(server.endpoint.url, server.health)

    @property
    def capacity(self) -> int:
        """How many worlds this runner can hold at once, on the servers that are up."""
        return self._scheduler.limit

    @property
    def provenance(self) -> dict[str, Any]:
        """What produces the results: the drive mode, the policy, each server and its /health. It holds no secret."""
        return {
            "mode": self._scheduler.mode,
            "policy": None if self._player is None else without_secrets(describe(self._player)),
            "max_turns": self._max_turns,
            "episode_timeout": self._scheduler.episode_timeout,
            **self._worlds.provenance(self._scheduler.reward_profile),
        }

    def tasks(self, names: Tasks | None = None) -> list[Task]:
        """The tasks that the servers serve, or the ones that these ids and slugs name."""
        if names is None:
            return self._worlds.served(self._patience_or(None))
        tasks = list(map(self._find, as_tasks(names)))
        post(self._scheduler.recent.learn_of, list(tasks))
        return tasks

    def run(self, tasks: Tasks, n: int = 1) -> list[Group]:
        """One group of n attempts for each task, in task order. It returns with no world held.

        It raises RunAborted, with the finished groups, when nothing can be graded any more.
        """
        n, found = require_count("n", n), self.tasks(list(as_tasks(tasks)))
        return _collect(self.queue(), found, n)

    async def run_async(self, tasks: Tasks, n: int = 1) -> list[Group]:
        """`run` for asyncio. An async policy runs on this loop. Cancelling frees every world."""
        n, found = require_count("n", n), await off_loop(partial(self.tasks, tasks))
        queue = await off_loop(partial(self.queue, loop=asyncio.get_running_loop()))
        return await off_loop(partial(_collect, queue, found, n), on_cancel=queue.close)

    def queue(
        self, *, loop: asyncio.AbstractEventLoop | None = None, patience: float | None = None, train: bool = False
    ) -> WorkQueue:
        """A queue to hand work to as it arises, and to take groups from as they complete.

        Async policies run on `loop`, if one is given. `get` must then be called on another thread than the loop's.
        `patience` applies if the runner was given none. With `train`, an `OpenAIPolicy` samples for training.
        """
        if loop and self._is_batched:
            raise InvalidRequest("a batched policy would block the event loop; use `run`")
        self._worlds.refresh()
        return WorkQueue(
            self._scheduler,
            is_batched=self._is_batched,
            is_for_training=train,
            patience=self._patience_or(patience and require_seconds("patience", patience)),
            on_episode=self._on_episode,
            loop=loop,
        )

    def state(self) -> dict[str, Any]:
        """The open episodes and what each waits for, totals since the start, and each server's use. Thread-safe."""
        return ask(partial(state_of, self._scheduler))

    def close(self) -> None:
        """Stop every run and free its worlds. It can be called twice, and from any thread. A Pool stays open."""
        stop_and_wait(partial(close_for_runs, self._scheduler), runner_closed())
        for server in self._worlds.servers if self._owns_worlds else ():
            server.endpoint.transport.close()

    def __enter__(self) -> Runner:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Runner:
        return self

    async def __aexit__(self, *_: object) -> None:
        await off_loop(self.close, or_here=True)

    def __repr__(self) -> str:
        return f"Runner({[server.endpoint.url for server in self._worlds.servers]}, mode={self._scheduler.mode!r})"

    def _find(self, task: Task | str) -> Task:
        return self._worlds.find(task, self._patience_or(None))

    def _patience_or(self, fallback: float | None) -> float:
        if self._patience is not None:
            return self._patience
        return servers.PATIENCE_SECONDS if fallback is None else fallback


def has_batched_policy(runner: Runner) -> bool:
    return runner._is_batched


def labels_loaded_for(runner: Runner) -> set[str]:
    """The label that `load_weights` last gave to each of its policies."""
    player: Any = runner._player.policy if isinstance(runner._player, ChatAgent) else runner._player
    labels = (loaded_weights(policy).label for policy in leaves(player) if isinstance(policy, OpenAIPolicy))
    return set(filter(None, labels))


def _collect(queue: WorkQueue, tasks: list[Task], n: int) -> list[Group]:
    """Their groups, in the order of the tasks."""
    finished: dict[int, Group] = {}
    with queue:
        try:
            for task in tasks:
                queue.submit(task, n)
            while done := queue.get():
                finished[done[0]] = done[1]
        except RunAborted as aborted:
            if aborted is queue.aborted:
                aborted.groups = [finished[ticket] for ticket in sorted(finished)]
            raise
    return [finished[ticket] for ticket in sorted(finished)]
