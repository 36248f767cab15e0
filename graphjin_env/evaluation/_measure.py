"""Running a measurement: choosing its tasks, playing them, and writing or resuming its log."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import hashlib
import logging
import os
import random
from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import datetime, timezone
from functools import partial
from typing import Any

from .._core.concurrency.threads import off_loop
from .._core.scheduling.queue import WorkQueue
from .._core.storage.files import AppendLog
from .._core.storage.jsonl import BadRecord, Path
from .._core.transport.endpoint import TaskIndex
from .._core.types import server_info
from .._core.types.credentials import without_secrets
from .._core.types.episode import episode_record
from .._core.types.failures import require_count
from .._core.types.values import Task, counted
from ..errors import FailureKind, GraphJinError, InvalidRequest
from ..runner import Runner
from ._record import REPEATS_SCHEMA, RUN_SCHEMA, STOPPED_SCHEMA, TASKS_SCHEMA, Plan, Results, changed_settings
from ._run import Run, load_run, open_run, results_of

log = logging.getLogger(__name__)


class TaskSample(list[Task]):
    """Tasks that a limit chose from a larger number. `measure` gives no interval for these."""

    def __init__(self, tasks: Iterable[Task], sampled_from: int) -> None:
        super().__init__(tasks)
        self.sampled_from = sampled_from


def choose_tasks(
    url: str,
    served: Sequence[Task],
    *,
    names: Sequence[str] = (),
    categories: Sequence[str] = (),
    difficulties: Sequence[str] = (),
    families: Sequence[str] = (),
    limit: int = 0,
    resuming: Path | None = None,
) -> list[Task]:
    """The tasks that match every filter, or a sample of `limit` of them. An empty filter and a limit of 0 mean all.

    `resuming` is a run log. A sample starts with the tasks that it already has.
    """
    if not served:
        raise GraphJinError(f"{url} serves no tasks", url=url)
    tasks = list(dict.fromkeys(map(TaskIndex(url, served).find, names)) or served)
    for attribute, wanted in ("category", categories), ("difficulty", difficulties), ("family", families):
        known = sorted({getattr(task, attribute) for task in served})
        if unknown := set(wanted) - set(known):
            raise InvalidRequest(
                f"no task has the {attribute} {min(unknown)!r}; there are {', '.join(known) or 'none'}"
            )
        tasks = [task for task in tasks if getattr(task, attribute) in (wanted or known)]
    if not tasks:
        filters = " and ".join(" or ".join(wanted) for wanted in (names, categories, difficulties, families) if wanted)
        raise InvalidRequest(f"there are no tasks that are {filters}")
    if not 0 < limit < len(tasks):
        return tasks
    logged: Collection[str] = ()
    if resuming is not None:
        with contextlib.suppress(GraphJinError, OSError):  # the log's writer says what is wrong with it
            logged = results_of(load_run(resuming)).outcomes
    return TaskSample(_sample(tasks, limit, logged), len(tasks))


def _sample(tasks: Sequence[Task], size: int, first_ids: Collection[str]) -> list[Task]:
    """One task from each category in turn, the same on every run, and in the order given.

    It always holds the easiest plain question, so that a sample of one neither writes nor calls for a refusal.
    """
    plain = min(tasks, key=lambda task: (task.writes, task.category == "refusal", task.difficulty))
    categories: dict[str, list[Task]] = {}
    for task in sorted(tasks, key=lambda task: (task != plain, hashlib.sha256(ascii(task.task_id).encode()).digest())):
        categories.setdefault(task.category, []).append(task)
    turns = {task: turn for members in categories.values() for turn, task in enumerate(members)}
    chosen = set(sorted(turns, key=lambda task: (task.task_id not in first_ids, turns[task]))[:size])
    return [task for task in tasks if task in chosen]


def measure(
    runner: Runner,
    *,
    repeats: int = 3,
    tasks: Iterable[Task | str] | None = None,
    label: str = "",
    out: Path | None = None,
    resume: bool = False,
) -> Run:
    """Attempt each of `tasks` (by default, all that are served) `repeats` times.

    `label` names the checkpoint. `out` is a run log to write, and `resume` continues it, with more repeats
    or tasks if you like.
    If grading becomes impossible, the run ends early and is still returned: read `summary.graded` and
    `summary.warnings` before `summary.pass_rate`.
    """
    return _measure(runner, runner.queue(), repeats, tasks, label, out, resume)


async def measure_async(
    runner: Runner,
    *,
    repeats: int = 3,
    tasks: Iterable[Task | str] | None = None,
    label: str = "",
    out: Path | None = None,
    resume: bool = False,
) -> Run:
    """`measure` for asyncio. An async policy runs on this loop. Cancelling frees every world, and keeps the log."""
    queue = await off_loop(partial(runner.queue, loop=asyncio.get_running_loop()))
    return await off_loop(partial(_measure, runner, queue, repeats, tasks, label, out, resume), on_cancel=queue.close)


def _measure(
    runner: Runner,
    queue: WorkQueue,
    repeats: int,
    tasks: Iterable[Task | str] | None,
    label: str,
    out: Path | None,
    resume: bool,
) -> Run:
    with contextlib.ExitStack() as stack:
        stack.callback(queue.close)
        repeats = require_count("repeats", repeats)
        if resume and out is None:
            raise InvalidRequest("resuming needs the run log to continue: give it with `out=`")
        if not (chosen := {task.task_id: task for task in runner.tasks(tasks)}):
            raise InvalidRequest("there are no tasks to measure")
        now = datetime.now(timezone.utc).isoformat(timespec="seconds")
        sampled_from = tasks.sampled_from if isinstance(tasks, TaskSample) else 0
        plan = Plan(label, now, repeats, runner.provenance, list(chosen.values()), sampled_from=sampled_from)
        writer = None if out is None else stack.enter_context(contextlib.closing(LogWriter(out, plan, resume=resume)))
        results = writer.results if writer else Results(plan)
        if not (remaining := _remaining(results)):
            log.warning("nothing was played: %s is complete, with results measured at %s", out, results.plan.created_at)
        try:
            for task, repeat in remaining:
                queue.submit(task, first_repeat=repeat)
            for _, [episode] in iter(queue.get, None):
                results.add(episode)
                if writer:
                    writer.write(episode_record(episode, plan.health))
        except BaseException as error:
            results.stopped = without_secrets(_reason_for(error))
            if writer:
                writer.note_stop(results.stopped)
            if error is not queue.aborted or queue.aborted.kind is FailureKind.CANCELLED:
                raise
            log.info("the measurement stopped early: %s", error)
    if out is not None and not resume and not any(results.outcomes.values()):
        os.remove(out)  # it holds nothing
        out = None
    return Run(results, out)


def _reason_for(error: BaseException) -> str:
    if isinstance(error, GraphJinError):
        return str(error)
    return f"{type(error).__name__}: {error}" if isinstance(error, Exception) else "it was interrupted"


def _remaining(results: Results) -> list[tuple[Task, int]]:
    """Every task once before any task twice, shuffled, so that a run that is cut short is a fair sample."""
    tasks = results.plan.tasks
    return [
        (task, repeat)
        for repeat in range(1, results.plan.repeats + 1)
        for task in random.Random(repeat).sample(tasks, len(tasks))
        if not results.is_settled(task.task_id, repeat)
    ]


class LogWriter(AppendLog):
    """Opens and locks the log. `results` holds what it already had. A log without episodes is started afresh."""

    def __init__(self, path: Path, plan: Plan, *, resume: bool) -> None:
        super().__init__(path)
        try:
            if self.is_blank(RUN_SCHEMA) or _has_only_a_plan(path):
                self.clear()
                self.write(plan.to_json())
                self.results = Results(plan)
            elif resume:
                self.results = self._resume(plan)
            else:
                raise InvalidRequest(f"{path} already exists: continue it with `resume=True`, or choose another name")
        except BaseException:
            self.close()
            raise

    def note_stop(self, reason: str) -> None:
        """The stop may have cut a record off, or may be that the disk is full."""
        with contextlib.suppress(GraphJinError, OSError):
            self.mend()
            self.write({"schema_version": STOPPED_SCHEMA, "reason": reason})

    def _resume(self, plan: Plan) -> Results:
        results = results_of(load_run(self.path))
        if differences := results.plan.differences(plan) + list(_changes(results, plan)):
            said = ", ".join(differences)
            hint = ". If that is no setting, give the policy a `describe()` without it" * ("reads." in said)
            raise InvalidRequest(f"cannot resume {self.path}: it and this run differ in {said}{hint}")
        if plan.repeats < (repeats := results.plan.repeats):
            raise InvalidRequest(f"cannot resume {self.path} with fewer repeats: `repeats=` must be {repeats} or more")
        if dropped := results.outcomes.keys() - {task.task_id for task in plan.tasks}:
            example = next(task.slug or task.task_id for task in results.plan.tasks if task.task_id in dropped)
            lacking = f"this run lacks {counted(len(dropped), 'task')} of it, such as {example}"
            raise InvalidRequest(f"cannot resume {self.path}: tasks can only be added, and {lacking}")
        for caution in server_info.cautions(results.plan.health, plan.health):
            log.warning("resuming %s, although %s", self.path, caution)
        self.mend()
        if plan.repeats > repeats:
            log.warning("raising the repeats of %s from %d to %d", self.path, repeats, plan.repeats)
            self.write({"schema_version": REPEATS_SCHEMA, "repeats": plan.repeats})
            results.raise_repeats(plan.repeats)
        if len(plan.tasks) > len(results.plan.tasks):
            log.warning("raising the tasks of %s from %d to %d", self.path, len(results.plan.tasks), len(plan.tasks))
            added = {name: plan.to_json()[name] for name in ("tasks", "sampled_from", "provenance")}
            self.write({"schema_version": TASKS_SCHEMA, **added})
            results.grow_to(plan.tasks, plan.sampled_from)
        elif plan.is_sample:  # An earlier release's log does not say so.
            results.plan = dataclasses.replace(results.plan, sampled_from=plan.sampled_from)
        results.stopped = ""
        return results


def _has_only_a_plan(path: Path) -> bool:
    try:
        return next(open_run(path)[1], None) is None
    except BadRecord:
        return False


def _changes(logged: Results, plan: Plan) -> Iterator[str]:
    """Each setting that differs, with its two values unless they are prompts or digests."""
    before, now = _settings(logged.plan), _settings(plan)
    if logged.plan.revision < 2:  # Such a log says less about the policy, but it has all the sampling options.
        now = {name: value for name, value in now.items() if name in before or ".options." in name}
    for name, (one, other) in changed_settings(before, now).items():
        is_hidden = name.startswith("policy.") and any(len(str(value).split()) > 1 for value in (one, other))
        yield name if is_hidden else f"{name} ({one!r} and {other!r})"


def _settings(plan: Plan) -> dict[str, Any]:
    """What must not change within one log."""
    return {**plan.settings, "label": plan.label, "side": server_info.side(plan.health)}
