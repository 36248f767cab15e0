"""One try at one task: its clock, its turns, and its calls into the user's code."""

from __future__ import annotations

import asyncio
import dataclasses
import threading
import time
from collections.abc import Callable
from typing import Any

from .._model._completion import Completion, Turn
from .._model._episode import Episode, StepState
from .._model._values import Task
from .._net._cancel import Cancelled, Scope
from .._policies._policy import Batched, awaited
from ..errors import GraphJinError, PolicyError


class Attempt:
    """What a drive mode reports to while it plays an episode. The defaults serve a lone, unscheduled episode."""

    def __init__(
        self,
        task: Task,
        repeat: int = 0,
        *,
        loop: asyncio.AbstractEventLoop | None = None,
        ask_in_batch: Callable[[Attempt, Batched, StepState], Completion] | None = None,
        on_begin: Callable[[Attempt], object] | None = None,
    ) -> None:
        self.task, self.repeat = task, repeat
        self.scope = Scope()
        self.unwound = threading.Event()
        self.episode_id = ""
        self.turns: list[Turn] = []
        self.began: float | None = None
        self.last_active = time.monotonic()
        self.bug: BaseException | None = None
        self._loop, self._ask_in_batch, self._on_begin = loop, ask_in_batch, on_begin
        self._asking_since: float | None = None
        self._policy_seconds = 0.0

    def begin(self, episode_id: str = "") -> None:
        """The episode has its world, so its clock starts."""
        self.episode_id = episode_id
        self.began = time.monotonic()
        if self._on_begin:
            self._on_begin(self)

    def ask(self, policy: Callable[[Any], Any], argument: Any) -> Any:
        """Call a policy or an agent. Whatever it raises, but for a PolicyError, is its own bug."""
        if self.scope.cancelled:
            raise Cancelled
        asked = self._asking_since = self.last_active = time.monotonic()
        try:
            if isinstance(policy, Batched) and self._ask_in_batch:
                return self._ask_in_batch(self, policy, argument)
            return awaited(policy(argument), self._loop)
        except GraphJinError as error:
            self.bug = None if isinstance(error, PolicyError) else error
            raise
        finally:
            self._asking_since, self.last_active = None, time.monotonic()
            self._policy_seconds += self.last_active - asked

    def stamp(self, episode: Episode, **more: Any) -> Episode:
        """The episode, with what only the client knows about it."""
        now = time.monotonic()
        return dataclasses.replace(
            episode,
            task_id=episode.task_id or self.task.task_id,
            slug=episode.slug or self.task.slug,
            episode_id=episode.episode_id or self.episode_id,
            repeat=self.repeat,
            turns=list(self.turns),
            latency_ms=episode.latency_ms or round(1000 * (now - (self.began or now)), 3),
            policy_ms=round(1000 * (self._policy_seconds + now - (self._asking_since or now)), 3),
            **more,
        )
