"""Batches for a training loop, collected as far ahead of it as its staleness allows.

Each batch takes the next groups in the order drawn, and waits for the slowest of them. A group starts only once it is
sure to be trained on within the staleness. So no row is too old, and speed never decides what is trained on.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean
from typing import Any

from .._core.concurrency.threads import off_loop
from .._core.policies.policy import check_callable
from .._core.storage.jsonl import Path
from .._core.types import server_info, strict_json
from .._core.types.episode import Episode
from .._core.types.failures import require_count
from .._core.types.group import Group, shaped, training_rows
from .._core.types.values import Task
from ..errors import InvalidRequest, RunAborted
from ..runner import Runner
from ._databases import Databases, LabelCheck, Play
from ._log import TrainingLogWriter
from ._metrics import metrics, settled
from ._progress import Adaptive, Curriculum, Epochs, Progress, Selection, UngradedStreak, is_broken

log = logging.getLogger(__name__)

STATE_SCHEMA = "graphjin-env.collector/v1"


@dataclass(frozen=True)
class Batch:
    """The `groups` that weights version `step` trains on, and the `metrics` of all that were played for it."""

    step: int
    groups: list[Group] = field(repr=False)
    metrics: dict[str, float]

    def rows(
        self, *, stage: str = "executor", scale: bool = False, reward: Callable[[Episode], float] | None = None
    ) -> list[dict[str, Any]]:
        """One row for each model call, with its advantage and its `version`. The options are `training_rows`'."""
        return training_rows(self.groups, stage=stage, scale=scale, reward=reward)


class Update:
    """What `updating()` returns, for `with` or `async with`."""

    def __init__(self, block: contextlib.AbstractContextManager[None], on_cancel: Callable[[], None]) -> None:
        self._block, self._on_cancel = block, on_cancel

    def __enter__(self) -> None:
        self._block.__enter__()

    def __exit__(self, *exception: Any) -> None:
        self._block.__exit__(*exception)

    async def __aenter__(self) -> None:
        await off_loop(self.__enter__, on_cancel=self._on_cancel)

    async def __aexit__(self, *exception: Any) -> None:
        await off_loop(partial(self.__exit__, *exception), or_here=True)


class Collector:
    """An endless iterator of batches. It keeps playing while you train, as far ahead as `staleness` allows.

        with Collector(runner, tasks, n=8, groups=4) as collector:
            for batch in collector:
                train(batch.rows())
                with collector.updating():
                    push_weights()

    Under asyncio, write `async with` and `async for`. An async policy then runs on your event loop.

    Args:
        runner: Plays the episodes, in any drive mode. For several databases, give a list with one runner for each.
        tasks: A list, which is played in shuffled epochs, or a Curriculum.
        n: The attempts in a group.
        groups: The groups in a batch.
        staleness: How many versions old a row may be. At 0 no world is held while you have a batch.
        seed: Decides the order of the tasks.
        log: A file that gets every episode, for `report` and `sft`.
        reward: Shapes each graded episode's reward. The rows, the curriculum and the refill go by its result.
        refill: How many more groups a batch may play, in place of those whose rewards tie.
    """

    def __init__(
        self,
        runner: Runner | Sequence[Runner],
        tasks: Iterable[Task | str] | Curriculum,
        n: int = 8,
        groups: int = 4,
        staleness: int = 0,
        seed: int = 0,
        log: Path | None = None,
        reward: Callable[[Episode], float] | None = None,
        refill: int = 0,
    ) -> None:
        self._n, self._groups = require_count("n", n), require_count("groups", groups)
        self._staleness, seed = require_count("staleness", staleness, least=0), require_count("seed", seed, least=0)
        self._log_path, self._reward, self._refill = log, reward, require_count("refill", refill, least=0)
        if reward is not None:
            check_callable("reward", reward)
        if self._refill or isinstance(tasks, Curriculum):
            require_count("n, for a curriculum or a refill to see rewards differ,", n, least=2)
        self._databases = Databases(runner, tasks.tasks if isinstance(tasks, Curriculum) else tasks)
        self._tasks = self._databases.tasks
        count = len(self._tasks)
        self._progress = Progress(
            Adaptive(count, seed, tasks.half_life) if isinstance(tasks, Curriculum) else Epochs(count, seed)
        )
        self._run_id, self._segment = secrets.token_hex(8), secrets.token_hex(8)
        self._plays: list[Play] = []  # For the first tasks that are drawn.
        self._ungraded = UngradedStreak(self._groups)
        self._log: TrainingLogWriter | None = None
        self._version = 0
        self._event_loop: asyncio.AbstractEventLoop | None = None
        self._closed = self._is_updating = self._uses_updating = False
        self._warned_of: set[str] = set()
        self._last_batch = (0.0, 0.0)  # The time, and the world-seconds used by then.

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
        self._refuse_to_block_the_loop("`async for`")
        try:
            return self._collect()
        except BaseException as error:
            if isinstance(error, RunAborted) and self._databases.has_aborted_with(error):
                error.groups = [play.group for play in self._plays if play.group]
            self.close()
            if isinstance(error, StopIteration):  # A `for` loop would take it for the end of training.
                raise RuntimeError("the policy or a callback raised StopIteration") from error
            raise

    def __aiter__(self) -> Collector:
        return self

    async def __anext__(self) -> Batch:
        """Cancelling it closes the collector, which frees every world."""
        self._event_loop = asyncio.get_running_loop()
        return await off_loop(self.__next__, on_cancel=self.close)

    def updating(self, *, wait: bool = True) -> Update:
        """Change the weights inside this block. It holds new policy calls back, and waits for those in flight.

        `wait=False` is for a server that pauses its calls itself, as under `load_weights`. A row's `version` is then
        a lower bound. A model that shares its weights with the optimizer needs the wait.

        Completing it raises the version. If the block fails, the calls stay held until the next batch is asked for.
        """
        return Update(self._updating(wait), self.close)

    @contextlib.contextmanager
    def _updating(self, wait: bool) -> Iterator[None]:
        if self._is_updating:
            raise InvalidRequest("`updating()` is already open")
        if wait:
            self._refuse_to_block_the_loop("`async with collector.updating()`")
        try:
            self._is_updating = self._uses_updating = True
            self._databases.pause(wait=wait)
            yield
        finally:
            self._is_updating = False
        self._version = self.step
        if self._databases.is_open and not self._closed:
            self._databases.resume(self._version)
            if self._staleness:
                self._start_groups(self._groups)

    def state_dict(self) -> dict[str, Any]:
        """Plain JSON to keep beside a checkpoint. Take it after training on a batch: it counts that batch as done."""
        first, *others = [provenance["identity"] for provenance in self._databases.provenances]
        return {
            "schema_version": STATE_SCHEMA,
            "run_id": self._run_id,
            "identity": first,
            **({"other_identities": others} if others else {}),
            "tasks": [task.task_id for task in self._tasks],
            **self._progress.to_json(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state_dict()`, before the first batch. Groups that were in flight are played again."""
        if self._databases.is_open or self._closed:
            raise InvalidRequest("load the state before asking for the first batch")
        if not isinstance(state, Mapping) or state.get("schema_version") != STATE_SCHEMA:
            raise InvalidRequest(f"this is not a {STATE_SCHEMA} state, as `state_dict()` returns")
        try:
            _require_the_same_work(state, self.state_dict())
            progress, run_id = self._progress.restored(state, len(self._tasks)), strict_json.field(state, "run_id", str)
        except (LookupError, TypeError, ValueError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise InvalidRequest(f"cannot load the state: {cause}") from None
        self._progress, self._run_id, self._version = progress, run_id, progress.step
        self._ungraded = UngradedStreak(self._groups, is_resumed=progress.step > 0)

    def close(self) -> None:
        """Free every world, and close the log. It can be called twice. The runner stays open, and the state valid."""
        self._closed = True
        try:
            self._databases.close()
        finally:
            if self._log:
                self._log.close()

    def __enter__(self) -> Collector:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Collector:
        self._event_loop = asyncio.get_running_loop()
        return self

    async def __aexit__(self, *_: object) -> None:
        await off_loop(self.close, or_here=True)

    def _refuse_to_block_the_loop(self, remedy: str) -> None:
        try:
            running = asyncio.get_running_loop()
        except RuntimeError:
            return
        if running is self._event_loop:
            raise InvalidRequest(f"this would block the event loop that the policy runs on: use {remedy}")

    def _open(self) -> None:
        self._databases.open(self._event_loop)
        self._labels = LabelCheck(self.step, self._databases.loaded_labels)
        if self._log_path is not None:
            self._log = TrainingLogWriter(self._log_path, self._databases.provenances)
            settings = {"n": self._n, "groups": self._groups, "staleness": self._staleness, "refill": self._refill}
            settings |= {"is_shaped": self._reward is not None}
            self._log.start(self._run_id, self._segment, self._progress, self._tasks, settings)
        self._last_batch = time.monotonic(), 0.0

    def _collect(self) -> Batch:
        if not self._databases.is_open:
            self._open()
        if self._closed:  # By another thread, before there was anything to stop.
            raise InvalidRequest("the collector was closed")
        asked = time.monotonic()
        if not self._uses_updating:
            self._version = self.step
        self._databases.resume(self._version)
        played = self._play_a_batch()
        groups = [group for group, _ in played]
        self._labels.require_right_weights(self.step, groups)
        kept = [group for group, is_replaced in played if not is_replaced]
        databases = [play.database for play in self._plays[: len(played)]]
        progress = self._progress.after_batch(groups, self._segment)
        figures = metrics(groups) | self._pass_rates(groups, databases) | self._pace(kept, asked)
        figures |= {"groups_played": len(groups), "tasks_set_aside": len(progress.set_aside)}
        self._warn_of(groups, figures)
        batch = Batch(self.step, kept, figures)
        if self._log:
            self._log.write_batch(batch.step, played, databases, figures)
        del self._plays[: len(played)]
        self._progress = progress
        return batch

    def _play_a_batch(self) -> list[tuple[Group, bool]]:
        """Each group that the next batch takes, and whether a further one replaces it."""
        counted = 0
        while True:
            selection, wanted = Selection(self._refill), self._groups
            played: list[tuple[Group, bool] | None] = []
            while len(played) < wanted:
                self._start_groups(wanted)
                group = self._shaped(self._plays[len(played)])
                is_replaced = group is not None and selection.replaces(group)
                wanted += is_replaced
                played.append(None if group is None else (group, is_replaced))
            while counted < len(played) and (finished := played[counted]):
                self._ungraded.add(finished[0])
                counted += 1
            if counted == len(played):
                return list(filter(None, played))
            self._databases.finish_one(self._plays[counted].database)

    def _start_groups(self, for_this_batch: int) -> None:
        """Start those for the next batch, and as many more as are sure to be taken within the staleness."""
        count = for_this_batch + self._staleness * self._groups
        self._progress = progress = self._progress.with_drawn(count)
        for position in range(len(self._plays), count):
            task = self._tasks[progress.drawn[position]]
            self._plays.append(self._databases.start(task, self._n, progress.played + position))

    def _shaped(self, play: Play) -> Group | None:
        """A group is shaped when its batch is being collected, so that the function sees the step that it is for."""
        if play.group and self._reward and not play.is_shaped:
            play.group, play.is_shaped = shaped(play.group, self._reward), True
        return play.group

    def _pass_rates(self, groups: list[Group], databases: list[int]) -> dict[str, float]:
        passes: dict[str, list[bool]] = {}
        for group, database in zip(groups, databases, strict=True) if self._databases.runners[1:] else ():
            passes.setdefault(f"pass_rate/database/{database}", []).extend(one.passed for one in settled(group))
        return {name: fmean(values) for name, values in sorted(passes.items()) if values}

    def _pace(self, groups: list[Group], asked: float) -> dict[str, float]:
        """How old the batch is, and how busy the worlds and the trainer have been since the one before."""
        (then, used_then), now, used = self._last_batch, time.monotonic(), self._databases.world_seconds
        self._last_batch = now, used
        in_use = (used - used_then) / ((now - then) * max(1, self._databases.capacity) or 1)
        lags = [self.step - episode.version for group in groups for episode in group if episode.version is not None]
        return {
            **({"lag/mean": fmean(lags), "lag/max": max(lags)} if lags else {}),
            "worlds_in_use": min(1.0, max(0.0, in_use)),
            "seconds/waited": now - asked,
            "seconds/step": now - then,
        }

    def _warn_of(self, groups: list[Group], figures: Mapping[str, float]) -> None:
        for group in filter(is_broken, groups):
            name, fault = group.task.slug or group.task.task_id, group[0].error
            advice = "`tasks_set_aside` counts such tasks, which are tried again now and then"
            self._warn_once("broken", f"setting {name} aside, because every attempt failed ({fault}); {advice}")
        if (lag := figures.get("lag/max", 0)) > self._staleness:
            cause = f"the last `updating()` that was completed was at step {self._version}"
            self._warn_once("lag", f"batch {self.step} has a lag of {lag}, past staleness={self._staleness}: {cause}")

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned_of:
            self._warned_of.add(topic)
            log.warning("%s", message)
            if self._log:
                self._log.write_warning(self.step, message)


def _require_the_same_work(state: Mapping[str, Any], ours: Mapping[str, Any]) -> None:
    if list(state["tasks"]) != ours["tasks"]:
        raise ValueError(f"it has {len(state['tasks'])} tasks, which are not these {len(ours['tasks'])} in order")
    theirs, our_own = ([one["identity"], *one.get("other_identities", ())] for one in (state, ours))
    if len(theirs) != len(our_own):
        raise ValueError(f"it is for {len(theirs)} runners, and this collector has {len(our_own)}")
    for identities in zip(theirs, our_own, strict=True):
        if differences := server_info.differences(*identities):
            raise ValueError(f"its servers and these differ in {', '.join(differences)}")
