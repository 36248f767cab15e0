"""Plays the jobs of one run, with retries, and waits out outages.

A job ends with a grade or a suspect, or when its retries are used up. A fault is charged to a job only if something
else is seen to work. Only the loop's thread runs this code.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import itertools
import logging
import math
from collections import deque
from collections.abc import Callable, Iterator
from queue import SimpleQueue
from typing import Any, NamedTuple

from ...errors import FailureKind, GraphJinError
from ..concurrency.cancel import backoff
from ..concurrency.loop import now, spawn
from ..concurrency.threads import notify_after_fork
from ..episodes.attempt import Attempt
from ..types.episode import Episode, ended_by
from ..types.failures import NEEDS_A_WITNESS, POLICY_KINDS, Failure, failure
from ..types.values import Task
from .faults import deserves_retry, shows_the_model_works
from .gate import CallGate
from .scheduler import Scheduler
from .servers import Server
from .slot import SERVER_LIMIT_SECONDS, Bug, Slot
from .witnesses import Doubt
from .worlds import Worlds

log = logging.getLogger(__name__)

_MADE_WAY = "made_way"  # The `code` of the error with which a paused run's attempts make way for another run.
_PAUSE_SECONDS = 0.1  # After a shorter pause, a fault costs a retry as any other does.
_FAULTS_OF_A_PAUSE = (FailureKind.EPISODE_GONE, FailureKind.POLICY_UNAVAILABLE)
_PROBES_FOR_A_WITNESS = 3  # A probe can itself be a suspect.
_PROBES_BEFORE_GIVING_UP = 8
_FAULTS_IN_AN_OUTAGE = 4  # Fewer in a row, with the probes among them, are a blip and get no warning.


class Job(NamedTuple):
    """One wanted episode. It takes one attempt, and another after each fault."""

    ticket: int
    task: Task
    repeat: int
    name: str = ""  # Of its group, if the user gave it one.


class Dispatcher:
    """The jobs of one WorkQueue. Its methods run on the loop, and its user's thread reads `events`.

    `call(attempt, policy, argument)` runs a policy or an agent, on the attempt's thread.
    """

    def __init__(self, scheduler: Scheduler, gate: CallGate, patience: float, call: Callable[..., Any]) -> None:
        self.scheduler, self.gate = scheduler, gate
        self.events: SimpleQueue[object] = SimpleQueue()  # Each (job, episode) that has ended. Anything else wakes.
        self.is_for_training = False
        self.error: GraphJinError | Bug | None = None
        self.tasks: set[asyncio.Task[None]] = set()
        self.slots: set[Slot] = set()
        self.paused_by: int | None = None  # The id of the thread that paused this run.
        self._patience, self._call = patience, call
        self._fresh: deque[Job] = deque()
        self._next_in_line: Job | None = None
        self._between_attempts = 0  # The jobs that are backing off, or waiting for a witness.
        self._ended_seconds = 0.0
        self._probing = asyncio.Lock()
        self._probe_failed_at = -math.inf
        self._outage_ends_at = -math.inf  # Of the latest outage. It is infinite while that lasts.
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
            self.scheduler.recent.learn_of(job.task for job in jobs[:1])
            self._fresh.extend(jobs)
            self._line_up_next()

    def resume(self, version: int | None) -> None:
        if not self.error:
            self.gate.open(version)
            self.events.put(self)
            self._worlds.dispatch()

    def make_way(self, slots: list[Slot]) -> None:
        """Give up these worlds, which it holds while it is paused. Their episodes are played again afterwards."""
        for slot in slots if self.gate.is_closed else ():
            slot.interrupt(GraphJinError("another run needed its world", code=_MADE_WAY, kind=FailureKind.CANCELLED))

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
        if self._is_in_an_outage or self._between_attempts >= max(1, scheduler.limit):
            return True
        others_have_begun = scheduler.running > 0 or len(self.tasks) > 1
        return others_have_begun and scheduler.recent.streak.total() >= scheduler.hopeless_streak

    async def _deliver(self, job: Job) -> None:
        try:
            episode = await self._play_with_retries(job)
            is_hopeless = episode.error is not None and await self._is_hopeless(episode.error)
        except Exception as error:
            self.stop(error if isinstance(error, (GraphJinError, Bug)) else Bug(error))
            return
        self.tasks.discard(asyncio.current_task())
        self.scheduler.ended[episode.graded] += 1
        self._ended_seconds += episode.latency_ms / 1000
        self.events.put((job, episode))
        if episode.error and is_hopeless:
            reason = self.scheduler.give_up(episode.error)
            for run in runs_of(self.scheduler):
                run.stop(reason)

    async def _is_hopeless(self, last: Failure) -> bool:
        """Before the runs are given up, try a few other tasks: those that came first may be the only broken ones."""
        scheduler = self.scheduler
        for _ in range(0 if last.kind is FailureKind.PROVIDER_REFUSED else _PROBES_BEFORE_GIVING_UP):
            if scheduler.is_hopeless(last) and scheduler.recent.has_untried_task:
                await self._probe()
        return scheduler.is_hopeless(last)

    async def _play_with_retries(self, job: Job) -> Episode:
        """Play a job until it has a grade, or a suspect, or has used up its retries."""
        retried: list[Failure] = []
        faults: list[tuple[float, Failure]] = []  # Each with the start of its attempt. A pause's are left out.
        avoid, rate_limits = None, 0
        for tries in itertools.count():
            episode, slot = await self._attempt(job, tries, avoid=avoid)
            if episode.error and _was_ended_by_a_pause(slot):
                fault = self._blame_the_pause(slot, episode.error)
            else:
                episode = await self._judged(episode, slot)
                self.scheduler.recent.add(job.task, episode, slot.since)
                if episode.error is None or episode.error.suspect:
                    break
                faults.append((slot.since, fault := episode.error))
                if not await self._should_retry(faults):
                    break
            log.info("retrying %s as a new episode after %s", job.task.slug or job.task.task_id, fault)
            retried += [*episode.retried, fault]
            rate_limits += episode.rate_limits
            self.scheduler.retried[fault.kind.value] += 1
            avoid = None if fault.kind in POLICY_KINDS else slot.server
            with self._waiting():
                await asyncio.sleep(backoff(max(1, len(faults) - self._count_in_outages(faults))))
        if not retried:
            return episode
        return dataclasses.replace(
            episode, retried=retried + episode.retried, rate_limits=rate_limits + episode.rate_limits
        )

    async def _attempt(
        self, job: Job, tries: int = 0, *, avoid: Server | None = None, prefer: Server | None = None
    ) -> tuple[Episode, Slot]:
        """Play one episode. An error that must stop the run is raised."""
        scheduler, is_fresh = self.scheduler, job is self._next_in_line
        attempt = Attempt(job.task, job.repeat, reward_profile=scheduler.reward_profile, call=self._call)
        attempt.name, attempt.suspect_reward = job.name and f"{job.name}, try {tries}", scheduler.suspect_reward
        attempt.is_for_training = self.is_for_training
        slot = Slot(attempt, scheduler, self._patience, avoid, lambda: self._may_start(is_fresh=is_fresh))
        slot.prefer, slot.gate = prefer, self.gate
        try:
            async with self._worlds.lend(slot):
                self.slots.add(slot)
                load_at_start = scheduler.running
                if is_fresh:
                    self._next_in_line = None
                    self._line_up_next()
                with self.gate.guarding(attempt):
                    await slot.play(lambda endpoint: scheduler.play(endpoint, attempt), scheduler.episode_timeout)
                slot.load = max(load_at_start, scheduler.running)
        finally:
            self.slots.discard(slot)
        if slot.final_error:
            raise slot.final_error
        if isinstance(slot.outcome, Episode):
            episode = slot.outcome
        else:
            episode = attempt.stamp(Episode(mode=scheduler.mode, done=False, error=slot.error))
        scheduler.recent.note_task(job.task, episode)
        scheduler.witnesses.add(slot, is_graded=shows_the_model_works(episode), load=scheduler.running + 1)
        return episode, slot

    async def _probe(self, *, avoid: Server | None = None, prefer: Server | None = None) -> tuple[Slot, Failure | None]:
        """Play an episode that nobody asked for, to see whether anything works. Return its fault, if it has one."""
        scheduler, task = self.scheduler, self.scheduler.recent.task_to_probe
        episode, slot = await self._attempt(Job(-1, task, 0), avoid=avoid, prefer=prefer)
        scheduler.probes[episode.graded] += 1
        if _was_ended_by_a_pause(slot):
            return slot, None
        scheduler.recent.add(task, episode, slot.since)
        if episode.error is None or episode.error.suspect:
            return slot, None
        scheduler.witnesses.failing.add(slot.server)
        self._probe_failed_at = now()
        return slot, episode.error

    async def _judged(self, episode: Episode, slot: Slot) -> Episode:
        """An ending that needs a witness becomes a suspect if there is one, and otherwise stays a fault."""
        if (error := episode.error) is None or error.kind not in NEEDS_A_WITNESS:
            return episode
        scheduler, witnesses = self.scheduler, self.scheduler.witnesses
        timeout = scheduler.episode_timeout if error.kind is FailureKind.EPISODE_TIMEOUT else None
        limit, was_failing = timeout or SERVER_LIMIT_SECONDS, slot.server in witnesses.failing
        with self._waiting():
            await self._find_a_witness(slot, limit)
        doubt = witnesses.doubt_about(slot, limit) or (Doubt.FAILING if was_failing else None)
        if doubt is Doubt.OVERLOADED:
            scheduler.warn_once(
                "episodes run out of time because the model's server is overloaded, so they get no reward and are "
                "played again. The typical episode should take under half of the %g s allowed: lower `concurrency`",
                limit,
            )
        elif doubt is Doubt.STOOD_STILL or (doubt is Doubt.FAILING and scheduler.recent.has_graded):
            self._outage_ends_at = max(self._outage_ends_at, now())  # So it costs no retry.
        message = f"{error.message}; {doubt.value}" if doubt else error.message
        return ended_by(episode, failure(error.kind, message, has_witness=doubt is None))

    async def _find_a_witness(self, slot: Slot, limit: float) -> None:
        """Give the episodes that are playing a moment to be graded. If none is, probe."""
        witnesses = self.scheduler.witnesses
        others = [other for run in runs_of(self.scheduler) for other in run.slots if other.server is slot.server]
        await witnesses.wait_for_grade_after(slot, others, limit / 10)
        for _ in range(_PROBES_FOR_A_WITNESS):
            if witnesses.has_grade_after(slot):
                return
            async with self._probing:
                if not witnesses.has_grade_after(slot) and self._probe_failed_at < slot.ended_at:
                    await self._probe(prefer=slot.server)

    def _blame_the_pause(self, slot: Slot, fault: Failure) -> Failure:
        if fault.kind in (FailureKind.TRANSPORT_ERROR, FailureKind.EPISODE_GONE):
            self.scheduler.warn_once(
                "open episodes were paused for %.3g s, and the server ends an episode after about 300 s. Those "
                "that ran out of time are played again. Use staleness=0, or make the steps shorter",
                slot.attempt.seconds_paused,
            )
        return failure(FailureKind.POLICY_UNAVAILABLE, f"it was paused for the trainer, and {fault}")

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[None]:
        self._between_attempts += 1
        try:
            yield
        finally:
            self._between_attempts -= 1
            asyncio.get_running_loop().call_soon(self._worlds.dispatch)

    def _count_in_outages(self, faults: list[tuple[float, Failure]]) -> int:
        return sum(started < self._outage_ends_at for started, _ in faults)

    async def _should_retry(self, faults: list[tuple[float, Failure]]) -> bool:
        """Rule an outage out before a job is given up and, if others fail too, before it spends its later retries."""
        recent, retries = self.scheduler.recent, self.scheduler.retries
        failures = [fault for _, fault in faults]

        def has_retries() -> bool:
            return deserves_retry(failures, retries, in_outages=self._count_in_outages(faults))

        if recent.has_graded and failures[-1].kind not in (FailureKind.UNREACHABLE, FailureKind.PROVIDER_REFUSED):
            charged = len(faults) - self._count_in_outages(faults)
            others_fail_too = charged == min(retries, 2) and recent.streak.total() > 1
            if others_fail_too or self._is_in_an_outage or not has_retries():
                await self._wait_until_something_works()
        return has_retries()

    async def _wait_until_something_works(self) -> None:
        """Return once an episode that began after now has worked. If need be, probe.

        A probe that fails shows an outage, and one that outlasts the patience stops the run.
        """
        recent, since = self.scheduler.recent, now()
        probes, avoid = 0, None
        async with self._probing:
            while recent.worked_at <= since:
                await asyncio.sleep(backoff(min(probes + 1, 4)))
                if recent.worked_at > since:
                    break
                slot, fault = await self._probe(avoid=avoid)
                probes, avoid = probes + 1, slot.server
                if fault is None:
                    continue
                self._outage_ends_at = math.inf
                if recent.streak.total() < _FAULTS_IN_AN_OUTAGE:
                    continue
                if now() - max(since, self.gate.opened_at) >= self._patience:
                    message = f"an outage has outlasted patience={self._patience:g} s, last {fault}"
                    raise GraphJinError(f"nothing can be graded: {message}", kind=fault.kind)
                if self.scheduler.warned_of_outage_at <= recent.worked_at:  # Once, however many runs it stops.
                    self.scheduler.warned_of_outage_at = now()
                    log.warning("even tasks that worked are failing, so waiting up to %g s: %s", self._patience, fault)
            if self._is_in_an_outage:
                self._outage_ends_at = now()
                self._worlds.dispatch()


def _was_ended_by_a_pause(slot: Slot) -> bool:
    if isinstance(slot.outcome, GraphJinError) and slot.outcome.code == _MADE_WAY:
        return True
    kind, attempt = slot.error and slot.error.kind, slot.attempt
    if kind is FailureKind.TRANSPORT_ERROR:  # Only if the pause took it past the limit, which is not exact.
        return attempt.own_seconds < 0.95 * SERVER_LIMIT_SECONDS <= attempt.seconds
    return kind in _FAULTS_OF_A_PAUSE and attempt.seconds_paused > _PAUSE_SECONDS


def runner_closed() -> GraphJinError:
    return GraphJinError("the runner was closed", kind=FailureKind.CANCELLED)


def runs_of(scheduler: Scheduler) -> list[Dispatcher]:
    return [
        run for run in scheduler.worlds.clients.list() if isinstance(run, Dispatcher) and run.scheduler is scheduler
    ]


def close_for_runs(scheduler: Scheduler) -> list[Dispatcher]:
    """Let the scheduler take no more runs, and return those that it has."""
    if not scheduler.is_closed:
        scheduler.worlds.leave_streak(scheduler.recent)
    scheduler.is_closed = True
    return runs_of(scheduler)


def state_of(scheduler: Scheduler) -> dict[str, Any]:
    attempts = [slot.attempt for slot in scheduler.worlds.slots if slot.holder is scheduler]
    return {
        "queued": max(0, sum(run.unfinished for run in runs_of(scheduler)) - scheduler.running),
        "running": scheduler.running,
        "episodes": [
            {"task_id": one.task.task_id, "slug": one.task.slug, "seconds": one.seconds, "waiting_for": one.waiting_for}
            for one in sorted(attempts, key=lambda one: -one.seconds)
        ],
        "graded": scheduler.ended[True],
        "ungraded": scheduler.ended[False],
        "retries": scheduler.retried.total(),
        "retries_by_kind": dict(scheduler.retried),
        "probes": scheduler.probes.total(),
        "failed_probes": scheduler.probes[False],
        "servers": [
            {"url": server.endpoint.url, "healthy": server.up, "pool": server.pool, "in_use": server.in_use}
            for server in scheduler.worlds.servers
        ],
    }
