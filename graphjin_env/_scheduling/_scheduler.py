"""Runs attempts on the servers' worlds: the cap, retries, timeouts and cancelling. It knows no drive mode.

Each running attempt has a daemon thread to itself, so a policy that hangs costs one thread and blocks no exit.
There is no dispatcher thread: whoever changes the state starts what can start, under the one lock.
"""

from __future__ import annotations

import atexit
import logging
import math
import os
import threading
import time
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

from .._model._checks import require_count, require_seconds
from .._model._episode import Episode
from .._model._values import Failure, Task, failure
from .._net._cancel import backoff, current_scope, later
from .._protocol._hold import GRACE_SECONDS
from ..errors import FailureKind, GraphJinError, InvalidRequest
from ._attempt import Attempt
from ._faults import Streak, deserves_retry, is_final
from ._fleet import Fleet, Server

log = logging.getLogger(__name__)

_DRAIN_SECONDS = 1.6  # a process must be able to exit within 2 s of Ctrl-C

# Plays one episode on the given server's endpoint.
Play = Callable[[Any, Attempt], Episode]


class Client(Protocol):
    """Whoever submitted a job. The scheduler changes both fields under its lock."""

    finished: deque[tuple[Job, Episode]]
    error: BaseException | None

    def attempt(self, job: Job, on_begin: Callable[[Attempt], object]) -> Attempt: ...


@dataclass(eq=False)
class Job:
    """One wanted episode. It takes one attempt, and another after each fault."""

    client: Client
    group: int
    task: Task
    repeat: int
    retried: list[Failure] = field(default_factory=list)


@dataclass(eq=False)
class _Running:
    job: Job
    server: Server
    timer: threading.Timer | None = None
    stopping: bool = False


class Scheduler:
    def __init__(
        self,
        fleet: Fleet,
        play: Play,
        mode: str,
        *,
        concurrency: int | None,
        retries: int,
        episode_timeout: float | None = None,
        suspect_reward: float | None = None,
    ) -> None:
        retries = require_count("retries", retries, least=0)
        if concurrency is not None:
            concurrency = require_count("concurrency", concurrency)
        if episode_timeout is not None:
            episode_timeout = require_seconds("episode_timeout", episode_timeout)
        if suspect_reward is not None and not math.isfinite(suspect_reward):
            raise InvalidRequest(f"suspect_reward must be a finite number, not {suspect_reward!r}")
        self.fleet, self.mode = fleet, mode
        self.changed = threading.Condition()
        self._play, self._concurrency, self._retries = play, concurrency, retries
        self._episode_timeout, self._suspect_reward = episode_timeout, suspect_reward
        self._fresh: deque[Job] = deque()
        self._again: deque[Job] = deque()
        self._backing_off: set[Job] = set()
        self._running: dict[Attempt, _Running] = {}
        self._clients: weakref.WeakSet[Client] = weakref.WeakSet()
        self._streak = Streak()
        self._ended: Counter[bool] = Counter()  # by whether it was graded
        self._retried: Counter[str] = Counter()
        self._drain_until = 0.0
        self._closed = False

    @property
    def limit(self) -> int:
        """How many attempts may run now."""
        return min(self.fleet.capacity, self._concurrency or self.fleet.capacity)

    def submit(self, client: Client, jobs: Iterable[Job]) -> None:
        with self.changed:
            if self._closed:
                self.stop(client, _closed_error())
            if client.error is None:
                _started.setdefault(os.getpid(), weakref.WeakSet()).add(self)
                self._clients.add(client)
                self._fresh.extend(jobs)
                self._dispatch()

    def attempts(self, client: Client) -> list[Attempt]:
        return [attempt for attempt, running in self._running.items() if running.job.client is client]

    def stop(self, client: Client, error: BaseException) -> None:
        """Start nothing more for a client, and begin to free its worlds. The first error is the one that counts."""
        with self.changed:
            if client.error is not None:
                return
            client.error, self._drain_until = error, time.monotonic() + _DRAIN_SECONDS
            self._fresh = deque(job for job in self._fresh if job.client is not client)
            self._again = deque(job for job in self._again if job.client is not client)
            self._backing_off = {job for job in self._backing_off if job.client is not client}
            abandoned = self.attempts(client)
            self.changed.notify_all()
        for attempt in abandoned:
            end = partial(self._interrupt, attempt, failure(FailureKind.CANCELLED, "the run stopped"))
            try:
                threading.Thread(target=end, name="graphjin-env-stop", daemon=True).start()
            except RuntimeError:  # no new threads while the interpreter exits
                end()

    def drain(self, client: Client | None = None) -> None:
        """Wait until the worlds of a stopped client, or all worlds, have gone back."""
        with self.changed:
            self.changed.wait_for(
                lambda: not (self.attempts(client) if client else self._running), self._drain_until - time.monotonic()
            )

    def close(self) -> None:
        with self.changed:
            self._closed = True
        self._stop_all(_closed_error())
        self.drain()

    def state(self) -> dict[str, Any]:
        with self.changed:
            return {
                "queued": len(self._fresh) + len(self._again) + len(self._backing_off),
                "running": len(self._running),
                "graded": self._ended[True],
                "ungraded": self._ended[False],
                "retries": self._retried.total(),
                "retries_by_kind": dict(self._retried),
                "servers": [
                    {
                        "url": server.endpoint.base_url,
                        "healthy": server.up,
                        "pool": server.pool,
                        "in_use": server.in_use,
                    }
                    for server in self.fleet.servers
                ],
            }

    def _stop_all(self, error: GraphJinError) -> None:
        with self.changed:
            clients = list(self._clients)
        for client in clients:
            self.stop(client, error)

    def _dispatch(self, *, keep_one: bool = False) -> tuple[Attempt, Server] | None:
        """Start what can start. A worker that has just finished keeps one attempt, which saves a new thread."""
        kept = None
        for queue in self._again, self._fresh:
            while queue and len(self._running) < self.limit:
                if queue is self._fresh and len(self._backing_off) >= self.limit:
                    break  # everything is failing: do not burn through the queue while the retries wait
                if not (server := self.fleet.pick(for_retry=queue is self._again)):
                    break
                job = queue.popleft()
                attempt = job.client.attempt(job, self._start_clock)
                self._running[attempt] = _Running(job, server)
                server.in_use += 1
                if keep_one and not kept:
                    kept = attempt, server
                else:
                    threading.Thread(target=self._work, args=[(attempt, server)], daemon=True).start()
        if self._running or self._fresh or self._again:
            for server in self.fleet.servers:
                if not server.up and not server.probing:
                    server.probing = True
                    later(self.fleet.rest(server), partial(self._probe, server))
        return kept

    def _work(self, assignment: tuple[Attempt, Server] | None) -> None:
        while assignment:
            attempt, server = assignment
            current_scope.set(attempt.scope)
            outcome: Episode | BaseException
            try:
                outcome = self._play(server.endpoint, attempt)
            except BaseException as error:
                outcome = error
            attempt.unwound.set()
            with self.changed:
                if not self._claim(attempt):
                    return
                self._settle(attempt, outcome)
                assignment = self._dispatch(keep_one=True)

    def _start_clock(self, attempt: Attempt) -> None:
        def expire() -> None:
            message = f"the episode took more than {self._episode_timeout:g} s"
            if wait := attempt.scope.blameless_wait:
                self._interrupt(attempt, failure(FailureKind.POLICY_UNAVAILABLE, f"{message}, while {wait}"))
            else:
                self._interrupt(attempt, failure(FailureKind.EPISODE_TIMEOUT, message))

        if self._episode_timeout is not None:
            with self.changed:
                if running := self._running.get(attempt):
                    running.timer = later(self._episode_timeout, expire)

    def _interrupt(self, attempt: Attempt, reason: Failure) -> None:
        """End an attempt from outside, without waiting for a policy call that may never return."""
        if self._claim(attempt):
            attempt.scope.cancel()
            if attempt.began is None:  # it may be getting a world just now, and only its own thread learns which
                attempt.unwound.wait(GRACE_SECONDS)
            with self.changed:
                self._settle(attempt, Episode(mode=self.mode, done=False, error=reason))
                self._dispatch()

    def _claim(self, attempt: Attempt) -> bool:
        """Whether the caller is the first to end this attempt, and so the one to settle it."""
        with self.changed:
            running = self._running.get(attempt)
            if running is None or running.stopping:
                return False
            running.stopping = True
            return True

    def _settle(self, attempt: Attempt, outcome: Episode | BaseException) -> None:
        running = self._running.pop(attempt)
        running.server.in_use -= 1
        if running.timer:
            running.timer.cancel()
        self.changed.notify_all()
        client = running.job.client
        if client.error is not None:
            return
        if isinstance(outcome, Episode):
            self._judge(running.job, running.server, attempt, outcome)
        elif not isinstance(outcome, GraphJinError) or outcome is attempt.bug:
            self.stop(client, Bug(outcome))
        elif is_final(outcome, server_has_worked=running.server.has_worked):
            self.stop(client, outcome)
        else:
            ungraded = Episode(mode=self.mode, done=False, error=failure(outcome.kind, str(outcome)))
            self._judge(running.job, running.server, attempt, ungraded)

    def _judge(self, job: Job, server: Server, attempt: Attempt, episode: Episode) -> None:
        """Hand an episode to its client, or send its job round again."""
        error = episode.error
        self._streak.add(job.task, error)
        if error is None or error.suspect:
            self.fleet.succeeded(server)
        else:
            if error.kind is not FailureKind.POLICY_UNAVAILABLE:
                self.fleet.failed(server, error.kind)
            if deserves_retry(error, job.retried, self._retries):
                self._retry(job, error)
                return
        reward = self._suspect_reward if error and error.suspect else episode.reward
        episode = attempt.stamp(episode, retried=job.retried, reward=reward)
        self._ended[episode.graded] += 1
        job.client.finished.append((job, episode))
        if error and (reason := self._streak.verdict(error, self.limit)):
            self._stop_all(reason)

    def _retry(self, job: Job, fault: Failure) -> None:
        log.info("retrying %s as a new episode after %s", job.task.slug or job.task.task_id, fault)
        job.retried.append(fault)
        self._retried[fault.kind.value] += 1
        self._backing_off.add(job)
        later(backoff(len(job.retried)), partial(self._requeue, job))

    def _requeue(self, job: Job) -> None:
        with self.changed:
            if job in self._backing_off:
                self._backing_off.remove(job)
                self._again.append(job)
                self._dispatch()

    def _probe(self, server: Server) -> None:
        found: dict[str, Any] | GraphJinError
        try:
            found = self.fleet.inspect(server)
        except GraphJinError as error:
            found = error
        with self.changed:
            server.probing = False
            if not isinstance(found, GraphJinError):
                self.fleet.admit(server, found)
            elif self.fleet.hopeless(server, found):
                message = f"nothing can be graded: no server is usable; {found}"
                self._stop_all(GraphJinError(message, url=found.url, status=found.status, kind=found.kind))
            self._dispatch()


class Bug(Exception):
    """Carries an exception from the user's code to the thread that called us, where it is raised unchanged."""


def _closed_error() -> GraphJinError:
    return GraphJinError("the runner was closed", kind=FailureKind.CANCELLED)


_started: dict[int, weakref.WeakSet[Scheduler]] = {}  # by process id: a forked child must not end its parent's episodes


@atexit.register
def _free_worlds() -> None:
    for scheduler in list(_started.get(os.getpid(), ())):
        scheduler.close()
