"""A runner's settings and totals, and one run's work. `Run._own` is the life of one wanted episode."""

from __future__ import annotations

import asyncio
import dataclasses
import itertools
import logging
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any, NamedTuple

from .._model._episode import Episode
from .._model._values import Failure, Task, failure
from .._net._cancel import backoff
from .._net._fork import notify_after_fork
from .._net._loop import now, spawn
from .._protocol._endpoint import Endpoint
from ..errors import FailureKind, GraphJinError
from ._attempt import Attempt
from ._faults import POLICY_KINDS, Evidence, deserves_retry
from ._gate import Gate
from ._servers import Server
from ._slot import Bug, Slot
from ._worlds import Worlds

log = logging.getLogger(__name__)

Play = Callable[[Endpoint, Attempt], Episode]  # Plays one episode on the given server.

_HELD = "held"  # The `code` of the error with which a paused run's attempts make way for another run.
_HELD_SECONDS = 0.1  # A shorter hold does not excuse an episode that runs out of time.
_ENDED_BY_A_HOLD = (FailureKind.TRANSPORT_ERROR, FailureKind.EPISODE_GONE, FailureKind.POLICY_UNAVAILABLE)
_FAULTS_IN_AN_OUTAGE = 4  # Fewer in a row, with the probes among them, are a blip.


class Job(NamedTuple):
    """One wanted episode. It takes one attempt, and another after each fault."""

    ticket: int
    task: Task
    repeat: int


@dataclass(eq=False)
class Scheduler:
    """What the runs of one runner share."""

    worlds: Worlds
    play: Play
    mode: str
    retries: int
    concurrency: int
    reward_profile: str | None
    episode_timeout: float | None
    suspect_reward: float | None
    evidence: Evidence
    is_closed: bool = False
    ended: Counter[bool] = field(default_factory=Counter)  # By whether it was graded.
    retried: Counter[str] = field(default_factory=Counter)
    probes: Counter[bool] = field(default_factory=Counter)  # By whether it was graded.

    @property
    def limit(self) -> int:
        """How many attempts may run now."""
        return min(self.worlds.capacity, self.concurrency)

    def runs(self) -> list[Run]:
        return [run for run in self.worlds.clients.list() if isinstance(run, Run) and run.scheduler is self]

    def close(self) -> list[Run]:
        """Take no more runs, and return those that there are."""
        if not self.is_closed:
            self.is_closed = True
            self.worlds.hand_over_streak(self.evidence.streak)
        return self.runs()

    def state(self) -> dict[str, Any]:
        running = self.worlds.held_by(self)
        return {
            "queued": max(0, sum(run.unfinished for run in self.runs()) - running),
            "running": running,
            "graded": self.ended[True],
            "ungraded": self.ended[False],
            "retries": self.retried.total(),
            "retries_by_kind": dict(self.retried),
            "probes": self.probes.total(),
            "failed_probes": self.probes[False],
            "servers": [
                {"url": server.endpoint.url, "healthy": server.up, "pool": server.pool, "in_use": server.in_use}
                for server in self.worlds.servers
            ],
        }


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
        """While everything is failing, fresh work waits. Or the whole queue would fail while the retries back off."""
        scheduler = self.scheduler
        is_failing = self._backing_off >= max(1, scheduler.limit) or self._is_waiting_out_an_outage
        has_room = self._worlds.held_by(scheduler) < scheduler.concurrency
        return has_room and not self.gate.is_closed and not (is_fresh and is_failing)

    @property
    def _is_waiting_out_an_outage(self) -> bool:
        return self.scheduler.evidence.outage_since is not None and self._probing.locked()

    async def _deliver(self, job: Job) -> None:
        scheduler = self.scheduler
        try:
            episode = await self._own(job)
        except Exception as error:
            self.stop(error if isinstance(error, (GraphJinError, Bug)) else Bug(error))
            return
        self.tasks.discard(asyncio.current_task())
        scheduler.ended[episode.graded] += 1
        self._ended_seconds += episode.latency_ms / 1000
        self.events.put((job, episode))
        worlds = min(self._worlds.full_capacity, scheduler.concurrency)
        if episode.error and (reason := scheduler.evidence.reason_to_stop(episode.error, worlds)):
            self.stop(reason)

    async def _own(self, job: Job) -> Episode:
        """Play a job until it has a grade, or a suspect, or has used up its retries."""
        retried: list[Failure] = []
        charged: list[Failure] = []  # Those that count against the retries.
        first_charged_at, avoid = now(), None
        while True:
            episode, server = await self._attempt(job, avoid)
            if not (fault := episode.error) or fault.suspect:
                break
            if fault.kind is not FailureKind.CANCELLED:  # That one was our own hold's doing, and costs nothing.
                first_charged_at = first_charged_at if charged else now()
                charged.append(fault)
                if self._may_be_an_outage(charged):
                    await self._wait_until_something_works()
                if self.scheduler.evidence.outage_ended_at > first_charged_at:
                    charged.clear()
                elif not deserves_retry(charged, self.scheduler.retries):
                    break
            else:
                fault = failure(
                    FailureKind.POLICY_UNAVAILABLE, f"it was held back for the trainer, and {fault.message}"
                )
            log.info("retrying %s as a new episode after %s", job.task.slug or job.task.task_id, fault)
            retried.append(fault)
            self.scheduler.retried[fault.kind.value] += 1
            avoid = None if fault.kind in POLICY_KINDS else server
            await self._back_off(len(charged))
        if not (episode.error or retried):
            return episode
        reward = self.scheduler.suspect_reward if episode.error and episode.error.suspect else episode.reward
        return dataclasses.replace(episode, retried=retried, reward=reward)

    async def _attempt(self, job: Job, avoid: Server | None) -> tuple[Episode, Server | None]:
        """One episode, and the server that it was on. An error that must stop the run is raised."""
        scheduler, is_fresh = self.scheduler, job is self._next_in_line
        attempt = Attempt(job.task, job.repeat, reward_profile=scheduler.reward_profile, call=self._call)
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
        if isinstance(episode := slot.outcome, Exception):
            if slot.is_final:
                raise episode
            episode = attempt.stamp(Episode(mode=scheduler.mode, done=False, error=slot.error))
        if self._was_ended_by_a_hold(slot):
            return dataclasses.replace(episode, error=failure(FailureKind.CANCELLED, str(episode.error))), None
        scheduler.evidence.add(job.task, episode, slot.since, now())
        return episode, slot.server

    def _was_ended_by_a_hold(self, slot: Slot) -> bool:
        if isinstance(slot.outcome, GraphJinError) and slot.outcome.code == _HELD:
            return True
        if not (slot.error and slot.error.kind in _ENDED_BY_A_HOLD and slot.attempt.seconds_held > _HELD_SECONDS):
            return False
        if slot.error.kind not in POLICY_KINDS and not self._has_warned:
            self._has_warned = True
            log.warning(
                "open episodes were held back for %.3g s, and the server ends an episode after about 300 s. Those "
                "that ran out of time are played again. Use staleness=0, or make the steps shorter",
                slot.attempt.seconds_held,
            )
        return True

    async def _back_off(self, faults: int) -> None:
        self._backing_off += 1
        try:
            await asyncio.sleep(backoff(max(1, faults)))
        finally:
            self._backing_off -= 1

    def _may_be_an_outage(self, charged: list[Failure]) -> bool:
        """We ask before a job is given up and, if others are failing too, before it spends its later retries."""
        evidence, retries = self.scheduler.evidence, self.scheduler.retries
        if not evidence.has_graded or charged[-1].kind in (FailureKind.UNREACHABLE, FailureKind.PROVIDER_REFUSED):
            return False
        others_fail_too = len(charged) == min(retries, 2) and evidence.streak.total() > 1
        return others_fail_too or evidence.outage_since is not None or not deserves_retry(charged, retries)

    async def _wait_until_something_works(self) -> None:
        """Return once an episode that began after now has worked. If need be, probe with a task that has before.

        Probes that keep failing are an outage, and one that outlasts the patience stops the run.
        """
        evidence, since, avoid = self.scheduler.evidence, now(), None
        async with self._probing:
            for probes in itertools.count(1):
                if evidence.worked_at < since:
                    await asyncio.sleep(backoff(min(probes, 4)))
                if evidence.worked_at >= since:
                    break
                episode, avoid = await self._attempt(Job(-1, evidence.task_that_has_worked(), 0), avoid)
                self.scheduler.probes[episode.graded] += 1
                if episode.error and evidence.streak.total() >= _FAULTS_IN_AN_OUTAGE:
                    self._note_outage(episode.error, max(since, self.gate.opened_at))
        self._worlds.dispatch()

    def _note_outage(self, fault: Failure, since: float) -> None:
        if now() - since >= self._patience:
            message = f"nothing can be graded: an outage has outlasted patience={self._patience:g} s, last {fault}"
            raise GraphJinError(message, kind=fault.kind)
        if self.scheduler.evidence.outage_since is None:
            self.scheduler.evidence.outage_since = now()
            log.warning("even tasks that worked are failing, so waiting up to %g s: %s", self._patience, fault)


def runner_closed() -> GraphJinError:
    return GraphJinError("the runner was closed", kind=FailureKind.CANCELLED)
