"""Handing work to a Runner piece by piece, and taking each group as it completes."""

from __future__ import annotations

import contextvars
import itertools
import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait

from .._model._checks import require_count
from .._model._episode import Episode
from .._model._group import Group
from .._model._values import Task, failure
from .._net._threads import in_background
from ..errors import FailureKind, GraphJinError, RunAborted
from ._collection import Collection
from ._scheduler import Bug, Job, Scheduler

_READ_SECONDS = 0.05  # how long the caller waits for its iterator before it turns to finished groups


class WorkQueue:
    """Groups that are being played, from `Runner.queue()`. Leaving its `with` block frees every world.

        with runner.queue() as queue:
            for task in tasks:
                queue.submit(task, 8)
            while done := queue.get():
                ticket, group = done

    Any thread may call `submit` and `close`. One thread calls `get`, which also runs a batched policy and `on_episode`.
    """

    def __init__(self, scheduler: Scheduler, collection: Collection, feed: Feed | None = None) -> None:
        self.aborted: RunAborted | None = None  # what `get` raised, as opposed to one from the user's own code
        self._scheduler, self._collection, self._feed = scheduler, collection, feed
        self._tickets = itertools.count()
        self._open: dict[int, tuple[Task, dict[int, Episode | None]]] = {}  # by ticket, then by repeat
        self._outstanding = 0
        self._ended_ms = 0.0
        scheduler.submit(collection)

    @property
    def pending(self) -> int:
        """How many groups have been submitted and not yet taken."""
        return len(self._open)

    @property
    def world_seconds(self) -> float:
        """The total time for which its episodes have held worlds so far, without the attempts that were retried."""
        with self._scheduler.worlds.changed:
            now, ended = time.monotonic(), sum(episode.latency_ms for _, episode in self._collection.finished)
            running = sum(now - (attempt.began or now) for attempt in self._scheduler.attempts(self._collection))
            return (self._ended_ms + ended) / 1000 + running

    def submit(self, task: Task | str, n: int = 1, *, first_repeat: int = 1) -> int:
        """Queue a group of `n` attempts, whose `repeat` counts from `first_repeat`. Its ticket counts from 0."""
        first = require_count("first_repeat", first_repeat)
        labels = range(first, first + require_count("n", n))
        task = self._scheduler.worlds.servers.representative.endpoint.find_task(task)
        with self._scheduler.worlds.changed:
            ticket = next(self._tickets)
            self._open[ticket] = task, dict.fromkeys(labels)
            self._outstanding += len(labels)
            self._scheduler.submit(self._collection, [Job(self._collection, ticket, task, label) for label in labels])
        return ticket

    def get(self, timeout: float | None = None) -> tuple[int, Group] | None:
        """The next group to complete, with its ticket.

        It returns None after `timeout` seconds or, without one, when nothing is pending.
        It raises RunAborted when nothing can be graded any more, and a policy's own exception unchanged.
        """
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while self._top_up() or self._open or timeout is not None:
            if ended := self._collection.next_episode(deadline):
                if group := self._place(*ended):
                    return ended[0].ticket, group
            elif self._collection.error is not None:
                raise self._reason(self._collection.error)
            elif time.monotonic() >= deadline:
                break
        return None

    def pause(self, *, wait: bool = True) -> None:
        """Hold new policy calls back until `resume` and, with `wait`, wait for those in flight.

        A hosted episode, or one of your own agent, is one call from start to end: we do not see its model being asked.
        """
        self._collection.gate.close(wait=wait)

    def resume(self, *, version: int | None = None) -> None:
        """Let policy calls run. From now on their turns carry `version`."""
        self._collection.gate.version = version
        self._collection.resume()

    def close(self) -> None:
        """Drop what is pending, and free its worlds. It can be called twice."""
        self._scheduler.finish(self._collection)

    def __enter__(self) -> WorkQueue:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _top_up(self) -> bool:
        """Keep two pools of work queued from the feed, and say whether it may have more."""
        feed = self._feed
        while feed and self._outstanding < 2 * max(1, self._scheduler.limit) and self._collection.error is None:
            if (task := feed.take(self._collection.wake)) is None:
                break
            self.submit(task, feed.n)
        return feed is not None and not feed.exhausted

    def _place(self, job: Job, episode: Episode) -> Group | None:
        """Put an episode in its group, and return the group if that completes it."""
        task, episodes = self._open[job.ticket]
        episodes[job.repeat] = episode
        with self._scheduler.worlds.changed:
            self._outstanding -= 1
            self._ended_ms += episode.latency_ms
        self._collection.announce(episode)
        if not all(episodes.values()):
            return None
        del self._open[job.ticket]
        return Group(task, filter(None, episodes.values()))

    def _reason(self, error: BaseException) -> BaseException:
        if isinstance(error, Bug):
            return error.exception
        assert isinstance(error, GraphJinError)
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


class Feed:
    """An iterator of tasks, each of which gets `n` attempts. One that `may_block` is read on another thread."""

    def __init__(self, tasks: Iterator[Task], n: int, *, may_block: bool) -> None:
        self.n, self.exhausted = n, False
        self._tasks, self._may_block = tasks, may_block
        self._reading: Future[Task | None] | None = None

    def take(self, wake: Callable[[], object]) -> Task | None:
        """The next task, or None if there is none just now. `wake` is called when one that was late has come."""
        if self.exhausted:
            return None
        if self._may_block:
            reading = self._reading = self._reading or self._start_reading(wake)
            if not reading.done():
                return None
            task, self._reading = reading.result(), None
        else:
            task = next(self._tasks, None)
        self.exhausted = task is None
        return task

    def _start_reading(self, wake: Callable[[], object]) -> Future[Task | None]:
        reading: Future[Task | None] = Future()
        context = contextvars.copy_context()

        def read() -> None:
            try:
                reading.set_result(context.run(next, self._tasks, None))
            except BaseException as error:
                reading.set_exception(error)

        in_background(read)
        if not wait([reading], _READ_SECONDS).done:
            reading.add_done_callback(lambda _: wake())
        return reading
