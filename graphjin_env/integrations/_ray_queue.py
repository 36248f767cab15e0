"""The driver's side of one run of a RayRunner.

The driver alone knows which groups are still owed. A group counts when the driver receives it. An actor that fails
is not heard again in that run, so no group can count twice.
"""

from __future__ import annotations

import atexit
import itertools
import logging
import operator
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import ray

from .. import (
    GraphJinError,
    Group,
    InvalidRequest,
    RunAborted,
    Task,
)

log = logging.getLogger(__name__)

_CLOSE_SECONDS = 10.0


@dataclass(eq=False)
class Worker:
    """The driver's record of one actor in one run."""

    name: str
    actor: Any
    provenance: dict[str, Any]
    tasks: list[Task]
    capacity: int
    sent: int = 0  # attempts, as is `ended`
    ended: int = 0
    owed: set[int] = field(default_factory=set)  # tickets

    @property
    def load(self) -> float:
        """How many attempts it has for each of its worlds."""
        return (self.sent - self.ended) / max(1, self.capacity)

    def require_comparable_to(self, first: Worker) -> None:
        theirs, ours = first.provenance["identity"], self.provenance["identity"]
        differences = [f"{key} ({theirs[key]!r} and {ours[key]!r})" for key in ours if theirs[key] != ours[key]]
        if unshared := {task.task_id for task in first.tasks} ^ {task.task_id for task in self.tasks}:
            differences.insert(0, f"tasks ({len(unshared)} are served by only one of them)")
        if differences:
            pair = f"{first.name} " + (
                "before and after its restart" if first.name == self.name else f"and {self.name}"
            )
            raise RunAborted(GraphJinError(f"{pair} are not comparable: they differ in {', '.join(differences)}"))


class RayQueue:
    """One run, on the driver. It deals groups to the least busy actor, and keeps a poll open to each that owes any."""

    def __init__(
        self,
        workers: list[Worker],
        feed: Iterator[tuple[Task | str, int]],
        find: Callable[[Task | str], Task],
        reply: Callable[[str, Any], Any],
    ) -> None:
        self.aborted: RunAborted | None = None
        self.closed = False
        self._workers, self._feed, self._find, self._reply = workers, feed, find, reply
        self._actors = [worker.actor for worker in workers]
        self._tickets = itertools.count()
        self._orders: dict[int, tuple[Task, int, int]] = {}  # each pending ticket's task, n and first repeat
        self._backlog: deque[int] = deque()  # the tickets that no actor has
        self._polls: dict[Any, Worker] = {}
        self._last_failure: GraphJinError = no_actor()
        self._only_faults = True
        atexit.register(self.close)  # Ray ends the actors with the driver, and runs none of their clean-up

    @property
    def pending(self) -> int:
        return len(self._orders)

    def submit(self, task: Task | str, n: int = 1, *, first_repeat: int = 1) -> int:
        order = self._find(task), require_count("n", n), require_count("first_repeat", first_repeat)
        self._orders[ticket := next(self._tickets)] = order
        self._backlog.append(ticket)
        return ticket

    def get(self, timeout: float | None = None) -> tuple[int, Group] | None:
        deadline = time.monotonic() + (timeout or 0)
        while not self.closed:
            self._deal()
            if not self._polls:
                # Each actor counts its own faults, so they need not all give up in the same run.
                if self._backlog or (self._only_faults and len(self._workers) < len(self._actors)):
                    raise self._abort(self._last_failure)
                return None
            left = None if timeout is None else max(0.0, deadline - time.monotonic())
            for poll in ray.wait(list(self._polls), timeout=left)[0]:
                if done := self._receive(self._polls.pop(poll), poll):
                    return done
            if left == 0:
                return None
        raise self._abort(GraphJinError("the queue or its runner was closed", kind="cancelled"))

    def close(self) -> None:
        if not self.closed and ray.is_initialized():  # a call after ray.shutdown() would start Ray again
            calls = [actor.stop.remote() for actor in self._actors]
            ray.wait(calls, num_returns=len(calls), timeout=_CLOSE_SECONDS)
        self.closed = True
        atexit.unregister(self.close)

    def __enter__(self) -> RayQueue:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _deal(self) -> None:
        """Keep two attempts a world with each actor, so that no world waits for the driver."""
        while True:
            worker = min(self._workers, key=lambda worker: worker.load, default=None)
            if worker and worker.load >= 2:
                break
            if not self._backlog and (fresh := next(self._feed, None)):
                self.submit(*fresh)
            if not (worker and self._backlog):
                break
            task, n, first_repeat = self._orders[ticket := self._backlog.popleft()]
            worker.actor.submit.remote(ticket, task, n, first_repeat)
            worker.owed.add(ticket)
            worker.sent += n
        for worker in set(self._workers) - set(self._polls.values()):
            if worker.owed:
                self._polls[worker.actor.poll.remote()] = worker

    def _receive(self, worker: Worker, poll: Any) -> tuple[int, Group] | None:
        if isinstance(reply := self._reply(worker.name, poll), GraphJinError):
            go_on_without(worker.name, reply, self._abort)
            self._last_failure = reply
            self._workers.remove(worker)
            self._backlog.extendleft(sorted(worker.owed, reverse=True))
            return None
        worker.capacity, worker.ended, done = reply
        if done is None:
            return None
        ticket, group = done
        worker.owed.remove(ticket)
        self._only_faults &= all(episode.error and not episode.error.suspect for episode in group)
        return ticket, Group(self._orders.pop(ticket)[0], group)

    def _abort(self, cause: GraphJinError) -> RunAborted:
        self.aborted = RunAborted(cause)
        self.aborted.__cause__ = cause
        return self.aborted


def go_on_without(name: str, error: GraphJinError, abort: Callable[[GraphJinError], RunAborted] = RunAborted) -> None:
    """Warn that an actor is out of the run, or raise if the error is the caller's to mend."""
    if isinstance(error, InvalidRequest):
        raise error
    if error.kind in ("refused", "policy_refused"):  # another actor would fare no better
        raise abort(error) from error
    log.warning("%s is out of this run: %s", name, error)


def no_actor() -> GraphJinError:
    return GraphJinError("no actor is left: they have died, or the runner was closed", kind="cancelled")


def require_count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or operator.index(value) < 1:
        raise InvalidRequest(f"{name} must be a whole number of at least 1, not {value!r}")
    return operator.index(value)
