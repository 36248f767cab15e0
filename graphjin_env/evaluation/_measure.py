"""Running a measurement."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import random
from collections.abc import Iterable
from datetime import datetime, timezone
from functools import partial

from .._core.concurrency.threads import off_loop
from .._core.scheduling.queue import WorkQueue
from .._core.storage.jsonl import Path
from .._core.types.checks import require_count
from .._core.types.credentials import without_secrets
from .._core.types.episode import episode_record
from .._core.types.values import Task
from ..errors import FailureKind, GraphJinError, InvalidRequest
from ..runner import Runner
from ._log import LogWriter
from ._record import Plan, Results
from ._run import Run
from ._selection import TaskSample

log = logging.getLogger(__name__)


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

    `label` names the checkpoint. `out` is a run log to write, and `resume` continues it; `repeats` may rise.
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
