"""Runs attempts on a pool's worlds: retries, timeouts and cancelling. It knows no drive mode.

Each running attempt has a daemon thread to itself, so a policy that hangs costs one thread and blocks no exit.
"""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import sys
import time
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

from .._model._checks import require_count, require_finite, require_seconds
from .._model._episode import Episode, usage
from .._model._values import Failure, Task, failure
from .._net._cancel import backoff, current_scope
from .._net._threads import Timer, in_background, later, start_thread, uninterrupted
from .._protocol._endpoint import Endpoint
from .._protocol._hold import GRACE_SECONDS
from ..errors import FailureKind, GraphJinError
from ._attempt import Attempt
from ._faults import Streak, deserves_retry, is_final
from ._worlds import DRAIN_SECONDS, NO_THREAD, Slot, Worlds

log = logging.getLogger(__name__)

# Plays one episode on the given server.
Play = Callable[[Endpoint, Attempt], Episode]


class Client(Protocol):
    """Whoever submitted a job. The scheduler changes both fields under the pool's lock."""

    finished: deque[tuple[Job, Episode]]
    error: BaseException | None

    def call(self, attempt: Attempt, policy: Any, argument: Any) -> Any:
        """Run a policy or an agent for one of its attempts."""


@dataclass(eq=False)
class Job:
    """One wanted episode. It takes one attempt, and another after each fault."""

    client: Client
    ticket: int
    task: Task
    repeat: int
    retried: list[Failure] = field(default_factory=list)


@dataclass(eq=False)
class _Running:
    job: Job
    slot: Slot
    timer: Timer | None = None
    claimed: bool = False  # by the one thread that will settle it


class Bug(Exception):
    """Carries an exception from the user's code to the thread that called us, where it is raised unchanged."""

    def __init__(self, exception: BaseException) -> None:
        self.exception = exception


class Scheduler:
    def __init__(
        self,
        worlds: Worlds,
        play: Play,
        mode: str,
        *,
        retries: int,
        concurrency: int | None = None,
        reward_profile: str | None = None,
        episode_timeout: float | None = None,
        suspect_reward: float | None = None,
    ) -> None:
        self.worlds, self.mode, self._play = worlds, mode, play
        self.reward_profile = reward_profile or worlds.reward_profile
        self.episode_timeout = None if episode_timeout is None else require_seconds("episode_timeout", episode_timeout)
        self._retries = require_count("retries", retries, least=0)
        self._concurrency = sys.maxsize if concurrency is None else require_count("concurrency", concurrency)
        self._suspect_reward = None if suspect_reward is None else require_finite("suspect_reward", suspect_reward)
        self._fresh: deque[Job] = deque()
        self._again: deque[Job] = deque()
        self._backing_off: set[Job] = set()
        self._running: dict[Attempt, _Running] = {}
        self._free_worker: list[Attempt] | None = None  # empty while a worker that has just finished looks for more
        self._clients: weakref.WeakSet[Client] = weakref.WeakSet()
        self._streak, worlds.last_streak = worlds.last_streak or Streak(), None
        self._ended: Counter[bool] = Counter()  # by whether it was graded
        self._retried: Counter[str] = Counter()
        self._drain_until = 0.0
        self._closed = False

    @property
    def limit(self) -> int:
        """How many attempts may run now."""
        return min(self.worlds.capacity, self._concurrency)

    def submit(self, client: Client, jobs: Iterable[Job] = ()) -> None:
        """Queue these jobs. From now on the client is stopped when the scheduler or its pool is."""
        with self.worlds.changed:
            if self._closed:
                self.stop(client, _closed_error())
            if client.error is None:
                self._clients.add(client)
                self._fresh.extend(jobs)
                self.worlds.enqueue(self)
                self._withdraw_if_idle()

    def attempts(self, client: Client | None = None) -> list[Attempt]:
        return [attempt for attempt, running in self._running.items() if client in (None, running.job.client)]

    def stop(self, client: Client, error: BaseException) -> None:
        """Start nothing more for a client, and begin to free its worlds. The first error is the one that counts."""
        with self.worlds.changed:
            if client.error is None:
                client.error, self._drain_until = error, time.monotonic() + DRAIN_SECONDS
            self._fresh = deque(job for job in self._fresh if job.client is not client)
            self._again = deque(job for job in self._again if job.client is not client)
            self._backing_off = {job for job in self._backing_off if job.client is not client}
            self._withdraw_if_idle()
            abandoned = [attempt for attempt in self.attempts(client) if not self._running[attempt].claimed]
            self.worlds.changed.notify_all()
        for attempt in abandoned:
            self._interrupt(attempt, GraphJinError("the run stopped", kind=FailureKind.CANCELLED))

    def finish(self, client: Client | None = None) -> None:
        """Stop one client, or else all for good, and wait for the worlds to go back. A second Ctrl-C waits too."""
        with uninterrupted() if self._running else contextlib.nullcontext():
            if client is None:
                if not self._closed:
                    self._closed, self.worlds.last_streak = True, self._streak
                self.abort(_closed_error())
            else:
                self.stop(client, GraphJinError("the run was cancelled", kind=FailureKind.CANCELLED))
            with self.worlds.changed:
                self.worlds.changed.wait_for(lambda: not self.attempts(client), self._drain_until - time.monotonic())

    def state(self) -> dict[str, Any]:
        with self.worlds.changed:
            return {
                "queued": len(self._fresh) + len(self._again) + len(self._backing_off),
                "running": len(self._running),
                "graded": self._ended[True],
                "ungraded": self._ended[False],
                "retries": self._retried.total(),
                "retries_by_kind": dict(self._retried),
                "servers": [
                    {"url": server.endpoint.url, "healthy": server.up, "pool": server.pool, "in_use": server.in_use}
                    for server in self.worlds.servers
                ],
            }

    def take(self) -> bool:
        if len(self._running) >= self._concurrency:
            return False
        # When everything is failing, fresh work waits, or the whole queue would fail while the retries back off.
        started = self._start(self._again) or (len(self._backing_off) < self.limit and self._start(self._fresh))
        self._withdraw_if_idle()
        return started

    def abort(self, error: GraphJinError) -> None:
        with self.worlds.changed:
            clients = list(self._clients)
        for client in clients:
            self.stop(client, error)

    def disown(self) -> None:
        self._running = {}
        self.abort(GraphJinError("this run belongs to the parent process; start another after fork"))

    def _withdraw_if_idle(self) -> None:
        if not (self._again or self._fresh):
            self.worlds.withdraw(self)

    def _start(self, queue: deque[Job]) -> bool:
        if not queue:
            return False
        job = queue[0]
        attempt = Attempt(
            job.task, job.repeat, reward_profile=self.reward_profile, call=job.client.call, on_begin=self._start_clock
        )
        slot = self.worlds.claim(self, lambda _, why: self._interrupt(attempt, why), for_retry=queue is self._again)
        if not slot:
            return False
        self._running[attempt] = _Running(queue.popleft(), slot)
        if self._free_worker == []:  # which saves a new thread
            self._free_worker.append(attempt)
        elif not start_thread(partial(self._work, attempt)):
            queue.appendleft(self._running.pop(attempt).job)
            self.worlds.release(slot)
            if self.worlds.shrink(NO_THREAD):
                later(0.1, self.worlds.dispatch)
            else:
                self.abort(GraphJinError(NO_THREAD))
            return False
        return True

    def _work(self, attempt: Attempt) -> None:
        while running := self._running.get(attempt):
            current_scope.set(attempt.scope)
            outcome: Episode | BaseException
            try:
                outcome = self._play(running.slot.server.endpoint, attempt)
            except BaseException as error:
                outcome = error if isinstance(error, GraphJinError) and error is not attempt.bug else Bug(error)
            current_scope.set(None)
            attempt.unwound.set()
            if not self._claim(attempt):
                return
            outcome = self._checked(running, outcome)
            with self.worlds.changed:
                self._settle(attempt, outcome)
                self._free_worker = []
                self.worlds.dispatch()
                handed, self._free_worker = self._free_worker, None
            if not handed:
                return
            [attempt] = handed

    def _start_clock(self, attempt: Attempt) -> None:
        def expire() -> None:
            kind, message = FailureKind.EPISODE_TIMEOUT, f"the episode took more than {self.episode_timeout:g} s"
            if wait := attempt.scope.blameless_wait:
                kind, message = FailureKind.POLICY_UNAVAILABLE, f"{message}, while {wait}"
            self._interrupt(attempt, GraphJinError(message, kind=kind))

        if self.episode_timeout is not None and (running := self._running.get(attempt)):
            running.timer = later(self.episode_timeout, expire)

    def _interrupt(self, attempt: Attempt, reason: GraphJinError) -> None:
        """End an attempt from outside, without waiting for a policy call that may never return."""

        def end() -> None:
            if running := self._claim(attempt):
                attempt.scope.cancel()
                if attempt.began is None:  # it may be getting a world just now, and only its own thread learns which
                    attempt.unwound.wait(GRACE_SECONDS)
                self._settle(attempt, self._checked(running, reason))
                self.worlds.dispatch()

        in_background(end)

    def _claim(self, attempt: Attempt) -> _Running | None:
        """The attempt's record, if the caller is the first to end it, and so the one to settle it."""
        with self.worlds.changed:
            running = self._running.get(attempt)
            if running is None or running.claimed:
                return None
            running.claimed = True
            return running

    def _checked(self, running: _Running, outcome: Episode | BaseException) -> Episode | BaseException:
        """The outcome, or a fault in its place if its server cannot be trusted."""
        if running.job.client.error is not None or not isinstance(outcome, (Episode, GraphJinError)):
            return outcome
        return self.worlds.distrust(running.slot, outcome.error if isinstance(outcome, Episode) else outcome) or outcome

    def _settle(self, attempt: Attempt, outcome: Episode | BaseException) -> None:
        with self.worlds.changed:
            running = self._running.pop(attempt)
            job, slot = running.job, running.slot
            self.worlds.release(slot)
            if running.timer:
                running.timer.cancel()
            if job.client.error is not None:
                return
            if isinstance(outcome, Episode):
                self.worlds.judge(slot, outcome.error)
                self._deliver(job, outcome)
            elif isinstance(outcome, GraphJinError) and not is_final(outcome, server_has_worked=slot.server.has_worked):
                error = failure(outcome.kind, str(outcome))
                self.worlds.judge(slot, error, outcome.code)
                self._deliver(job, attempt.ungraded(self.mode, error))
            else:
                self.stop(job.client, outcome)

    def _deliver(self, job: Job, episode: Episode) -> None:
        """Hand an episode to its client, or send its job round again."""
        error = episode.error
        if not _refused_unasked(episode):
            self._streak.add(job.task, error)
        if error and not error.suspect and deserves_retry(error, job.retried, self._retries):
            self._retry(job, error)
            return
        if error or job.retried:
            reward = self._suspect_reward if error and error.suspect else episode.reward
            episode = dataclasses.replace(episode, retried=job.retried, reward=reward)
        self._ended[episode.graded] += 1
        job.client.finished.append((job, episode))
        if error and (reason := self._streak.verdict(error, min(self.worlds.full_capacity, self._concurrency))):
            self.abort(reason)

    def _retry(self, job: Job, fault: Failure) -> None:
        log.info("retrying %s as a new episode after %s", job.task.slug or job.task.task_id, fault)
        job.retried.append(fault)
        self._retried[fault.kind.value] += 1
        self._backing_off.add(job)
        later(backoff(len(job.retried)), partial(self._requeue, job))

    def _requeue(self, job: Job) -> None:
        with self.worlds.changed:
            if job in self._backing_off:
                self._backing_off.remove(job)
                self._again.append(job)
                self.worlds.enqueue(self)
            else:  # its run has stopped, and another's fresh work may have been waiting for it
                self.worlds.dispatch()


def _refused_unasked(episode: Episode) -> bool:
    """Whether a hosted server blocked the task before any model call, which says nothing about its model."""
    return episode.mode == "hosted" and episode.status == "blocked" and not usage(episode)[0]


def _closed_error() -> GraphJinError:
    return GraphJinError("the runner was closed", kind=FailureKind.CANCELLED)
