"""One session: it holds a world from a reset until the answer, a fault, the next reset or its close."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable
from typing import Any

from openenv.core.env_server import Environment

from graphjin_env import GraphJinError, InvalidRequest, Lease, PolicyError, Pool
from graphjin_env.training import require_training_side

from ..models import GraphJinAction, GraphJinObservation, GraphJinState


class GraphJinEnvironment(Environment[GraphJinAction, GraphJinObservation, GraphJinState]):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self, pool: Callable[[], Pool], wait: float) -> None:
        """`pool` gives the Pool that every session shares. A reset waits at most `wait` seconds for a world."""
        super().__init__()
        self._pool, self._wait = pool, wait
        self._state = GraphJinState()
        self._lease: Lease | None = None
        self._holding = contextlib.ExitStack()

    @property
    def state(self) -> GraphJinState:
        return self._state

    def reset(
        self,
        seed: int | None = None,
        episode_id: str | None = None,
        task_id: str | None = None,
        reward_profile: str | None = None,
        split: str = "train",
        **unknown: Any,
    ) -> GraphJinObservation:
        """Start `task_id`, or else the task at position `seed` (which wraps around), or else a random one.

        `split` says which side the client means to play. Only "eval" reaches held-out tasks.
        """
        self.close()
        self._state = GraphJinState()
        if unknown:  # a misspelt task_id would otherwise run a random task
            raise TypeError(
                f"reset takes seed, episode_id, task_id, reward_profile and split, not {', '.join(unknown)}"
            )
        self._require_side(split)
        if task_id is None:
            tasks = self._pool().tasks()
            task_id = (random.choice(tasks) if seed is None else tasks[seed % len(tasks)]).task_id
        with contextlib.ExitStack() as stack:
            lease = stack.enter_context(self._pool().lease(task_id, self._wait, reward_profile=reward_profile))
            observation = GraphJinObservation(prompt=lease.prompt, turns=lease.turns, tools=lease.openai_tools())
            self._state = GraphJinState(episode_id=episode_id or lease.episode_id, task_id=lease.task_id)
            self._lease, self._holding = lease, stack.pop_all()
        return observation

    def step(self, action: GraphJinAction, timeout_s: float | None = None, **_: Any) -> GraphJinObservation:
        """Raises after a fault, because many loops read `result.reward or 0.0`."""
        if (lease := self._lease) is None:
            raise RuntimeError("no episode is running: call reset first, in the same WebSocket session")
        self._state.step_count += 1
        try:
            if action.tool is not None:
                result = lease.call_for_model(action.tool, action.arguments)
                return GraphJinObservation(result=result.text, is_error=result.is_error)
            if action.status == "answered" and (objection := lease.check_reply(action.answer or "")):
                raise PolicyError(objection, kind="max_turns")
            lease.submit(action.answer or "", action.status)
        except GraphJinError:
            with contextlib.suppress(GraphJinError), lease:  # an error that leaves this block is the episode's ending
                raise
        self.close()
        episode = lease.episode
        if episode.training_reward is None:
            raise RuntimeError(f"no grade: {episode.error}")
        return GraphJinObservation(
            done=True,
            reward=episode.training_reward,
            server_reward=episode.reward,
            passed=episode.passed,
        )

    def _require_side(self, split: str) -> None:
        pool = self._pool()
        if split == "train":
            try:
                require_training_side(pool)
            except InvalidRequest as error:
                raise ValueError(f'{error}. To evaluate, call reset(split="eval")') from None
        elif split != (side := pool.provenance["identity"]["side"] or "train"):
            raise ValueError(f"this server has only the split {side!r}, and not {split!r}")

    def close(self) -> None:
        self._lease = None
        self._holding.close()
