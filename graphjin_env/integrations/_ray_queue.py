"""The driver's side of one run of a RayRunner.

The driver alone knows which groups are still owed. A group counts when the driver receives it from the actor that
owes it, so no group can count twice.
"""

from __future__ import annotations

import atexit
import contextlib
import itertools
import logging
import operator
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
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
from ._ray_actor import Order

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
    sent: int = 0  # This and `ended` count attempts.
    ended: int = 0
    world_seconds: float = 0.0
    owed: set[int] = field(default_factory=set)  # The tickets of its unfinished groups.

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
        self.closed = self.is_paused = False
        self.world_seconds = 0.0  # As the actors last reported it.
        self._workers, self._feed, self._find, self._reply = workers, feed, find, reply
        self._actors = [worker.actor for worker in workers]
        self._tickets = itertools.count()
        self._orders: dict[int, Order] = {}  # By ticket, until the group is taken.
        self._finished: deque[tuple[int, Group]] = deque()
        self._is_for_training = False
        self._backlog: deque[int] = deque()  # the tickets that no actor has
        self._polls: dict[Any, Worker] = {}
        self._last_failure: GraphJinError = no_actor()
        self._only_faults = True
        atexit.register(self.close)  # Ray ends the actors with the driver, and runs none of their clean-up

    @property
    def pending(self) -> int:
        return len(self._orders)

    def submit(self, task: Task | str, n: int = 1, *, first_repeat: int = 1, name: str = "") -> int:
        ticket = self._add(task, n, first_repeat, name)
        if self._is_for_training:
            self._deal()
        return ticket

    def get(self, timeout: float | None = None) -> tuple[int, Group] | None:
        if self.is_paused and timeout is None and len(self._orders) > len(self._finished):
            raise InvalidRequest("the queue is paused, so `get` would wait for ever: call `resume` first")
        deadline = time.monotonic() + (timeout or 0)
        while not self.closed:
            self._deal()
            left = None if timeout is None else max(0.0, deadline - time.monotonic())
            if any(worker.owed for worker in self._workers) and not self._finished:
                for poll in ray.wait(list(self._polls), timeout=left)[0]:
                    self._receive(poll)
            elif not self._finished:
                # Each actor counts its own faults, so they need not all give up in the same run.
                has_lost_an_actor = len(self._workers) < len(self._actors)
                if (self._backlog and not self.is_paused) or (self._only_faults and has_lost_an_actor):
                    raise self._abort(self._last_failure)
                return None
            if self._finished:
                ticket, group = self._finished.popleft()
                return ticket, Group(self._orders.pop(ticket).task, group)
            if left == 0:
                return None
        raise self._abort(GraphJinError("the queue or its runner was closed", kind="cancelled"))

    def pause(self, *, wait: bool = True) -> None:
        self.is_paused = True
        self._tell_every_actor("pause", wait)

    def resume(self, *, version: int | None = None) -> None:
        self._tell_every_actor("resume", version)
        self.is_paused, self._is_for_training = False, version is not None
        self._deal()

    def start_again(self, open_actors: Callable[[], list[Worker]]) -> None:
        """Go on with newly opened actors. Finished groups are kept, and those under way are played again."""
        for poll in list(self._polls):
            self._receive(poll)
        for worker in list(self._workers):
            while worker.owed and self._receive(self._poll(worker)):
                pass
        for worker in list(self._workers):
            self._drop(worker)
        self._workers = open_actors()
        self._actors = [worker.actor for worker in self._workers]

    def close(self) -> None:
        if not self.closed and ray.is_initialized():  # a call after ray.shutdown() would start Ray again
            dismiss([*self._polls, *(actor.stop.remote() for actor in self._actors)])
        self.closed = True
        atexit.unregister(self.close)

    def __enter__(self) -> RayQueue:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _add(self, task: Task | str, n: int, first_repeat: int = 1, name: str = "") -> int:
        order = Order(self._find(task), require_count("n", n), require_count("first_repeat", first_repeat), name)
        ticket = next(self._tickets)
        self._orders[ticket] = order
        self._backlog.append(ticket)
        return ticket

    def _deal(self) -> None:
        """Keep two attempts a world with each actor, so that no world waits for the driver.

        A training loop is away for a whole step, and submits only what it will soon need. So all of that is dealt.
        """
        while not (self.is_paused or self.closed):
            able = [worker for worker in self._workers if worker.capacity] or self._workers
            worker = min(able, key=lambda worker: worker.load, default=None)
            if worker and worker.load >= 2 and not self._is_for_training:
                break
            if not self._backlog and (fresh := next(self._feed, None)):
                self._add(*fresh)
            if not (worker and self._backlog):
                break
            ticket = self._backlog.popleft()
            worker.actor.submit.remote(ticket, self._orders[ticket])
            worker.owed.add(ticket)
            worker.sent += self._orders[ticket].n
        for worker in set(self._workers) - set(self._polls.values()):
            if worker.owed or not worker.capacity:
                self._poll(worker)

    def _poll(self, worker: Worker) -> Any:
        poll = worker.actor.poll.remote()
        self._polls[poll] = worker
        return poll

    def _receive(self, poll: Any) -> bool:
        """Take an actor's report, and say whether it brought a group."""
        worker = self._polls.pop(poll)
        report = self._reply(worker.name, poll)
        if isinstance(report, GraphJinError):
            go_on_without(worker.name, report, self._abort)
            self._last_failure = report
            self._drop(worker)
            return False
        self.world_seconds += report.world_seconds - worker.world_seconds
        worker.capacity, worker.ended, worker.world_seconds = report.capacity, report.ended, report.world_seconds
        if not worker.capacity and any(other.capacity for other in self._workers):
            self._take_back(worker)  # It waits for its servers, and the others need not wait with it.
        if report.done and report.done[0] in worker.owed:
            ticket, group = report.done
            worker.owed.remove(ticket)
            self._only_faults &= all(episode.error and not episode.error.suspect for episode in group)
            self._finished.append(report.done)
        return report.done is not None

    def _drop(self, worker: Worker) -> None:
        self._workers.remove(worker)
        self._take_back(worker)

    def _take_back(self, worker: Worker) -> None:
        self._backlog.extendleft(sorted(worker.owed, reverse=True))
        worker.owed.clear()

    def _tell_every_actor(self, method: str, argument: object) -> None:
        """Wait until each has done it. The next poll of an actor that has died reports that."""
        if not self.closed:
            calls = {worker.name: getattr(worker.actor, method).remote(argument) for worker in self._workers}
            for name, call in calls.items():
                self._reply(name, call)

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


def dismiss(calls: Iterable[Any]) -> None:
    """Wait a little for calls whose results no longer matter. Ray logs each error that nobody has fetched."""
    deadline = time.monotonic() + _CLOSE_SECONDS
    for call in calls:
        with contextlib.suppress(Exception):
            ray.get(call, timeout=max(0.0, deadline - time.monotonic()))


def no_actor() -> GraphJinError:
    return GraphJinError("no actor is left: they have died, or the runner was closed", kind="cancelled")


def require_count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or operator.index(value) < 1:
        raise InvalidRequest(f"{name} must be a whole number of at least 1, not {value!r}")
    return operator.index(value)
