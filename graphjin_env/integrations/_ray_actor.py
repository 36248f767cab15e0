"""What runs in each actor of a RayRunner."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

import ray

from .. import (
    Completer,
    GraphJinError,
    Group,
    Pool,
    RunAborted,
    Runner,
    Task,
    WorkQueue,
)

_POLL_SECONDS = 0.1  # the longest that another call to an actor waits behind a poll


class Order(NamedTuple):
    """The arguments of one `submit`."""

    task: Task
    n: int
    first_repeat: int
    name: str


class Report(NamedTuple):
    """An actor's answer to a poll."""

    capacity: int
    ended: int  # How many attempts have ended in this run.
    world_seconds: float
    done: tuple[int, Group] | None


class Actor:
    """One Pool for good, and one Runner for each run. A thread waits on its queue, so that `stop` always gets through.

    Its methods return the library's errors and raise the user's, which is how the driver tells them apart.
    """

    def __init__(self, servers: list[Any], options: dict[str, Any]) -> None:
        self._servers, self._options = servers, options
        self._policy: Completer | None = None
        self._policy_ref = None
        self._pool: Pool | None = None
        self._runner: Runner | None = None
        self._queue: WorkQueue | None = None
        self._thread = ThreadPoolExecutor(1)  # a batched call that outlives its run must not overlap the next run's

    def open(
        self, boxed_policy: list[Any], queue_options: dict[str, Any]
    ) -> tuple[dict[str, Any], list[Task], int] | GraphJinError:
        """The policy's reference comes in a list, or Ray would load it anew for every run."""
        self.stop()
        self._results: SimpleQueue[tuple[int, Group] | BaseException] = SimpleQueue()
        if boxed_policy != [self._policy_ref]:
            self._policy = self._policy_ref = self._runner = self._queue = None  # two models may not fit at once
            self._policy, self._policy_ref = ray.get(boxed_policy[0]), boxed_policy[0]
        try:
            if not (self._pool and self._pool.capacity):  # a Pool would wait for work before it tried a dead server
                self._pool = Pool(self._servers, reward_profile=self._options.get("reward_profile"))
            runner = self._runner = Runner(self._pool, self._policy, **self._options)
            tasks, self._queue = runner.tasks(), runner.queue(**queue_options)
        except GraphJinError as error:
            return error
        self._tickets: dict[int, int] = {}  # From this queue's tickets to the driver's.
        self._thread.submit(_forward, self._queue, self._results)
        return runner.provenance, tasks, runner.capacity

    def find(self, name: str) -> Task | GraphJinError:
        try:
            return (
                self._runner.tasks([name])[0]
                if self._runner
                else GraphJinError("its servers are down", kind="unreachable")
            )
        except GraphJinError as error:
            return error

    def submit(self, ticket: int, order: Order) -> None:
        """The driver does not wait for this call, so an error is kept for the next poll."""
        assert self._queue is not None
        try:
            own_ticket = self._queue.submit(order.task, order.n, first_repeat=order.first_repeat, name=order.name)
            self._tickets[own_ticket] = ticket
        except Exception as error:
            self._results.put(error)

    def pause(self, wait: bool) -> None:
        assert self._queue is not None
        self._queue.pause(wait=wait)

    def resume(self, version: int | None) -> None:
        assert self._queue is not None
        self._queue.resume(version=version)

    def poll(self) -> Report | RunAborted:
        """Say how the run stands, with a group if one completes soon."""
        assert self._runner is not None
        assert self._queue is not None
        try:
            result = self._results.get(timeout=_POLL_SECONDS)
        except Empty:
            result = None
        if isinstance(result, BaseException):
            self._results.put(result)  # the run is over, and every later poll says why
        if isinstance(result, RunAborted) and result is self._queue.aborted:
            return RunAborted(result)  # without its unfinished groups, which are played again
        if isinstance(result, Exception):
            raise result
        if isinstance(result, BaseException):  # Ray would take SystemExit as an order to die
            raise RuntimeError(f"the policy raised {result!r}") from result
        state, done = self._runner.state(), result and (self._tickets.pop(result[0]), result[1])
        return Report(self._runner.capacity, state["graded"] + state["ungraded"], self._queue.world_seconds, done)

    def stop(self) -> None:
        if self._runner:
            self._runner.close()


def _forward(queue: WorkQueue, results: SimpleQueue[tuple[int, Group] | BaseException]) -> None:
    """Pass on each group, and at last the error that ends the run. Closing the runner is one."""
    try:
        while True:
            if done := queue.get(timeout=60):
                results.put(done)
    except BaseException as error:
        results.put(error)
