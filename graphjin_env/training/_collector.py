"""Batches for a training loop, collected as far ahead of it as its staleness allows.

Batch k is always the groups that were drawn k-th. They start once the weights are version k - staleness, and the batch
waits for the slowest of them. So no row is too old, no group is dropped, and speed never decides what is trained on.
"""

from __future__ import annotations

import contextlib
import copy
import secrets
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

from .._model import _health, _json
from .._model._checks import require_count
from .._model._episode import Episode
from .._model._group import Group, training_rows
from .._model._values import Task
from .._scheduling._queue import WorkQueue
from .._storage._jsonl import Path
from ..errors import InvalidRequest, RunAborted
from ..runner import Runner
from ._log import TrainingLogWriter
from ._metrics import metrics
from ._order import Adaptive, Curriculum, Epochs

STATE_SCHEMA = "graphjin-env.collector/v1"
_PATIENCE_SECONDS = 1800.0  # Stopping a training run costs more than waiting for a server to come back.


@dataclass(frozen=True)
class Batch:
    """The `groups` that weights version `step` trains on, and their `metrics` for a tracker."""

    step: int
    groups: list[Group] = field(repr=False)
    metrics: dict[str, float]

    def rows(
        self, *, stage: str = "executor", scale: bool = False, reward: Callable[[Episode], float] | None = None
    ) -> list[dict[str, Any]]:
        """One row for each model call, with its advantage and its `version`. The options are `training_rows`'."""
        return training_rows(self.groups, stage=stage, scale=scale, reward=reward)


class _Progress(NamedTuple):
    """What a state holds. It is replaced whole and never changed, so that Ctrl-C cannot leave it half updated."""

    step: int
    order: Epochs
    drawn: tuple[int, ...] = ()  # The tasks of the batches to come.


class Collector:
    """An endless iterator of batches. It keeps playing while you train, as far ahead as `staleness` allows.

        with Collector(runner, tasks, n=8, groups=4) as collector:
            for batch in collector:
                train(batch.rows())
                with collector.updating():
                    push_weights()

    Args:
        runner: Plays the episodes, in any drive mode.
        tasks: A list, which is played in shuffled epochs, or a Curriculum.
        n: The attempts in a group.
        groups: The groups in a batch.
        staleness: How many versions old a row may be. At 0 no world is held while you have a batch.
        seed: Decides the order of the tasks.
        log: A file that gets every episode, for `report` and `sft`.
    """

    def __init__(
        self,
        runner: Runner,
        tasks: Iterable[Task | str] | Curriculum,
        n: int = 8,
        groups: int = 4,
        staleness: int = 0,
        seed: int = 0,
        log: Path | None = None,
    ) -> None:
        if not isinstance(runner, Runner):
            raise InvalidRequest(f"runner must be a Runner, not {type(runner).__name__}")
        self._runner, self._log_path = runner, log
        self._n, self._groups = require_count("n", n), require_count("groups", groups)
        self._staleness, seed = require_count("staleness", staleness, least=0), require_count("seed", seed, least=0)
        self._tasks = runner.tasks(tasks.tasks if isinstance(tasks, Curriculum) else tasks)
        if not self._tasks:
            raise InvalidRequest("there are no tasks to collect")
        order = Epochs(len(self._tasks), seed)
        if isinstance(tasks, Curriculum):
            require_count("n, for a curriculum to see rewards differ,", n, least=2)
            order = Adaptive(len(self._tasks), seed, tasks.half_life)
        self._run_id = secrets.token_hex(8)
        self._progress = _Progress(0, order)
        self._tickets: deque[int] = deque()  # Of the first tasks that are drawn, which have been submitted.
        self._finished: dict[int, Group] = {}  # by ticket
        self._queue: WorkQueue | None = None
        self._log: TrainingLogWriter | None = None
        self._closed = self._is_updating = False
        self._last_batch = (0.0, 0.0)  # the time, and the queue's world_seconds

    @property
    def step(self) -> int:
        """The number of the next batch."""
        return self._progress.step

    def __iter__(self) -> Collector:
        return self

    def __next__(self) -> Batch:
        if self._closed or self._is_updating:
            state = "closed" if self._closed else "inside `updating()`, where no policy call can run"
            raise InvalidRequest(f"there is no next batch while the collector is {state}")
        try:
            return self._collect(self._queue or self._start())
        except BaseException as error:
            if self._queue and error is self._queue.aborted and isinstance(error, RunAborted):
                error.groups = [self._finished[ticket] for ticket in sorted(self._finished)]
            self.close()
            if isinstance(error, StopIteration):  # A `for` loop would take it for the end of training.
                raise RuntimeError("the policy or a callback raised StopIteration") from error
            raise

    @contextlib.contextmanager
    def updating(self, *, wait: bool = True) -> Iterator[None]:
        """Change the weights inside this block. It holds new policy calls back, and waits for those in flight.

        `wait=False` is for a server that pauses its calls itself, as under `load_weights`. A row's `version` is then
        a lower bound. A model that shares its weights with the optimizer needs the wait.

        Leaving it raises the version. If the block fails, the calls stay held until the next batch is asked for.
        """
        if self._is_updating:
            raise InvalidRequest("`updating()` is already open")
        self._is_updating = True
        try:
            if self._queue:
                self._queue.pause(wait=wait)
            yield
        finally:
            self._is_updating = False
        if self._queue and not self._closed:
            self._catch_up(self._queue, start_more=self._staleness > 0)

    def state_dict(self) -> dict[str, Any]:
        """Plain JSON to keep beside a checkpoint. Take it after training on a batch: it counts that batch as done."""
        return {
            "schema_version": STATE_SCHEMA,
            "run_id": self._run_id,
            "step": self.step,
            "identity": self._runner.provenance["identity"],
            "tasks": [task.task_id for task in self._tasks],
            "drawn": list(self._progress.drawn),
            "order": self._progress.order.state(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state_dict()`, before the first batch. Groups that were in flight are played again."""
        if self._queue or self._closed:
            raise InvalidRequest("load the state before asking for the first batch")
        if not isinstance(state, Mapping) or state.get("schema_version") != STATE_SCHEMA:
            raise InvalidRequest(f"this is not a {STATE_SCHEMA} state, as `state_dict()` returns")
        ours = self.state_dict()
        try:
            if list(state["tasks"]) != ours["tasks"]:
                raise ValueError(f"it has {len(state['tasks'])} tasks, which are not these {len(self._tasks)} in order")
            if differences := _health.differences(state["identity"], ours["identity"]):
                raise ValueError(f"its servers and these differ in {', '.join(differences)}")
            order = copy.deepcopy(self._progress.order)
            order.restore(state["order"])
            drawn = tuple(require_count("a drawn task", task, least=0) for task in state["drawn"])
            if max(drawn, default=0) >= len(self._tasks):
                raise ValueError("a drawn task is out of range")
            run_id, step = _json.field(state, "run_id", str), require_count("step", state["step"], least=0)
        except (LookupError, TypeError, ValueError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise InvalidRequest(f"cannot load the state: {cause}") from None
        self._progress, self._run_id = _Progress(step, order, drawn), run_id

    def close(self) -> None:
        """Free every world, and close the log. It can be called twice. The runner stays open, and the state valid."""
        self._closed = True
        try:
            if self._queue:
                self._queue.close()
        finally:
            if self._log:
                self._log.close()

    def __enter__(self) -> Collector:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self) -> WorkQueue:
        self._queue = self._runner.queue(patience=_PATIENCE_SECONDS)
        if self._log_path is not None:
            settings = {"n": self._n, "groups": self._groups, "staleness": self._staleness}
            about = {**settings, "provenance": self._runner.provenance}
            self._log = TrainingLogWriter(self._log_path, self._run_id, self.step, self._tasks, about)
        self._last_batch = time.monotonic(), 0.0
        return self._queue

    def _catch_up(self, queue: WorkQueue, *, start_more: bool) -> None:
        """The weights have been trained on every batch so far. Start what they may answer."""
        queue.resume(version=self.step)
        wanted = (self._staleness + 1) * self._groups if start_more else 0
        step, order, drawn = self._progress
        if len(drawn) < wanted:
            order = copy.deepcopy(order)
            drawn += tuple([order.draw() for _ in range(len(drawn), wanted)])
            self._progress = _Progress(step, order, drawn)
        for task in drawn[len(self._tickets) : wanted]:
            self._tickets.append(queue.submit(self._tasks[task], self._n))

    def _collect(self, queue: WorkQueue) -> Batch:
        asked = time.monotonic()
        self._catch_up(queue, start_more=True)
        due = [self._tickets[position] for position in range(self._groups)]
        while not all(ticket in self._finished for ticket in due):
            done = queue.get()
            assert done  # a due group is pending
            self._finished[done[0]] = done[1]
        groups = [self._finished[ticket] for ticket in due]
        batch = Batch(self.step, groups, metrics(groups) | self._pace(queue, groups, asked))
        if self._log:
            self._log.write_batch(batch.step, groups, batch.metrics)
        step, order, drawn = self._progress
        order = copy.deepcopy(order)
        for task, group in zip(drawn, groups, strict=False):
            del self._finished[self._tickets.popleft()]
            order.observe(task, group)
        self._progress = _Progress(step + 1, order, drawn[self._groups :])
        return batch

    def _pace(self, queue: WorkQueue, groups: list[Group], asked: float) -> dict[str, float]:
        """How old the batch is, and how busy the worlds and the trainer have been since the one before."""
        (then, used_then), now, used = self._last_batch, time.monotonic(), queue.world_seconds
        self._last_batch = now, used
        in_use = (used - used_then) / ((now - then) * max(1, self._runner.capacity) or 1)
        lags = [self.step - episode.version for group in groups for episode in group if episode.version is not None]
        return {
            **({"lag/mean": fmean(lags), "lag/max": max(lags)} if lags else {}),
            "worlds_in_use": min(1.0, max(0.0, in_use)),
            "seconds/waited": now - asked,
            "seconds/step": now - then,
        }
