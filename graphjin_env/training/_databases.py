"""A collector's runners, one for each database, with checks on what they serve and on which weights answer."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass
from typing import Any

from .._core.policies.training import Call, answering
from .._core.scheduling.queue import WorkQueue
from .._core.transport.endpoint import as_tasks, name_of
from .._core.types import server_info
from .._core.types.group import Group
from .._core.types.values import Task, labels_of
from ..errors import FailureKind, InvalidRequest, PolicyError, RunAborted
from ..pool import Pool
from ..runner import Runner, has_batched_policy, labels_loaded_for

_PATIENCE_SECONDS = 1800.0  # Stopping a training run costs more than waiting for a server to come back.


@dataclass(eq=False)
class Play:
    """One group, from when it is started."""

    database: int
    group: Group | None = None
    is_shaped: bool = False


class Databases:
    def __init__(self, runners: Runner | Sequence[Runner], tasks: Iterable[Task | str]) -> None:
        self.runners = list(runners) if isinstance(runners, Sequence) else [runners]
        if not self.runners:
            raise InvalidRequest("runner must be a Runner or a list of them, and the list is empty")
        for runner in self.runners:
            if not isinstance(runner, Runner):
                raise InvalidRequest(f"runner must be a Runner or a list of them, not {type(runner).__name__}")
            require_training_side(runner)
        self._queues: list[WorkQueue] = []
        self._unfinished: dict[tuple[int, int], Play] = {}  # By database and ticket.
        self._serving: dict[str, list[int]] = {}  # The databases that serve each task id.
        self.tasks = self._find_among_several(tasks) if self.runners[1:] else self.runners[0].tasks(tasks)
        if not self.tasks:
            raise InvalidRequest("there are no tasks to collect")

    @property
    def is_open(self) -> bool:
        return bool(self._queues)

    @property
    def provenances(self) -> list[dict[str, Any]]:
        """Each policy describes how it samples for training."""
        return answering(Call(is_for_training=True), lambda: [runner.provenance for runner in self.runners])

    @property
    def loaded_labels(self) -> set[str]:
        return {label for runner in self.runners for label in labels_loaded_for(runner)}

    @property
    def capacity(self) -> int:
        return sum(runner.capacity for runner in self.runners)

    @property
    def world_seconds(self) -> float:
        return sum(queue.world_seconds for queue in self._queues)

    def open(self, loop: asyncio.AbstractEventLoop | None) -> None:
        """Async policies run on `loop`, if there is one. A batched policy runs on the thread that waits for it."""
        for runner in self.runners:
            its_loop = None if has_batched_policy(runner) else loop
            self._queues.append(runner.queue(loop=its_loop, patience=_PATIENCE_SECONDS, train=True))

    def start(self, task: Task, n: int, number: int) -> Play:
        """Start the run's `number`-th group. Databases that serve the same task take turns."""
        serving = self._serving.get(task.task_id, [0])
        play = Play(serving[number % len(serving)])
        ticket = self._queues[play.database].submit(task, n, name=f"group {number}")
        self._unfinished[play.database, ticket] = play
        return play

    def finish_one(self, database: int) -> None:
        """Wait for whichever of this database's groups completes next."""
        done = self._queues[database].get()
        assert done
        self._unfinished.pop((database, done[0])).group = done[1]

    def has_aborted_with(self, error: RunAborted) -> bool:
        return any(queue.aborted is error for queue in self._queues)

    def pause(self, *, wait: bool) -> None:
        for queue in self._queues:
            queue.pause(wait=wait)

    def resume(self, version: int) -> None:
        for queue in self._queues:
            queue.resume(version=version)

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for queue in self._queues:
                stack.callback(queue.close)

    def _find_among_several(self, wanted: Iterable[Task | str]) -> list[Task]:
        self._require_agreement()
        named: dict[str, dict[str, Task]] = {}
        for database, runner in enumerate(self.runners):
            for task in runner.tasks():
                self._serving.setdefault(task.task_id, []).append(database)
                for name in task.task_id, task.slug:
                    named.setdefault(name, {}).setdefault(task.task_id, task)
        found: list[Task] = []
        for name in map(name_of, as_tasks(wanted)):
            if not (matches := named.get(name)):
                raise InvalidRequest(f"none of the runners serves the task {name!r}", code="unknown_task")
            if len(matches) > 1:
                raise InvalidRequest(f"{len(matches)} tasks share the slug {name!r}; use an id: {', '.join(matches)}")
            found += matches.values()
        for database, runner in enumerate(self.runners):  # Each learns with which tasks it may probe.
            runner.tasks([task for task in found if database in self._serving[task.task_id]])
        return found

    def _require_agreement(self) -> None:
        rewards = [{name: its[name] for name in ("reward_version", "reward_profile")} for its in self.provenances]
        for number, (runner, reward) in enumerate(zip(self.runners, rewards, strict=True)):
            if differences := server_info.differences(rewards[0], reward):
                raise InvalidRequest(f"the rewards of runners 0 and {number} differ in {', '.join(differences)}")
            if has_batched_policy(runner):
                remedy = "serve the model with vLLM or SGLang, or use one runner"
                raise InvalidRequest(
                    f"a batched policy answers one runner at a time, so the others would stall: {remedy}"
                )


_UNLABELLED = "default"  # What vLLM and SGLang call the weights that they were started with.


def require_training_side(source: Runner | Pool) -> None:
    """Refuse a runner or a pool whose servers serve the held-out side. A collector and every port call this."""
    for server in source.provenance["servers"]:
        if server_info.side(server["health"]) == "eval":
            raise InvalidRequest(
                f"{server['url']} serves the held-out side, and training on it would spoil every later measurement. "
                "Train on a server that was started with GJ_ENV_SIDE=train (the sandbox: --side train)",
                url=server["url"],
            )


class LabelCheck:
    """Compares the inference server's labels with the versions that a collector gives its rows.

    Once a policy has loaded weights, it checks each answer itself. This covers the time before that, and other loaders.
    `chosen` are the labels that the user has loaded for a new run to start from.
    """

    def __init__(self, first_step: int, chosen: Set[str]) -> None:
        self._first_step = first_step
        self._starting_labels = {str(first_step)} | (set() if first_step else {_UNLABELLED, *chosen})
        self._labelled_since: dict[str, int] = {}  # By stage, the first step whose batch had labelled weights.

    def require_right_weights(self, step: int, groups: Iterable[Group]) -> None:
        turns = [turn for group in groups for episode in group for turn in episode.turns if turn.completion.token_ids]
        answers = {(turn.stage, turn.version or 0, label) for turn in turns for label in labels_of(turn.completion)}
        for stage, version, label in sorted(answers):
            # The first batch ends before any update, so it shows which weights the run really starts from.
            if step == self._first_step and label not in self._starting_labels and _is_a_version(label):
                raise _wrong_weights(label, version, "it has restarted, or holds the weights of another step or run")
            if label == _UNLABELLED and version > self._labelled_since.get(stage, version):
                raise _wrong_weights(label, version, "it has restarted, or a replica missed an update")
            if label != _UNLABELLED:
                self._labelled_since.setdefault(stage, step)


def _is_a_version(label: str) -> bool:
    """Any other label is a name that the user gave, which says nothing about the step."""
    return label == _UNLABELLED or label.isdecimal()


def _wrong_weights(label: str, version: int, cause: str) -> RunAborted:
    message = (
        f"the model's server answered with the weights {label!r:.40} where version {version} was due: {cause}. "
        "Before the first batch, call `load_weights(policy, checkpoint, version=collector.step)`. "
        "Give a helper that is not trained `train=False`"
    )
    return RunAborted(PolicyError(message, kind=FailureKind.POLICY_REFUSED))
