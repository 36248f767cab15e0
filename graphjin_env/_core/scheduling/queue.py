"""A run as its user's thread sees it: handing in work, answering a batched policy's prompts, and taking groups."""

from __future__ import annotations

import asyncio
import itertools
import math
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue
from typing import Any

from ...errors import FailureKind, GraphJinError, PolicyError, RunAborted
from ..concurrency.cancel import Cancelled, on_cancel
from ..concurrency.loop import ask, now, post
from ..concurrency.threads import take, users_thread
from ..episodes.attempt import Attempt
from ..policies.policy import Batched, awaited, linger_after
from ..policies.training import Call, answering
from ..types.episode import Episode, StepState
from ..types.failures import failure, require_count
from ..types.group import Group
from ..types.values import Completion, Task
from .dispatcher import Dispatcher, Job
from .gate import CallGate
from .making_way import make_way
from .scheduler import Scheduler
from .slot import Bug
from .worlds import stop_and_wait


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


class WorkQueue:
    """Groups that are being played, from `Runner.queue()`. Leaving its `with` block frees every world.

        with runner.queue() as queue:
            for task in tasks:
                queue.submit(task, 8)
            while done := queue.get():
                ticket, group = done

    Any thread may call `submit` and `close`. One thread calls `get`, which also runs a batched policy and `on_episode`.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        *,
        is_batched: bool,
        is_for_training: bool,
        patience: float,
        on_episode: Callable[[Episode], object] | None,
        loop: asyncio.AbstractEventLoop | None,
    ) -> None:
        self.aborted: RunAborted | None = None  # What `get` raised, as opposed to one from the user's own code.
        self._scheduler, self._is_batched, self._on_episode = scheduler, is_batched, on_episode
        self._loop, self._patience = loop, patience
        self._run = Dispatcher(scheduler, CallGate(is_batched=is_batched), patience, self._call)
        self._run.is_for_training = is_for_training
        self._batches = Batches(self._run)
        self._tickets = itertools.count()
        self._open: dict[int, tuple[Task, dict[int, Episode | None]]] = {}  # By ticket, then by repeat.
        post(self._run.open)

    @property
    def pending(self) -> int:
        """How many groups have been submitted and not yet taken."""
        return len(self._open)

    @property
    def world_seconds(self) -> float:
        """The total time for which its episodes have held worlds so far, without the attempts that were retried."""
        return ask(self._run.world_seconds)

    def submit(self, task: Task | str, n: int = 1, *, first_repeat: int = 1, name: str = "") -> int:
        """Queue a group of `n` attempts, whose `repeat` counts from `first_repeat`. Its ticket counts from 0.

        A seeded `OpenAIPolicy` derives a named group's seeds from the `name`, and not from what it has played before.
        """
        first = require_count("first_repeat", first_repeat)
        repeats = range(first, first + require_count("n", n))
        task = self._scheduler.worlds.find(task, self._patience)
        ticket = next(self._tickets)
        jobs = [Job(ticket, task, repeat, name) for repeat in repeats]
        self._open[ticket] = task, dict.fromkeys(repeats)
        post(self._run.submit, jobs)
        return ticket

    def get(self, timeout: float | None = None) -> tuple[int, Group] | None:
        """The next group to complete, with its ticket.

        It returns None after `timeout` seconds or, without one, when nothing is pending.
        It raises RunAborted when nothing can be graded any more, and a policy's own exception unchanged.
        """
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        worlds = self._scheduler.worlds
        has_waited = False
        while self._open or timeout is not None:
            if not has_waited and self._open and self._run.events.empty():
                has_waited = True
                make_way(worlds.servers.urls, worlds, self._run)
            if ended := self._next_episode(deadline):
                if group := self._place(*ended):
                    return ended[0].ticket, group
            elif self._run.error and self._run.events.empty():
                raise self._reason(self._run.error)
            elif time.monotonic() >= deadline and self._run.events.empty():
                return None
        # The last episode can be the one that stops the run. Asking the loop waits until it has decided that.
        error = ask(lambda: self._run.error)
        if isinstance(error, GraphJinError) and error.kind is not FailureKind.CANCELLED:
            raise self._reason(error)
        return None

    def pause(self, *, wait: bool = True) -> None:
        """Hold new policy calls and episodes back until `resume` and, with `wait`, wait for the calls in flight.

        A hosted episode, or one of your own agent, is one call from start to end: we do not see its model being asked.
        """
        self._run.paused_by = users_thread()
        if not self._run.error:
            ask(partial(self._run.gate.close, wait=wait))

    def resume(self, *, version: int | None = None) -> None:
        """Let policy calls run. From now on their turns carry `version`."""
        self._run.paused_by = None
        ask(partial(self._run.resume, version))

    def close(self) -> None:
        """Drop what is pending, and free its worlds. It can be called twice."""
        stop_and_wait(lambda: [self._run], GraphJinError("the run was cancelled", kind=FailureKind.CANCELLED))

    def __enter__(self) -> WorkQueue:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, attempt: Attempt, policy: Any, argument: Any) -> Any:
        """Run a policy or an agent. It is called on the attempt's own thread."""
        gate = self._run.gate
        if isinstance(policy, Batched):
            return Prompt(attempt, policy, argument).wait_for_answer(self._run.events)
        if gate.is_inside(attempt):  # The user's agent wraps a chat agent, so the whole episode is one call.
            attempt.versions.append(attempt.versions[0])
            return policy(argument)
        try:
            weights = gate.enter(attempt)
            name = attempt.name and f"{attempt.name}, call {len(attempt.versions)}"
            call = Call(weights, attempt.is_for_training, name)
            return answering(call, lambda: awaited(policy(argument), self._loop))
        finally:
            gate.leave([attempt])

    def _next_episode(self, deadline: float) -> tuple[Job, Episode] | None:
        """Wait for the run's next event. A batched policy's prompts are answered in the meantime."""
        run = self._run
        if self._is_batched and run.events.empty() and not run.error:
            event = self._batches.answer_until_an_event(deadline)
        else:
            event = take(run.events, 0 if run.error else deadline - time.monotonic())
        if isinstance(event, Prompt):
            self._batches.prompts.append(event)
        return event if isinstance(event, tuple) else None

    def _place(self, job: Job, episode: Episode) -> Group | None:
        """Put an episode in its group, and return the group if that completes it."""
        task, episodes = self._open[job.ticket]
        episodes[job.repeat] = episode
        if self._on_episode:
            awaited(self._on_episode(episode), self._loop)
        if not all(episodes.values()):
            return None
        del self._open[job.ticket]
        return Group(task, filter(None, episodes.values()))

    def _reason(self, error: GraphJinError | Bug) -> BaseException:
        if isinstance(error, Bug):
            return error.exception
        unfinished = [
            Group(task, [episode or cancelled(task, n, self._scheduler.mode, error) for n, episode in episodes.items()])
            for task, episodes in list(self._open.values())
            if any(episodes.values())
        ]
        self.aborted = RunAborted(error, unfinished=unfinished)
        self.aborted.__cause__ = error
        return self.aborted


def cancelled(task: Task, repeat: int, mode: str, cause: BaseException) -> Episode:
    """What stands in a group for an attempt that never ended."""
    error = failure(FailureKind.CANCELLED, str(cause))
    return Episode(task.task_id, task.slug, mode=mode, repeat=repeat, done=False, error=error)
