"""The calling thread's side of a run: it feeds the scheduler, serves batched policies and assembles groups.

The user's task iterator, batched policy and `on_episode` therefore all run on the thread that called us.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field

from .._model._completion import Completion
from .._model._episode import Episode, StepState
from .._model._group import Group, is_informative
from .._model._values import Task, failure
from .._net._cancel import Cancelled, on_cancel
from .._policies._policy import Batched, awaited
from ..errors import FailureKind, GraphJinError, PolicyError, RunAborted
from ._attempt import Attempt
from ._scheduler import Bug, Job, Scheduler

_POLL_SECONDS = 0.2  # a signal that lands on another thread does not wake a waiting one
_MIN_LINGER_SECONDS, _MAX_LINGER_SECONDS = 0.05, 1.0

# A task, and the labels of the attempts that it should get.
Order = tuple[Task, Sequence[int]]


@dataclass(eq=False)
class _Prompt:
    attempt: Attempt
    policy: Batched
    state: StepState
    answer: Future[Completion | PolicyError | None] = field(default_factory=Future)  # None: its attempt was cancelled
    since: float = field(default_factory=time.monotonic)


class Collection:
    """A list of orders is queued whole, and an iterator as needed. Leaving the `with` block frees every world.

    It is not a generator, which would replace a StopIteration from the user's code.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        orders: Iterable[Order],
        on_episode: Callable[[Episode], object] | None = None,
        loop: asyncio.AbstractEventLoop | None = None,
    ) -> None:
        self.finished: deque[tuple[Job, Episode]] = deque()
        self.error: BaseException | None = None
        self._scheduler, self._on_episode, self._loop = scheduler, on_episode, loop
        self._eager, self._orders = isinstance(orders, list), enumerate(orders)
        self._outstanding = 0
        self._open: dict[int, tuple[Order, dict[int, Episode]]] = {}
        self._prompts: dict[Attempt, _Prompt] = {}
        self._linger = _MIN_LINGER_SECONDS
        self._free_since = 0.0  # when the last batch was answered

    def __enter__(self) -> Collection:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()
        self._scheduler.drain(self)

    def attempt(self, job: Job, on_begin: Callable[[Attempt], object]) -> Attempt:
        return Attempt(job.task, job.repeat, loop=self._loop, ask_in_batch=self._ask_in_batch, on_begin=on_begin)

    def next_group(self) -> tuple[int, Group] | None:
        """The next group to complete, with its order's position. None when there are no more."""
        while self._feed():
            job, episode = self._next_episode()
            self._outstanding -= 1
            (task, repeats), episodes = self._open[job.group]
            episodes[job.repeat] = episode
            if self._on_episode:
                awaited(self._on_episode(episode), self._loop)
            if len(episodes) == len(repeats):
                del self._open[job.group]
                return job.group, Group(task, [episodes[repeat] for repeat in repeats])
        return None

    def groups(self, informative: int | None = None) -> list[Group]:
        """All groups, or the first so many whose rewards differ, in the order of their orders."""
        kept: dict[int, Group] = {}
        try:
            while len(kept) != informative and (completed := self.next_group()):
                if informative is None or is_informative(completed[1]):
                    kept[completed[0]] = completed[1]
        except RunAborted as aborted:
            aborted.groups = [kept[index] for index in sorted(kept)]
            raise
        return [kept[index] for index in sorted(kept)]

    def cancel(self) -> None:
        self._scheduler.stop(self, GraphJinError("the run was cancelled", kind=FailureKind.CANCELLED))

    def filled(self, order: Order, episodes: dict[int, Episode]) -> Group:
        """A group in which the attempts that never ended stand as cancelled."""
        task, repeats = order
        error, mode = failure(FailureKind.CANCELLED, str(self.error)), self._scheduler.mode
        missing = [Episode(task.task_id, task.slug, mode=mode, repeat=n, done=False, error=error) for n in repeats]
        return Group(task, [episodes.get(episode.repeat, episode) for episode in missing])

    def _feed(self) -> bool:
        """Keep the scheduler's queue filled, and say whether there is anything left to wait for."""
        while self._eager or self._outstanding < 2 * max(1, self._scheduler.limit):
            if (item := next(self._orders, None)) is None:
                break
            index, (task, repeats) = item
            self._open[index] = (task, repeats), {}
            self._outstanding += len(repeats)
            self._scheduler.submit(self, [Job(self, index, task, repeat) for repeat in repeats])
        return self._outstanding > 0

    def _next_episode(self) -> tuple[Job, Episode]:
        """Wait for an episode to end, and answer batches of prompts in the meantime."""
        while True:
            with self._scheduler.changed:
                if self.finished:
                    return self.finished.popleft()
                if self.error is not None:
                    break
                batch, patience = self._next_batch()
                if not batch:
                    self._scheduler.changed.wait(min(patience, _POLL_SECONDS))
                    continue
            self._answer(batch)
        if isinstance(self.error, Bug):
            raise self.error.args[0]
        assert isinstance(self.error, GraphJinError)
        begun = [self.filled(order, episodes) for order, episodes in self._open.values() if episodes]
        raise RunAborted(self.error, unfinished=begun) from self.error

    def _next_batch(self) -> tuple[list[_Prompt], float]:
        """The prompts to answer now, or else how long to wait for more."""
        if not self._prompts:
            return [], _POLL_SECONDS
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
        started = time.monotonic()
        for prompt in batch:
            prompt.attempt.scope.blameless_wait = None
        try:
            outcomes = batch[0].policy.complete([prompt.state for prompt in batch])
        except PolicyError as error:
            outcomes = [error] * len(batch)
        now = time.monotonic()
        # The longer a call takes, the more a fuller batch is worth.
        self._linger = min(max((now - started) / 4, _MIN_LINGER_SECONDS), _MAX_LINGER_SECONDS)
        self._free_since = now
        for prompt, outcome in zip(batch, outcomes, strict=True):
            prompt.attempt.last_active = now  # before its thread wakes, or the next batch would leave without it
            _resolve(prompt, outcome)

    def _ask_in_batch(self, attempt: Attempt, policy: Batched, state: StepState) -> Completion:
        """Called on an attempt's own thread, which waits here for the calling thread's answer."""
        prompt = _Prompt(attempt, policy, state)
        attempt.scope.blameless_wait = "its prompt was waiting for the calling thread"
        try:
            with on_cancel(lambda: _resolve(prompt, None)):
                with self._scheduler.changed:
                    self._prompts[attempt] = prompt
                    self._scheduler.changed.notify_all()
                outcome = prompt.answer.result()
        finally:
            with self._scheduler.changed:
                self._prompts.pop(attempt, None)
        if isinstance(outcome, Completion):
            return outcome
        raise outcome or Cancelled


def _resolve(prompt: _Prompt, outcome: Completion | PolicyError | None) -> None:
    with contextlib.suppress(InvalidStateError):  # the answer and a cancel can race
        prompt.answer.set_result(outcome)
