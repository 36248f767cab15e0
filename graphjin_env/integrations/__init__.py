"""One thin module a framework. Each imports its framework, and nothing else in this package imports them.

This file has the rules that hold in every port. None of its names is public.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from typing import Any

from .. import Episode, GraphJinError, InvalidRequest, Pool, Runner, Task
from .._core.storage.files import replacing
from ..training import require_training_side

__all__: list[str] = []


def require_reward(episode: Episode) -> float:
    """The reward to train on. An episode without one raises, because frameworks read a missing reward as 0."""
    if (reward := episode.training_reward) is not None:
        return reward
    if episode.error:
        raise GraphJinError(f"an episode of {episode.task_id} has no grade: {episode.error}", kind=episode.error.kind)
    raise GraphJinError(f"an episode of {episode.task_id} looks gamed ({episode.gamed}), and suspect_reward is None")


def figures(episode: Episode) -> dict[str, float]:
    """What a port reports beside the reward to train on. The rest of a score can hold the right answer."""
    return {
        "server_reward": (episode.reward or 0.0) if episode.graded else 0.0,
        "passed": episode.passed,
        "suspect": not episode.graded,
        "gamed": episode.gamed is not None,
    }


def refuse_held_out(source: Runner | Pool, to_evaluate: str) -> None:
    """A port calls this outside its evaluation. `to_evaluate` says, in the framework's terms, how to ask for one."""
    try:
        require_training_side(source)
    except InvalidRequest as error:
        raise InvalidRequest(f"{error}. To evaluate, {to_evaluate}", url=error.url) from None


def refuse_shared_tasks(training: Iterable[Task], evaluation: Iterable[Task]) -> None:
    """A server without a split is on neither side, and serves the held-out tasks among all the others."""
    if shared := {task.task_id for task in training} & {task.task_id for task in evaluation}:
        remedy = "start their servers on the two sides of one split"
        raise InvalidRequest(f"training and evaluation share {len(shared)} tasks: {remedy}")


def write_rows(path: str | os.PathLike[str], rows: list[dict[str, Any]]) -> None:
    """Write a dataset as JSON lines, whole or not at all, and never in the place of a log."""
    if not rows:
        raise InvalidRequest("a dataset needs at least one task")
    with replacing(path) as file:
        file.writelines(f"{json.dumps(row)}\n".encode() for row in rows)
