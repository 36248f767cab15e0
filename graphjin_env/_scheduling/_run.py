"""One run's work. `Run._own` is the life of one wanted episode."""

from __future__ import annotations

import asyncio
import dataclasses
import logging
import math
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, NamedTuple

from .._model._episode import Episode
from .._model._values import Failure, Task, failure
from .._net._cancel import backoff
from .._net._fork import notify_after_fork
from .._net._loop import now, spawn
from ..errors import FailureKind, GraphJinError
from ._attempt import Attempt
from ._faults import POLICY_KINDS, deserves_retry
from ._gate import Gate
from ._servers import Server
from ._slot import Bug, Slot
from ._worlds import Worlds

if TYPE_CHECKING:
    from ._scheduler import Scheduler

log = logging.getLogger(__name__)

_HELD = "held"  # The `code` of the error with which a paused run's attempts make way for another run.
_HELD_SECONDS = 0.1  # A shorter hold does not excuse an episode that runs out of time.
_ENDED_BY_A_HOLD = (FailureKind.TRANSPORT_ERROR, FailureKind.EPISODE_GONE, FailureKind.POLICY_UNAVAILABLE)
_FAULTS_IN_AN_OUTAGE = 4  # Fewer in a row, with the probes among them, are a blip and get no warning.


class Job(NamedTuple):
    """One wanted episode. It takes one attempt, and another after each fault."""

    ticket: int
    task: Task
    repeat: int
    name: str = ""  # Of its group, if the user gave it one.


class Run:
    """The jobs of one WorkQueue. Its methods run on the loop, and its user's thread reads `events`.

    `call(attempt, policy, argument)` runs a policy or an agent, on the attempt's thread.
    """

    def __init__(self, scheduler: Scheduler, gate: Gate, patience: float, call: Callable[..., Any]) -> None:
        self.scheduler, self.gate = scheduler, gate
        self.events: SimpleQueue[object] = SimpleQueue()  # Each (job, episode) that has ended. Anything else wakes.
        self.error: GraphJinError | Bug | None = None
        self.tasks: set[asyncio.Task[None]] = set()
        self.slots: set[Slot] = set()
        self.paused_by: int | None = None  # A thread's id, like the next.
        self.answered_by: int | None = None  # The thread that runs its batched policy.
        self._patience, self._call = patience, call
        self._fresh: deque[Job] = deque()
        self._next_in_line: Job | None = None
        self._backing_off = 0
        self._ended_seconds = 0.0
        self._probing = asyncio.Lock()
        self._outage_ends_at = -math.inf  # Of the latest outage. It is infinite while that lasts.
        self._has_warned = False
        notify_after_fork(self)

    def after_fork(self) -> None:
        self.error = self.error or GraphJinError("this run belongs to the parent process; start another after fork")
        self.events, self.tasks, self.slots = SimpleQueue(), set(), set()

    @property
    def unfinished(self) -> int:
        return 0 if self.error else len(self._fresh) + len(self.tasks)

    @property
    def is_starting_more(self) -> bool:
        return self._next_in_line is not None and self._may_start(is_fresh=True) and self._worlds.has_free_world()

    @property
    def is_without_a_world(self) -> bool:
        """Whether nothing can reach its user until a server grants it a world."""
        is_playing = any(slot.attempt.episode_id for slot in self.slots)
        return self.unfinished > 0 and not is_playing and self.events.empty()

    @property
    def _is_in_an_outage(self) -> bool:
        return self._outage_ends_at == math.inf

    @property
    def _worlds(self) -> Worlds:
        return self.scheduler.worlds

    def world_seconds(self) -> float:
        return self._ended_seconds + sum(slot.attempt.seconds for slot in self.slots)

    def open(self) -> None:
        self._worlds.register(self)
        if self.scheduler.is_closed:
            self.stop(runner_closed())

    def submit(self, jobs: list[Job]) -> None:
        if not self.error:
            self._fresh.extend(jobs)
            self._line_up_next()

    def resume(self, version: int | None) -> None:
        if not self.error:
            self.gate.open(version)
            self.events.put(self)
            self._worlds.dispatch()

    def make_way(self) -> None:
        """Give up the worlds that it holds while it is paused. Their episodes are played again afterwards."""
        for slot in self.slots if self.gate.is_closed else ():
            slot.interrupt(GraphJinError("another run needed its world", code=_HELD, kind=FailureKind.CANCELLED))

    def stop(self, error: GraphJinError | Bug) -> None:
        """Start nothing more, and begin to free its worlds. The first error is the one that counts."""
        if not self.error:
            self.error = error
            self._fresh.clear()
            for task in self.tasks:
                task.cancel()
            self.events.put(self)

    def _line_up_next(self) -> None:
        """One job at a time waits for its first world, so that 100,000 queued jobs are not each a task."""
        if self._fresh and self._next_in_line is None:
            self._next_in_line = self._fresh.popleft()
            task = spawn(self._deliver(self._next_in_line))
            self.tasks.add(task)
            task.add_done_callback(self.tasks.discard)

    def _may_start(self, *, is_fresh: bool) -> bool:
        if self.gate.is_closed or self.scheduler.running >= self.scheduler.concurrency:
            return False
        return not (is_fresh and self._is_everything_failing())

    def _is_everything_failing(self) -> bool:
        """Fresh work waits then, or the whole queue would fail before the jobs that have begun show why."""
        scheduler = self.scheduler
        if self._is_in_an_outage or self._backing_off >= max(1, scheduler.limit):
            return True
        others_have_begun = scheduler.running > 0 or len(self.tasks) > 1
        return others_have_begun and scheduler.evidence.streak.total() >= scheduler.hopeless_streak

    async def _deliver(self, job: Job) -> None:
        try:
            episode = await self._own(job)
        except Exception as error:
            self.stop(error if isinstance(error, (GraphJinError, Bug)) else Bug(error))
            return
        self.tasks.discard(asyncio.current_task())
        self.scheduler.ended[episode.graded] += 1
        self._ended_seconds += episode.latency_ms / 1000
        self.events.put((job, episode))
        if episode.error:
            self.scheduler.stop_if_hopeless(episode.error)

    async def _own(self, job: Job) -> Episode:
        """Play a job until it has a grade, or a suspect, or has used up its retries."""
        retried: list[Failure] = []
        faults: list[tuple[float, Failure]] = []  # Each with the start of its attempt. A hold's are left out.
        avoid = None
        while True:
            episode, slot = await self._attempt(job, avoid, tries=len(retried))
            if (fault := episode.error) is None:
                break
            if _was_ended_by_a_hold(slot):
                fault = self._blame_the_hold(slot, fault)
            elif fault.suspect:
                episode = dataclasses.replace(episode, reward=self.scheduler.suspect_reward)
                break
            else:
                faults.append((slot.since, fault))
                if not await self._should_retry(faults):
                    break
            log.info("retrying %s as a new episode after %s", job.task.slug or job.task.task_id, fault)
            retried.append(fault)
            self.scheduler.retried[fault.kind.value] += 1
            avoid = None if fault.kind in POLICY_KINDS else slot.server
            await self._back_off(len(faults) - self._count_in_outages(faults))
        return dataclasses.replace(episode, retried=retried) if retried else episode

    async def _attempt(self, job: Job, avoid: Server | None, tries: int = 0) -> tuple[Episode, Slot]:
        """Play one episode. An error that must stop the run is raised."""
        scheduler, is_fresh = self.scheduler, job is self._next_in_line
        attempt = Attempt(job.task, job.repeat, reward_profile=scheduler.reward_profile, call=self._call)
        attempt.name = job.name and f"{job.name}, try {tries}"
        slot = Slot(attempt, scheduler, self._patience, avoid, lambda: self._may_start(is_fresh=is_fresh))
        try:
            async with self._worlds.lend(slot):
                self.slots.add(slot)
                if is_fresh:
                    self._next_in_line = None
                    self._line_up_next()
                with self.gate.guarding(attempt):
                    await slot.play(lambda endpoint: scheduler.play(endpoint, attempt), scheduler.episode_timeout)
        finally:
            self.slots.discard(slot)
        if slot.final_error:
            raise slot.final_error
        if isinstance(slot.outcome, Episode):
            episode = slot.outcome
        else:
            episode = attempt.stamp(Episode(mode=scheduler.mode, done=False, error=slot.error))
        if not _was_ended_by_a_hold(slot):
            scheduler.evidence.add(job.task, episode, slot.since)
        return episode, slot

    def _blame_the_hold(self, slot: Slot, fault: Failure) -> Failure:
        if fault.kind in (FailureKind.TRANSPORT_ERROR, FailureKind.EPISODE_GONE) and not self._has_warned:
            self._has_warned = True
            log.warning(
                "open episodes were held back for %.3g s, and the server ends an episode after about 300 s. Those "
                "that ran out of time are played again. Use staleness=0, or make the steps shorter",
                slot.attempt.seconds_held,
            )
        return failure(FailureKind.POLICY_UNAVAILABLE, f"it was held back for the trainer, and {fault}")

    async def _back_off(self, faults: int) -> None:
        self._backing_off += 1
        try:
            await asyncio.sleep(backoff(max(1, faults)))
        finally:
            self._backing_off -= 1

    def _count_in_outages(self, faults: list[tuple[float, Failure]]) -> int:
        return sum(started < self._outage_ends_at for started, _ in faults)

    async def _should_retry(self, faults: list[tuple[float, Failure]]) -> bool:
        """Rule an outage out before a job is given up and, if others fail too, before it spends its later retries."""
        evidence, retries = self.scheduler.evidence, self.scheduler.retries
        failures = [fault for _, fault in faults]

        def has_retries() -> bool:
            return deserves_retry(failures, retries, in_outages=self._count_in_outages(faults))

        if evidence.graded and failures[-1].kind not in (FailureKind.UNREACHABLE, FailureKind.PROVIDER_REFUSED):
            charged = len(faults) - self._count_in_outages(faults)
            others_fail_too = charged == min(retries, 2) and evidence.streak.total() > 1
            if others_fail_too or self._is_in_an_outage or not has_retries():
                await self._wait_until_something_works()
        return has_retries()

    async def _wait_until_something_works(self) -> None:
        """Return once an episode that began after now has worked. If need be, probe with tasks that have before.

        A probe that fails shows an outage, and one that outlasts the patience stops the run.
        """
        evidence, since = self.scheduler.evidence, now()
        probes, avoid, has_warned = 0, None, False
        async with self._probing:
            while evidence.worked_at <= since:
                await asyncio.sleep(backoff(min(probes + 1, 4)))
                if evidence.worked_at > since:
                    break
                task = evidence.graded[probes % len(evidence.graded)]  # Any one of them may have broken since.
                episode, slot = await self._attempt(Job(-1, task, 0), avoid)
                self.scheduler.probes[episode.graded] += 1
                probes, avoid, fault = probes + 1, slot.server, episode.error
                if fault is None or fault.suspect or _was_ended_by_a_hold(slot):
                    continue
                self._outage_ends_at = math.inf
                if evidence.streak.total() < _FAULTS_IN_AN_OUTAGE:
                    continue
                if now() - max(since, self.gate.opened_at) >= self._patience:
                    message = f"an outage has outlasted patience={self._patience:g} s, last {fault}"
                    raise GraphJinError(f"nothing can be graded: {message}", kind=fault.kind)
                if not has_warned:
                    has_warned = True
                    log.warning("even tasks that worked are failing, so waiting up to %g s: %s", self._patience, fault)
            if self._is_in_an_outage:
                self._outage_ends_at = now()
                self._worlds.dispatch()


def _was_ended_by_a_hold(slot: Slot) -> bool:
    if isinstance(slot.outcome, GraphJinError) and slot.outcome.code == _HELD:
        return True
    return slot.error is not None and slot.error.kind in _ENDED_BY_A_HOLD and slot.attempt.seconds_held > _HELD_SECONDS


def runner_closed() -> GraphJinError:
    return GraphJinError("the runner was closed", kind=FailureKind.CANCELLED)
