"""One try at one task: its clock, its turns, and its calls into the user's code."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

from ...errors import FailureKind, GraphJinError, PolicyError
from ..concurrency.cancel import Cancelled, Scope, within
from ..concurrency.loop import later, now
from ..policies.policy import awaited
from ..types.episode import Episode, ended_by
from ..types.failures import Failure, failure
from ..types.values import FAULT, Completion, Message, Task, ToolCall, Turn

MODEL, SERVER, TRAINER = "model", "server", "trainer"  # What an attempt can be waiting for.


class Stopwatch:
    """Adds up the time for which it runs. One thread at a time may set it, and any may read it."""

    def __init__(self) -> None:
        self._state: tuple[float, float | None] = 0.0, None

    @property
    def seconds(self) -> float:
        total, started = self._state
        return total if started is None else total + now() - started

    @property
    def is_running(self) -> bool:
        return self._state[1] is not None

    def set(self, *, running: bool) -> None:
        self._state = self.seconds, now() if running else None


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
    ) -> None:
        self.task, self.repeat, self.reward_profile = task, repeat, reward_profile
        self.on_end: Callable[[Failure | None], GraphJinError | None] | None = None
        self.suspect_reward: float | None = 0.0
        self.is_for_training = False
        self.name = ""  # If it has one, that decides its policy's seeds.
        self.scope = Scope()
        self.episode_id = ""
        self.turns: list[Turn] = []
        self.asked_again: list[tuple[str, str]] = []  # From each of its policy calls.
        self.calls: list[ToolCall] = []
        self.chat: list[Message] = []
        self.tools: list[dict[str, Any]] = []
        self.versions: list[int | None] = []  # The weights version of each policy call.
        self.began: float | None = None
        self.progress: list[float] = []  # When it began, and when each answer came from the model or the server.
        self.last_active = now()
        self.bug: BaseException | None = None
        self.paused = Stopwatch()  # It runs while we keep the attempt from its policy.
        self._call = call
        self._thinking = Stopwatch()
        self._paused_before_it_began = self._paused_before_this_wait = self._earlier_waits_for_trainer = 0.0

    @property
    def seconds(self) -> float:
        """How long it has had its world."""
        return 0.0 if self.began is None else now() - self.began

    @property
    def seconds_paused(self) -> float:
        """How much of that time we paused it."""
        return 0.0 if self.began is None else self.paused.seconds - self._paused_before_it_began

    @property
    def own_seconds(self) -> float:
        """How long it has had its world, without the time for which we paused it."""
        return self.seconds - self.seconds_paused

    @property
    def waiting_for(self) -> str:
        """A pause keeps an attempt from its policy, and not from the server. A hosted one shows only the server."""
        return SERVER if not self._thinking.is_running else TRAINER if self.paused.is_running else MODEL

    @property
    def seconds_waiting(self) -> float:
        """How long it has waited for its next answer, without the time for which we paused it."""
        return now() - self.last_active - (self.paused.seconds - self._paused_before_this_wait)

    @property
    def _seconds_for_trainer(self) -> float:
        in_this_wait = self.paused.seconds - self._paused_before_this_wait if self._thinking.is_running else 0.0
        return self._earlier_waits_for_trainer + in_this_wait

    def begin(self, episode_id: str = "") -> None:
        """The episode has its world, so its clock starts."""
        self.episode_id, self._paused_before_it_began = episode_id, self.paused.seconds
        self.began = self.last_active = now()
        self.progress.append(self.began)

    def end(self, error: Failure | None) -> GraphJinError | None:
        """The episode's world has gone back. The result is the reason that the episode must not count, if any."""
        on_end, self.on_end = self.on_end, None
        return on_end(error) if on_end else None

    def conclude(self, episode: Episode) -> Episode:
        """`end` and `stamp`. The episode loses its grade if its server cannot be trusted."""
        if fault := self.end(episode.error) or self.scope.reason:
            episode = without_grade(episode, fault)
        elif episode.error and episode.error.kind is FailureKind.TRANSPORT_ERROR and self.scope.blameless_wait:
            late = f"the server's 300 s ran out, after a time in which {self.scope.blameless_wait}"
            episode = without_grade(episode, PolicyError(late))
        return self.stamp(episode)

    @contextlib.contextmanager
    def limited_to(self, seconds: float | None) -> Iterator[None]:
        """Cancel a lone attempt that takes longer than this. Once it has ended, there is nothing left to cancel."""
        error = GraphJinError(f"the episode took more than {seconds} s", kind=FailureKind.EPISODE_TIMEOUT)
        later(seconds or math.inf, functools.partial(self.scope.cancel, error), blocks=True)
        with within(self.scope):
            yield

    def set_thinking(self, thinking: bool) -> None:
        """Say whether the time from now on is the policy's, or the server's."""
        self._earlier_waits_for_trainer, self._paused_before_this_wait = self._seconds_for_trainer, self.paused.seconds
        self._thinking.set(running=thinking)
        self.last_active = now()
        self.progress.append(self.last_active)

    def call(self, function: Callable[[Any], Any], argument: Any) -> Any:
        """Call something that runs the model."""
        if self.scope.cancelled:
            raise Cancelled
        answer = self._call(self, function, argument) if self._call else awaited(function(argument))
        self.progress.append(now())
        return answer

    def ask(self, policy: Callable[[Any], Any], argument: Any) -> Any:
        """Call a policy or an agent. Whatever it raises, but for a PolicyError, is its own bug."""
        try:
            return self.call(policy, argument)
        except GraphJinError as error:
            self.bug = None if isinstance(error, PolicyError) else error
            raise

    def record(self, stage: str, messages: list[Message], outcome: Completion | PolicyError) -> None:
        """Keep what a policy call gave: a turn, if the model sampled something, and the requests that it repeated."""
        self.asked_again += outcome.asked_again
        completion = outcome.completion if isinstance(outcome, PolicyError) else outcome
        if completion and completion.asked_again:  # Or they would count again if the turn were replayed.
            completion = dataclasses.replace(completion, asked_again=())
        if completion:
            self.turns.append(Turn(stage, messages, completion))

    def stamp(self, episode: Episode) -> Episode:
        """The episode, with what only the client knows about it."""
        turns, version = list(self.turns), next(iter(self.versions), None)
        if version is not None:
            turns = [dataclasses.replace(turn, version=its) for turn, its in zip(turns, self.versions, strict=False)]
        faults = [message for cause, message in self.asked_again if cause == FAULT]
        stamped = dataclasses.replace(
            episode,
            task_id=episode.task_id or self.task.task_id,
            slug=episode.slug or self.task.slug,
            episode_id=episode.episode_id or self.episode_id,
            repeat=self.repeat,
            turns=turns,
            version=version,
            retried=[failure(FailureKind.POLICY_UNAVAILABLE, message) for message in faults],
            calls=list(self.calls),
            chat=list(self.chat),
            tools=self.tools,
            latency_ms=episode.latency_ms or round(1000 * self.seconds, 3),
            policy_ms=round(1000 * self._thinking.seconds, 3),
            trainer_ms=round(1000 * self._seconds_for_trainer, 3),
            rate_limits=len(self.asked_again) - len(faults),
            category=episode.category or self.task.category,
            suspect_reward=self.suspect_reward,
        )
        return ended_by(stamped, stamped.error) if stamped.error else stamped


def without_grade(episode: Episode, fault: GraphJinError) -> Episode:
    return ended_by(episode, failure(fault.kind, str(fault)))
