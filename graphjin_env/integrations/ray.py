"""A Runner spread over Ray actors, each of which owns some of the servers. See docs/reference/frameworks.md."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

from .. import (
    Completer,
    Environment,
    ExternalEnvironment,
    GraphJinError,
    Group,
    InvalidRequest,
    RunAborted,
    StepEnvironment,
    Task,
)

try:
    import ray
    from ray.exceptions import ObjectLostError, OutOfMemoryError, RayActorError, RayTaskError

    from ._ray_actor import Actor
    from ._ray_queue import RayQueue, Worker, dismiss, go_on_without, no_actor, require_count
except ImportError as error:
    raise ImportError("graphjin_env.integrations.ray needs Ray: pip install ray", name="ray") from error

__all__ = ["RayRunner"]

_Server = str | Environment | StepEnvironment | ExternalEnvironment
_Tasks = Iterable[Task | str]

# A restarted actor would have forgotten its groups, a retried call would play them twice, and calls must keep order.
_FIXED_OPTIONS = {"max_restarts": 0, "max_task_retries": 0, "max_concurrency": 1}


class RayRunner:
    """Collects groups on one Ray actor for each entry of `servers`. An entry is a server or a list of servers.

    `actor_options` goes to Ray for every actor, as in `{"num_gpus": 1}`. The other options go to each actor's Runner.
    Each actor gets its own copy of `policy`. Use it from one thread, for one run, stream or queue at a time.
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
            raise InvalidRequest("give at least one actor, and at least one server for each")
        if every_url.count(repeated := max(every_url, key=every_url.count)) > 1:
            raise InvalidRequest(f"{repeated} is listed twice; a server belongs to one actor")
        if fixed := ", ".join(sorted(_FIXED_OPTIONS.keys() & set(actor_options or ()))):
            raise InvalidRequest(f"actor_options cannot set {fixed}: a group could be lost or played twice")
        self._takes_policy, self._policy = policy is not None, ray.put(policy)
        self._servers = {url: {"url": url, "health": {}} for url in every_url}
        self._first: Worker | None = None  # what every actor's servers must be like, in every run
        self._provenance: dict[str, Any] = {}
        self._queue: RayQueue | None = None
        self._queue_options: dict[str, Any] = {}  # What the latest queue was given.
        self._workers: list[Worker] = []
        remote = ray.remote(Actor).options(**(actor_options or {}), **_FIXED_OPTIONS)
        self._actors = {
            ", ".join(names): remote.remote(share, options) for names, share in zip(urls, shares, strict=True)
        }
        try:
            self._tasks = self._open()[0].tasks
        except BaseException:
            self.close()
            raise
        self._named = {task.task_id: task for task in self._tasks}

    @property
    def capacity(self) -> int:
        """How many worlds the actors can hold at once, as they last reported it."""
        return sum(worker.capacity for worker in self._workers)

    @property
    def provenance(self) -> dict[str, Any]:
        """What produces the results, as a Runner's, with every actor's servers."""
        if not self._provenance:
            self._open()
        return copy.deepcopy(self._provenance | {"servers": list(self._servers.values())})

    def tasks(self, names: _Tasks | None = None) -> list[Task]:
        """The tasks that the servers serve, or the ones that these ids and slugs name."""
        if names is None:
            return list(self._tasks)
        return [self._find(name) for name in ([names] if isinstance(names, (Task, str)) else names)]

    def set_policy(self, policy: Completer) -> None:
        """Play every later run with a copy of `policy` as it is now.

        Under a Collector, call it inside `updating()`. The groups that are under way then start again.
        """
        paused = self._queue if self._queue and self._queue.is_paused and not self._queue.closed else None
        if not paused:
            self._require_idle()
        if not self._takes_policy:
            raise InvalidRequest("only a RayRunner that was given a policy can replace it")
        if not callable(policy):
            raise InvalidRequest(f"policy must be callable, not {type(policy).__name__}")
        self._policy, self._provenance = ray.put(policy), {}
        if paused:
            paused.start_again(self._open)

    def run(self, tasks: _Tasks, n: int = 1) -> list[Group]:
        """One group of n attempts for each task, in task order. It returns with no world held by a living actor.

        It raises RunAborted, with the finished groups, when no actor is left that can get an episode graded.
        """
        finished: dict[int, Group] = {}
        with self._start(self._feed(tasks, n)) as queue:
            try:
                finished.update(iter(queue.get, None))
            except RunAborted as aborted:
                if aborted is queue.aborted:
                    aborted.groups = [finished[ticket] for ticket in sorted(finished)]
                raise
        return [finished[ticket] for ticket in sorted(finished)]

    def stream(self, tasks: _Tasks, n: int = 1) -> Generator[Group, None, None]:
        """Each group as it completes. `tasks` may be endless. Close the stream to free its worlds."""
        feed = self._feed(tasks, n)

        def groups() -> Generator[Group, None, None]:
            with self._start(feed) as queue:
                while done := queue.get():
                    yield done[1]

        return groups()

    def queue(self, *, patience: float | None = None, train: bool = False) -> RayQueue:
        """A queue with the members of a WorkQueue, for one thread. `get` deals its groups out to the actors."""
        return self._start(iter(()), patience=patience, train=train)

    def close(self) -> None:
        """Free every world and end the actors. It can be called twice."""
        if self._queue:
            self._queue.close()
        while self._actors and ray.is_initialized():
            ray.kill(self._actors.popitem()[1])

    def __enter__(self) -> RayRunner:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _find(self, task: Task | str) -> Task:
        """An actor's Runner resolves a slug, or says why it cannot."""
        name = (task.task_id or task.slug) if isinstance(task, Task) else task
        if isinstance(name, str) and name in self._named:
            return self._named[name]
        found: Task | GraphJinError = no_actor()
        for owner, actor in list(self._actors.items()):
            if isinstance(found := self._reply(owner, actor.find.remote(name)), (Task, InvalidRequest)):
                break
        if isinstance(found, GraphJinError):
            raise found if isinstance(found, InvalidRequest) else RunAborted(found)
        return self._named.setdefault(name, found)

    def _feed(self, tasks: _Tasks, n: int) -> Iterator[tuple[Task | str, int]]:
        """A finite collection is checked whole, so that a mistyped name costs no episode."""
        n = require_count("n", n)
        return ((task, n) for task in (self.tasks(tasks) if isinstance(tasks, (Task, Sized)) else tasks))

    def _start(self, feed: Iterator[tuple[Task | str, int]], **options: Any) -> RayQueue:
        self._require_idle()
        self._queue_options = options
        self._queue = RayQueue(self._open(), feed, self._find, self._reply)
        return self._queue

    def _open(self) -> list[Worker]:
        """The actors that can play now. They are compared before every run, because a restart can change a server."""
        calls = {name: actor.open.remote([self._policy], self._queue_options) for name, actor in self._actors.items()}
        try:
            self._workers = self._workers_from(calls)
        except Exception:
            dismiss(calls.values())
            raise
        self._provenance = self._workers[0].provenance
        return self._workers

    def _workers_from(self, calls: dict[str, Any]) -> list[Worker]:
        workers, failure = [], no_actor()
        for name, call in calls.items():
            if isinstance(offer := self._reply(name, call), GraphJinError):
                go_on_without(name, failure := offer)
                continue
            workers.append(worker := Worker(name, self._actors[name], *offer))
            self._first = self._first or worker
            worker.require_comparable_to(self._first)
            self._servers.update({server["url"]: server for server in worker.provenance["servers"]})
        if not workers:
            raise RunAborted(failure) from failure
        return workers

    def _reply(self, name: str, call: Any) -> Any:
        """What a call returned or, if its actor is lost, an error that says so."""
        try:
            return ray.get(call)
        except RayTaskError:  # The user's code raised this, even if it is about another actor's death.
            raise
        except (RayActorError, OutOfMemoryError, ObjectLostError) as error:
            if actor := self._actors.pop(name, None):
                ray.kill(actor)  # it may only be out of reach
            return GraphJinError(f"the actor for {name} died: {error}", kind="connection_lost")

    def _require_idle(self) -> None:
        if self._queue and not self._queue.closed:
            remedy = "close it first. Under a Collector, call `set_policy` inside `updating()`"
            raise InvalidRequest(f"a stream or queue is still open; {remedy}")


def _listed(servers: Any) -> list[Any]:
    return [servers] if isinstance(servers, _Server) else list(servers)
