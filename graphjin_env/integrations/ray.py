"""A Runner spread over Ray actors, each of which owns some of the servers. docs/ray.md has the details.

The driver alone knows which groups are still owed, and keeps one call open to each actor. A group counts when
the driver receives it. An actor that fails is not heard again in that run, so no group can count twice.
"""

from __future__ import annotations

import atexit
import contextlib
import enum
import itertools
import logging
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence, Sized
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Any

from .. import (
    Completer,
    Environment,
    ExternalEnvironment,
    GraphJinError,
    Group,
    RunAborted,
    Runner,
    StepEnvironment,
    Task,
)
from .._model import _health
from .._model._checks import require_count
from .._model._health import identity
from .._protocol._task_index import TaskIndex, as_tasks, name_of
from .._scheduling._faults import FINAL_KINDS, Streak

try:
    import ray
    from ray.exceptions import ObjectLostError, OutOfMemoryError, RayActorError, RayTaskError
except ImportError as error:
    raise ImportError("graphjin_env.integrations.ray needs Ray: pip install ray", name="ray") from error

__all__ = ["RayRunner"]

log = logging.getLogger(__name__)

_Server = str | Environment | StepEnvironment | ExternalEnvironment
_Order = tuple[int, Task]  # a task, and its position among the caller's

# A restarted actor would have forgotten its groups, a retried call would play them twice, and calls must keep order.
_FIXED_OPTIONS = {"max_restarts": 0, "max_task_retries": 0, "max_concurrency": 1}
_POLL_SECONDS = 0.2  # the longest that a request to close waits behind a poll
_CLOSE_SECONDS = 10.0


@dataclass(frozen=True)
class Offer:
    """What the server or servers called `name` are, and the ids of the tasks that they serve."""

    name: str
    identity: dict[str, Any]
    task_ids: set[str]

    def mismatch(self, other: Offer) -> str | None:
        """Why the two cannot share a pool, if they cannot."""
        differences = _health.differences(self.identity, other.identity)
        if unshared := self.task_ids ^ other.task_ids:
            differences.append(f"tasks ({len(unshared)} are served by only one of them)")
        if not differences:
            return None
        pair = (
            f"{self.name} and {other.name}" if self.name != other.name else f"{self.name} before and after its restart"
        )
        return f"{pair} are not comparable: they differ in {', '.join(differences)}"


class RayRunner:
    """Collects groups on one Ray actor for each entry of `servers`. An entry is a server or a list of servers.

    `actor_options` goes to Ray for every actor, as in `{"num_gpus": 1}`. The other options go to each actor's Runner.
    Each actor gets its own copy of `policy`. Use it from one thread, for one run or stream at a time.
    """

    def __init__(
        self,
        servers: Sequence[_Server | Sequence[_Server]],
        policy: Completer | None = None,
        *,
        actor_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        shares = [_listed(share) for share in _listed(servers)]
        urls = [[Environment(server).base_url for server in share] for share in shares]
        every_url = list(itertools.chain(*urls))
        if not urls or not all(urls):
            raise ValueError("give at least one actor, and at least one server for each")
        if len(set(every_url)) < len(every_url):
            raise ValueError(f"{max(every_url, key=every_url.count)} is listed twice; a server belongs to one actor")
        if fixed := sorted(_FIXED_OPTIONS.keys() & set(actor_options or ())):
            raise ValueError(f"actor_options cannot set {', '.join(fixed)}: a group could be lost or played twice")
        self._takes_policy, self._policy = policy is not None, ray.put(policy)
        self._reference: Offer | None = None
        self._running = False
        self._streak = Streak()
        remote = ray.remote(_Actor).options(**(actor_options or {}), **_FIXED_OPTIONS)
        self._actors = {
            ", ".join(names): remote.remote(share, options) for names, share in zip(urls, shares, strict=True)
        }
        try:
            self._tasks = self._open()[0].offer.tasks
        except BaseException:
            self.close()
            raise
        self._index = TaskIndex(every_url[0], self._tasks)

    def tasks(self) -> list[Task]:
        """The tasks that the servers serve."""
        return list(self._tasks)

    def set_policy(self, policy: Completer) -> None:
        """Play every later run with a copy of `policy` as it is now."""
        self._require_idle()
        if not self._takes_policy:
            raise ValueError("only a RayRunner that was given a policy can replace it")
        if not callable(policy):
            raise ValueError(f"policy must be callable, not {type(policy).__name__}")
        self._policy = ray.put(policy)

    def run(self, tasks: Iterable[Task | str], n: int = 1) -> list[Group]:
        """One group of n attempts for each task, in task order. It returns with no world held by a living actor.

        It raises RunAborted, with the finished groups, when no actor is left that can get an episode graded.
        """
        finished: dict[int, Group] = {}
        try:
            with contextlib.closing(self._groups(self._orders(tasks, n), n)) as completed:
                finished.update(completed)
        except RunAborted as aborted:
            aborted.groups = [finished[index] for index in sorted(finished)]
            raise
        return [finished[index] for index in sorted(finished)]

    def stream(self, tasks: Iterable[Task | str], n: int = 1) -> Generator[Group, None, None]:
        """Each group as it completes. `tasks` may be endless. Close the stream to free its worlds."""
        completed = self._groups(self._orders(tasks, n), n)

        def groups() -> Generator[Group, None, None]:
            with contextlib.closing(completed):
                for _, group in completed:
                    yield group

        return groups()

    def close(self) -> None:
        """Free every world and end the actors. It can be called twice."""
        self._free_worlds()
        while self._actors and ray.is_initialized():
            ray.kill(self._actors.popitem()[1])

    def __enter__(self) -> RayRunner:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _orders(self, tasks: Iterable[Task | str], n: int) -> Iterator[_Order]:
        """A finite collection is checked whole, so that a mistyped name costs no episode."""
        n = require_count("n", n)
        tasks = as_tasks(tasks)
        resolved = (self._index.find(name_of(task)) for task in tasks)
        return enumerate(list(resolved) if isinstance(tasks, Sized) else resolved)

    def _groups(self, orders: Iterator[_Order], n: int) -> Generator[tuple[int, Group], None, None]:
        """Each order's position and group, as it completes."""
        self._require_idle()
        self._running = True
        atexit.register(self._free_worlds)  # Ray ends the actors with the driver, and runs none of their clean-up
        try:
            yield from self._direct(self._open(), _Backlog(orders), n)
        finally:
            self._running = False
            atexit.unregister(self._free_worlds)
            self._free_worlds()

    def _open(self) -> list[_Worker]:
        """The actors that can play now. They are compared before every run, because a restart can change a server."""
        calls = {name: actor.open.remote([self._policy]) for name, actor in self._actors.items()}
        workers = []
        failure = GraphJinError("no actor is left: they have died, or the runner was closed", kind="cancelled")
        for name, call in calls.items():
            offer = self._reply(name, call)
            if isinstance(offer, GraphJinError):
                _excuse(name, failure := offer)
                continue
            served = Offer(name, offer.identity, {task.task_id for task in offer.tasks})
            self._reference = self._reference or served
            if mismatch := self._reference.mismatch(served):
                raise RunAborted(GraphJinError(mismatch))
            workers.append(_Worker(name, self._actors[name], offer))
        if not workers:
            raise RunAborted(failure) from failure
        return workers

    def _direct(self, workers: list[_Worker], backlog: _Backlog, n: int) -> Iterator[tuple[int, Group]]:
        calls: dict[Any, _Worker] = {}
        while True:
            idle = [worker for worker in workers if worker not in calls.values()]
            for worker in _deal(backlog, idle, n):
                calls[worker.actor.play.remote([task.task_id for _, task in worker.owed], n)] = worker
            if not calls:
                return
            [call], _ = ray.wait(list(calls))
            worker = calls.pop(call)
            event = self._reply(worker.name, call)
            if isinstance(event, GraphJinError):
                _excuse(worker.name, event)
                workers.remove(worker)
                backlog.returned.extend(worker.owed)
                if not workers and backlog.take():
                    raise RunAborted(event) from event
            elif event is _Signal.WANTS_TASK:
                if order := backlog.take():
                    worker.owed.append(order)
                calls[worker.actor.give.remote(order and order[1].task_id)] = worker
            elif event is not _Signal.IDLE:
                calls[worker.actor.poll.remote()] = worker
                if isinstance(event, Group):
                    yield worker.settle(event)
                    self._abort_if_hopeless(event, sum(each.offer.worlds for each in workers))
                    if not self._actors:
                        raise RunAborted(GraphJinError("the runner was closed", kind="cancelled"))

    def _abort_if_hopeless(self, group: Group, worlds: int) -> None:
        """The Runner's rule, across actors and runs: an actor's share of one run can be too small to meet it."""
        for episode in group:
            for error in *episode.retried, episode.error:
                self._streak.add(group.task, error)
        if (last := group[-1].error) and (reason := self._streak.verdict(last, worlds)):
            raise RunAborted(reason)

    def _reply(self, name: str, call: Any) -> Any:
        """What a call returned or, if its actor is lost, an error that says so."""
        try:
            return ray.get(call)
        except RayTaskError:  # the user's own, even when it is about another actor's death
            raise
        except (RayActorError, OutOfMemoryError, ObjectLostError) as error:
            ray.kill(self._actors.pop(name))  # it may only be out of reach
            return GraphJinError(f"the actor for {name} died: {error}", kind="connection_lost")

    def _free_worlds(self) -> None:
        if self._actors and ray.is_initialized():  # a call after ray.shutdown() would start Ray again
            calls = [actor.close.remote() for actor in self._actors.values()]
            ray.wait(calls, num_returns=len(calls), timeout=_CLOSE_SECONDS)

    def _require_idle(self) -> None:
        if self._running and self._actors:
            raise ValueError("a stream is still open; close it first")


class _Signal(enum.Enum):
    BUSY = enum.auto()
    WANTS_TASK = enum.auto()
    IDLE = enum.auto()


@dataclass(frozen=True)
class _Offer:
    """What an actor's servers are, and how many of their worlds it will use."""

    identity: dict[str, Any]
    tasks: list[Task]
    worlds: int


@dataclass(eq=False)
class _Worker:
    """The driver's record of one actor in one run."""

    name: str
    actor: Any
    offer: _Offer
    owed: list[_Order] = field(default_factory=list)

    def settle(self, group: Group) -> tuple[int, Group]:
        """Strike off the order that a group fills. Orders for the same task are interchangeable."""
        index, task = self.owed.pop([task.task_id for _, task in self.owed].index(group.task.task_id))
        return index, Group(task, group)


@dataclass
class _Backlog:
    """The orders that no actor has. Those that came back from a failed actor go first."""

    fresh: Iterator[_Order]
    returned: deque[_Order] = field(default_factory=deque)

    def take(self) -> _Order | None:
        return self.returned.popleft() if self.returned else next(self.fresh, None)


def _deal(backlog: _Backlog, idle: list[_Worker], n: int) -> list[_Worker]:
    """Fill idle actors evenly, so that a small batch does not all go to the first to ask. Returns those with work."""
    while roomy := [worker for worker in idle if len(worker.owed) * n < worker.offer.worlds]:
        if not (order := backlog.take()):
            break
        min(roomy, key=lambda worker: (len(worker.owed) + 1) / worker.offer.worlds).owed.append(order)
    return [worker for worker in idle if worker.owed]


def _excuse(name: str, error: GraphJinError) -> None:
    """Let the run go on without an actor, unless the error is the caller's to mend."""
    if isinstance(error, ValueError):
        raise error
    if error.kind in FINAL_KINDS:  # another actor would fare no better
        raise RunAborted(error) from error
    log.warning("%s is out of this run: %s", name, error)


def _listed(servers: Any) -> list[Any]:
    return [servers] if isinstance(servers, _Server) else list(servers)


class _Actor:
    """One Runner for each run, streaming on a thread of its own so that `close` can always get through."""

    def __init__(self, servers: list[_Server], options: dict[str, Any]) -> None:
        self._servers, self._options = servers, options
        self._policy: Completer | None = None
        self._policy_ref = None
        self._runner: Runner | None = None
        self._thread = ThreadPoolExecutor(1)  # a batched call that outlives its run must not overlap the next run's
        self._events: SimpleQueue[Group | _Signal | BaseException] = SimpleQueue()
        self._task_ids: SimpleQueue[str | None] = SimpleQueue()

    def open(self, boxed_policy: list[Any]) -> _Offer | GraphJinError:
        """The policy's reference comes in a list, or Ray would load it anew for every run."""
        self.close()
        if boxed_policy != [self._policy_ref]:
            self._policy = self._policy_ref = self._runner = None  # two models may not fit at once
            self._policy, self._policy_ref = ray.get(boxed_policy[0]), boxed_policy[0]
        try:
            self._runner = Runner(self._servers, self._policy, **self._options)
            tasks = self._runner.tasks()
        except GraphJinError as error:
            return error
        provenance = self._runner.provenance
        health = next(server["health"] for server in provenance["servers"] if server["health"])
        pool = sum(server["pool"] for server in self._runner.state()["servers"])
        worlds = min(pool, self._options.get("concurrency") or pool)
        return _Offer(identity(health, provenance["reward_profile"]), tasks, worlds)

    def play(self, first: list[str], n: int) -> Group | _Signal | RunAborted:
        """Start on these tasks, and ask for another whenever the Runner has room."""
        runner = self._runner
        assert runner is not None
        events = self._events = SimpleQueue()
        task_ids = self._task_ids = SimpleQueue()

        def ask() -> str | None:
            events.put(_Signal.WANTS_TASK)
            return task_ids.get()

        def collect() -> None:
            try:
                for group in runner.stream(itertools.chain(first, iter(ask, None)), n):
                    events.put(group)
                events.put(_Signal.IDLE)
            except BaseException as error:
                events.put(error)

        self._thread.submit(collect)
        return self.poll()

    def give(self, task_id: str | None) -> Group | _Signal | RunAborted:
        """Answer WANTS_TASK. None means that there are no more."""
        self._task_ids.put(task_id)
        return self.poll()

    def poll(self) -> Group | _Signal | RunAborted:
        try:
            event = self._events.get(timeout=_POLL_SECONDS)
        except Empty:
            return _Signal.BUSY
        if isinstance(event, (Group, _Signal, RunAborted)):
            return event
        if isinstance(event, Exception):
            raise event
        raise RuntimeError(f"the policy raised {event!r}") from event  # Ray would take SystemExit as an order to die

    def close(self) -> None:
        if self._runner:
            self._runner.close()
        self._task_ids.put(None)
