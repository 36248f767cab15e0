"""One try at one task: its clock, its turns, and its calls into the user's code."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from .._model._completion import Turn
from .._model._episode import Episode
from .._model._values import Failure, Message, Task, ToolCall, failure
from .._net._cancel import Cancelled, Scope, within
from .._net._threads import later
from .._policies._policy import awaited
from ..errors import FailureKind, GraphJinError, PolicyError


class Attempt:
    """What a drive mode reports to while it plays an episode. The defaults serve a lone, unscheduled episode.

    `call(attempt, policy, argument)` runs a policy or an agent. `on_end` gets the episode's error, if it has one,
    and returns the reason that its server cannot be trusted, if there is one.
    """

    def __init__(
        self,
        task: Task,
        repeat: int = 0,
        *,
        reward_profile: str | None = None,
        call: Callable[[Attempt, Any, Any], Any] | None = None,
        on_begin: Callable[[Attempt], object] | None = None,
        on_end: Callable[[Failure | None], GraphJinError | None] | None = None,
    ) -> None:
        self.task, self.repeat, self.reward_profile = task, repeat, reward_profile
        self.scope = Scope()
        self.unwound = threading.Event()
        self.episode_id = ""
        self.turns: list[Turn] = []
        self.calls: list[ToolCall] = []
        self.chat: list[Message] = []
        self.tools: list[dict[str, Any]] = []
        self.versions: list[int | None] = []  # of the weights, for each call of the policy
        self.began: float | None = None
        self.last_active = time.monotonic()
        self.bug: BaseException | None = None
        self._call, self._on_begin, self._on_end = call, on_begin, on_end
        self._thinking_since: float | None = None
        self._policy_seconds = 0.0
        self.was_held = False

    def begin(self, episode_id: str = "") -> None:
        """The episode has its world, so its clock starts."""
        self.episode_id = episode_id
        self.began = time.monotonic()
        if self._on_begin:
            self._on_begin(self)

    def end(self, error: Failure | None) -> GraphJinError | None:
        """The episode's world has gone back. The result is the reason that the episode must not count, if any."""
        on_end, self._on_end = self._on_end, None
        return on_end(error) if on_end else None

    def conclude(self, episode: Episode) -> Episode:
        """`end` and `stamp`. The episode loses its grade if its server cannot be trusted."""
        if distrust := self.end(episode.error) or self.scope.reason:
            episode = without_grade(episode, distrust)
        elif episode.error and episode.error.kind is FailureKind.TRANSPORT_ERROR and self.scope.blameless_wait:
            late = f"the server's 300 s ran out, after a time in which {self.scope.blameless_wait}"
            episode = without_grade(episode, PolicyError(late))
        return self.stamp(episode)

    @contextlib.contextmanager
    def limited_to(self, seconds: float | None) -> Iterator[None]:
        """Cancel a lone attempt that takes longer than this."""
        error = GraphJinError(f"the episode took more than {seconds} s", kind=FailureKind.EPISODE_TIMEOUT)
        timer = later(seconds or math.inf, functools.partial(self.scope.cancel, error), blocks=True)
        try:
            with within(self.scope):
                yield
        finally:
            timer.cancel()

    def start_thinking(self) -> None:
        """From now on the time is the policy's, and not the server's."""
        self._thinking_since = self.last_active = time.monotonic()

    def stop_thinking(self) -> None:
        since, self._thinking_since, self.last_active = self._thinking_since, None, time.monotonic()
        self._policy_seconds += self.last_active - (since or self.last_active)

    def hold_back(self) -> None:
        """We are keeping it from its policy. If it runs out of time, now or later, that is a fault."""
        self.was_held = True
        self.scope.blameless_wait = "it was held back for the trainer"

    def call(self, function: Callable[[Any], Any], argument: Any) -> Any:
        """Call something that runs the model."""
        if self.scope.cancelled:
            raise Cancelled
        return self._call(self, function, argument) if self._call else awaited(function(argument))

    def ask(self, policy: Callable[[Any], Any], argument: Any) -> Any:
        """Call a policy or an agent. Whatever it raises, but for a PolicyError, is its own bug."""
        try:
            return self.call(policy, argument)
        except GraphJinError as error:
            self.bug = None if isinstance(error, PolicyError) else error
            raise

    def stamp(self, episode: Episode) -> Episode:
        """The episode, with what only the client knows about it."""
        now, turns, version = time.monotonic(), list(self.turns), next(iter(self.versions), None)
        if version is not None:
            turns = [dataclasses.replace(turn, version=its) for turn, its in zip(turns, self.versions, strict=False)]
        return dataclasses.replace(
            episode,
            task_id=episode.task_id or self.task.task_id,
            slug=episode.slug or self.task.slug,
            episode_id=episode.episode_id or self.episode_id,
            repeat=self.repeat,
            turns=turns,
            version=version,
            calls=list(self.calls),
            chat=list(self.chat),
            tools=self.tools,
            latency_ms=episode.latency_ms or round(1000 * (now - (self.began or now)), 3),
            policy_ms=round(1000 * (self._policy_seconds + now - (self._thinking_since or now)), 3),
        )

    def ungraded(self, mode: str, error: Failure) -> Episode:
        """The episode of an attempt that the server did not finish."""
        return self.stamp(Episode(mode=mode, done=False, error=error))


def without_grade(episode: Episode, fault: GraphJinError) -> Episode:
    return dataclasses.replace(episode, reward=None, passed=False, error=failure(fault.kind, str(fault)))
