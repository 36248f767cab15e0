"""A batched policy's prompts: each attempt's thread hands one in, and the caller's thread answers them together."""

from __future__ import annotations

import math
import time
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue

from ...errors import PolicyError
from ..concurrency.cancel import Cancelled, on_cancel
from ..concurrency.loop import ask, now, post
from ..concurrency.threads import take
from ..episodes.attempt import Attempt
from ..policies.policy import Batched, linger_after
from ..policies.training import Call, answering
from ..types.completion import Completion
from ..types.episode import StepState
from .dispatcher import Dispatcher
from .slot import Bug


@dataclass(eq=False)
class Prompt:
    attempt: Attempt
    policy: Batched
    state: StepState
    answer: SimpleQueue[Completion | PolicyError | None] = field(default_factory=SimpleQueue)
    since: float = field(default_factory=now)

    def wait_for_answer(self, events: SimpleQueue[object]) -> Completion:
        """Called on the attempt's thread."""
        self.attempt.scope.blameless_wait = "its prompt was waiting for the calling thread"
        with on_cancel(partial(self.answer.put, None)):
            events.put(self)
            outcome = self.answer.get()
        if isinstance(outcome, Completion):
            return outcome
        raise outcome or Cancelled


class Batches:
    """The prompts that the caller's thread has been handed. No other thread touches them."""

    def __init__(self, run: Dispatcher) -> None:
        self.prompts: list[Prompt] = []
        self._run = run
        self._linger = linger_after(0.0)
        self._free_since = -math.inf  # When the last batch was answered.

    def answer_until_an_event(self, deadline: float) -> object:
        """Answer a batch if one is due, and wait for the run's next event. Outside this, the attempts are paused."""
        try:
            post(self._run.gate.note_caller, False)
            try:
                next_batch_in = self._answer_one()
            except BaseException as error:  # The batch's prompts are lost, so the run cannot go on.
                post(self._run.stop, Bug(error))
                raise
            return take(self._run.events, min(deadline - time.monotonic(), next_batch_in))
        finally:
            post(self._run.gate.note_caller, True)

    def _answer_one(self) -> float:
        """Answer a batch, if one is due. Return the seconds until the next may be."""
        self.prompts = [prompt for prompt in self.prompts if not prompt.attempt.scope.cancelled]
        if not self.prompts:
            return math.inf
        oldest = self.prompts[0]
        batch = [prompt for prompt in self.prompts if prompt.policy is oldest.policy][: oldest.policy.max_size]
        if len(batch) != oldest.policy.max_size:
            # An episode that has been quiet for longer than the linger is stuck or queued, and is not waited for.
            last_active = ask(partial(self._last_activity, {prompt.attempt for prompt in self.prompts}))
            if (wait := min(last_active, max(oldest.since, self._free_since)) + self._linger - now()) > 0:
                return wait
        attempts = [prompt.attempt for prompt in batch]
        if not (weights := ask(partial(self._run.gate.try_to_enter, attempts))):
            return math.inf
        try:
            answering(Call(weights, self._run.is_for_training), partial(self._answer, batch))
        finally:
            post(self._run.gate.leave, attempts)
        return 0.0

    def _last_activity(self, waiting: Collection[Attempt]) -> float:
        """When one of the attempts that may yet join the batch was last heard of. It runs on the loop."""
        times = [slot.attempt.last_active for slot in self._run.slots if slot.attempt not in waiting]
        return now() if self._run.is_starting_more else max(times, default=-math.inf)

    def _answer(self, batch: list[Prompt]) -> None:
        started, taken = now(), set(batch)
        self.prompts = [prompt for prompt in self.prompts if prompt not in taken]
        for prompt in batch:
            prompt.attempt.scope.blameless_wait = None
        outcomes = batch[0].policy.outcomes([prompt.state for prompt in batch])
        self._free_since = now()
        self._linger = linger_after(self._free_since - started)
        for prompt, outcome in zip(batch, outcomes, strict=True):
            prompt.attempt.last_active = now()  # Before its thread wakes, or the next batch would leave without it.
            prompt.answer.put(outcome)
