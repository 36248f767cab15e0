"""Running a measurement."""

from __future__ import annotations

import contextlib
import logging
import os
import random
from collections.abc import Iterable
from datetime import datetime, timezone

from .._model._checks import require_count
from .._model._episode import Episode
from .._model._values import Task
from .._storage._jsonl import Path
from ..errors import FailureKind, InvalidRequest, RunAborted
from ..runner import Runner
from ._log import LogWriter
from ._record import Plan, Results, episode_record
from ._run import Run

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
    """Attempt each task (by default, all that are served) `repeats` times on the runner's whole pool.

    `out` is a run log to write, and `resume` continues it. If grading becomes impossible, the run ends early and
    is still returned: read `summary.graded` and `summary.warnings` before you trust `summary.pass_rate`.
    """
    repeats = require_count("repeats", repeats)
    if resume and out is None:
        raise InvalidRequest("resuming needs the run log to continue: give it with --out")
    chosen = {task.task_id: task for task, _ in runner._orders(runner.tasks() if tasks is None else tasks, 1)}
    if not chosen:
        raise InvalidRequest("there are no tasks to measure")
    now = datetime.now(timezone.utc).isoformat(timespec="seconds")
    plan = Plan(label, now, repeats, runner.provenance, list(chosen.values()))

    with contextlib.nullcontext() if out is None else contextlib.closing(LogWriter(out, plan, resume=resume)) as writer:
        results = writer.results if writer else Results(plan)

        def keep(episode: Episode) -> None:
            results.add(episode)
            if writer:
                writer.write(episode_record(episode, plan.health))

        try:
            runner._run_each(_remaining(results), keep)
        except RunAborted as aborted:
            if aborted.kind is FailureKind.CANCELLED:
                raise
            log.info("the measurement stopped early: %s", aborted)
            results.stopped = str(aborted)
    if out is not None and not resume and not any(results.outcomes.values()):
        os.remove(out)  # or a mistyped model's name would block this path for the corrected run
        out = None
    return Run(results, out)


def _remaining(results: Results) -> list[tuple[Task, int]]:
    """Every task once before any task twice, shuffled, so that a run that is cut short is a fair sample."""
    tasks = results.plan.tasks
    return [
        (task, repeat)
        for repeat in range(1, results.plan.repeats + 1)
        for task in random.Random(repeat).sample(tasks, len(tasks))
        if not results.is_settled(task.task_id, repeat)
    ]
