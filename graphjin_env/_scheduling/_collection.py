"""The calling thread's side of a run: it waits for episodes, and answers a batched policy's prompts in the meantime."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field
from typing import Any

from .._model._completion import Completion
from .._model._episode import Episode, StepState
from .._net._cancel import Cancelled, on_cancel
from .._policies._policy import Batched, awaited
from ..errors import InvalidRequest, PolicyError
from ._attempt import Attempt
from ._gate import POLL_SECONDS, Gate
from ._scheduler import Job, Scheduler

log = logging.getLogger(__name__)

_SERVER_LIMIT_SECONDS = 300.0  # after which the server cuts any episode off
_AWAY_SECONDS = 0.1  # a caller that takes longer between two groups is holding the prompts back
_MIN_LINGER_SECONDS, _MAX_LINGER_SECONDS = 0.05, 1.0


@dataclass(eq=False)
class _Prompt:
    attempt: Attempt
    policy: Batched
    state: StepState
    answer: Future[Completion | PolicyError | None] = field(default_factory=Future)  # None: its attempt was cancelled
    since: float = field(default_factory=time.monotonic)


class Collection:
    """One run's client of the scheduler. Async policies run on `loop`, or else on a loop of our own."""

    def __init__(
        self,
        scheduler: Scheduler,
        *,
        is_batched: bool,
        on_episode: Callable[[Episode], object] | None = None,
        loop: asyncio.AbstractEventLoop | None = None,
    ) -> None:
        self.finished: deque[tuple[Job, Episode]] = deque()
        self.error: BaseException | None = None
        self._scheduler, self._is_batched, self._on_episode, self._loop = scheduler, is_batched, on_episode, loop
        self.gate = Gate()
        self._woken = self._has_warned = False
        self._left_at = time.monotonic()  # when the calling thread last went back to the user's code
        self._prompts: dict[Attempt, _Prompt] = {}
        self._linger = _MIN_LINGER_SECONDS
        self._free_since = 0.0  # when the last batch was answered

    def call(self, attempt: Attempt, policy: Any, argument: Any) -> Any:
        """Called on an attempt's own thread."""
        if isinstance(policy, Batched):
            return self._ask_in_batch(attempt, policy, argument)
        if self.gate.is_inside(attempt):  # the user's agent wraps a chat agent, so the whole episode is one call
            attempt.versions.append(attempt.versions[0])
            return policy(argument)
        self.gate.enter([attempt])
        try:
            if attempt.was_held and attempt.began is None:  # a hosted episode, whose clock has yet to start
                attempt.scope.blameless_wait = None
            return awaited(policy(argument), self._loop)
        finally:
            self.gate.leave([attempt])

    def resume(self) -> None:
        self._warn_of_long_hold(self.gate.closed_at)
        self.gate.open()

    def announce(self, episode: Episode) -> None:
        if self._on_episode:
            awaited(self._on_episode(episode), self._loop)

    def wake(self) -> None:
        """Make `next_episode` return."""
        with self._scheduler.worlds.changed:
            self._woken = True
            self._scheduler.worlds.changed.notify_all()

    def next_episode(self, deadline: float) -> tuple[Job, Episode] | None:
        """Wait for an episode to end. None at the deadline, after `wake`, and once the run has stopped."""
        self._require_a_free_thread()
        if self._is_batched:
            self._note_absence()
        try:
            return self._wait(deadline)
        finally:
            self._left_at = time.monotonic()

    def _wait(self, deadline: float) -> tuple[Job, Episode] | None:
        while True:
            with self._scheduler.worlds.changed:
                if self.finished:
                    return self.finished.popleft()
                woken, self._woken = self._woken, False
                if woken or self.error is not None:
                    return None
                batch, patience = self._next_batch()
                left = deadline - time.monotonic()
                if not batch and left > 0:
                    self._scheduler.worlds.changed.wait(min(patience, left, POLL_SECONDS))
                    continue
            if batch:
                self._answer(batch)
            if left <= 0:
                return None

    def _require_a_free_thread(self) -> None:
        """A batched run that is open on this thread holds its worlds until the thread comes back to it."""
        running = _batched_runs.__dict__.setdefault("collections", weakref.WeakSet())
        if self._is_batched:
            running.add(self)
        worlds = self._scheduler.worlds
        for other in running:
            with worlds.changed:
                if other is not self and other._scheduler.worlds is worlds and other._scheduler.attempts(other):
                    message = "another stream or collector is holding the worlds until this thread answers its prompts"
                    raise InvalidRequest(f"{message}; close it first")

    def _note_absence(self) -> None:
        if time.monotonic() - self._left_at > _AWAY_SECONDS:
            with self._scheduler.worlds.changed:
                for attempt in self._prompts:
                    attempt.hold_back()
            self._warn_of_long_hold(self._left_at)

    def _warn_of_long_hold(self, since: float | None) -> None:
        limit = min(self._scheduler.episode_timeout or _SERVER_LIMIT_SECONDS, _SERVER_LIMIT_SECONDS)
        if since and (seconds := time.monotonic() - since) > limit / 2 and not self._has_warned:
            with self._scheduler.worlds.changed:
                open_episodes = [attempt.began for attempt in self._scheduler.attempts(self)]
                self._has_warned = any(open_episodes) or any(job.retried for job, _ in self.finished)
            if self._has_warned:
                log.warning(
                    "open episodes were held back for %.3g s, and an episode may take %g s in all. Those that run out "
                    "of time are played again. Use staleness=0, or make the steps shorter",
                    *(seconds, limit),
                )

    def _next_batch(self) -> tuple[list[_Prompt], float]:
        """The prompts to answer now, or else how long to wait for more."""
        if not self._prompts or self.gate.closed_at is not None:
            return [], POLL_SECONDS
        oldest = next(iter(self._prompts.values()))
        batch = [prompt for prompt in self._prompts.values() if prompt.policy is oldest.policy]
        size = oldest.policy.max_size
        # An episode that has been quiet for longer than the linger is stuck or queued, and is not waited for.
        coming = [attempt.last_active for attempt in self._scheduler.attempts(self) if attempt not in self._prompts]
        ready = max(oldest.since, self._free_since)
        patience = min(max(coming), ready) + self._linger - time.monotonic() if coming else 0.0
        if patience > 0 and (size is None or len(batch) < size):
            return [], patience
        return [self._prompts.pop(prompt.attempt) for prompt in batch[:size]], 0.0

    def _answer(self, batch: list[_Prompt]) -> None:
        attempts = [prompt.attempt for prompt in batch]
        self.gate.enter(attempts)
        started = time.monotonic()
        for attempt in attempts:
            if not attempt.was_held:
                attempt.scope.blameless_wait = None
        try:
            outcomes = batch[0].policy.complete([prompt.state for prompt in batch])
        except PolicyError as error:
            outcomes = [error] * len(batch)
        finally:
            self.gate.leave(attempts)
        now = time.monotonic()
        # The longer a call takes, the more a fuller batch is worth.
        self._linger = min(max((now - started) / 4, _MIN_LINGER_SECONDS), _MAX_LINGER_SECONDS)
        self._free_since = now
        for prompt, outcome in zip(batch, outcomes, strict=True):
            prompt.attempt.last_active = now  # before its thread wakes, or the next batch would leave without it
            _resolve(prompt, outcome)

    def _ask_in_batch(self, attempt: Attempt, policy: Batched, state: StepState) -> Completion:
        """Wait here for the calling thread's answer."""
        prompt = _Prompt(attempt, policy, state)
        attempt.scope.blameless_wait = "its prompt was waiting for the calling thread"
        changed = self._scheduler.worlds.changed
        try:
            with on_cancel(lambda: _resolve(prompt, None)):
                with changed:
                    self._prompts[attempt] = prompt
                    changed.notify_all()
                outcome = prompt.answer.result()
        finally:
            with changed:
                self._prompts.pop(attempt, None)
        if isinstance(outcome, Completion):
            return outcome
        raise outcome or Cancelled


_batched_runs = threading.local()


def _resolve(prompt: _Prompt, outcome: Completion | PolicyError | None) -> None:
    with contextlib.suppress(InvalidStateError):  # the answer and a cancel can race
        prompt.answer.set_result(outcome)
