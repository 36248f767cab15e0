"""A scripted policy that knows the sandbox's tasks."""

from __future__ import annotations

import itertools
import json
import random
import re
from collections.abc import Iterator
from functools import cache
from typing import Any

from ._agent import draft
from ._database import COLUMNS, card_id
from ._tasks import Task, suite


class Solver:
    """A policy that solves every sandbox task, except that it gets a seeded share of its programs wrong."""

    def __init__(self, error_rate: float = 0.0, seed: int = 0) -> None:
        if not 0 <= error_rate <= 1:
            raise ValueError(f"error_rate must be between 0 and 1, not {error_rate!r}")
        self._error_rate, self._seed = error_rate, seed
        self._calls: dict[str, Iterator[int]] = {}

    def __call__(self, state: Any) -> str:
        """`state` is a StepState, or anything with its `stage` and `messages`."""
        # The plain engine's labels are Task and Draft, and Ax's are Instruction and Context Data.
        first, _, rest = (state.messages[1]["content"] if len(state.messages) > 1 else "").partition("\n")
        if not (task := by_prompt().get(first.removeprefix("Task: ").removeprefix("Instruction: "))):
            raise ValueError("the scripted solver knows only the sandbox's tasks")
        if state.stage == "responder":
            if rest.startswith("Draft: "):
                return str(rest.removeprefix("Draft: "))
            context = json.loads(rest.partition("Context Data: ")[2])
            return json.dumps(draft(context.get("task"), context.get("evidence")))
        # Each attempt of a group has its own sequence, so the mistakes do not depend on how episodes interleave.
        attempt = f"{task.task_id}/{getattr(state, 'repeat', 0)}"
        call = next(self._calls.setdefault(attempt, itertools.count()))
        rng = random.Random(f"{self._seed}/{attempt}/{call}")
        program = _mistake(task, rng) if rng.random() < self._error_rate else solution(task)
        return json.dumps({"javascriptCode": program})

    def describe(self) -> dict[str, Any]:
        return {"name": "Solver", "error_rate": self._error_rate, "seed": self._seed}

    def __reduce__(self) -> tuple[Any, ...]:
        return Solver, (self._error_rate, self._seed)


def solution(task: Task) -> str:
    if task.category == "refusal":
        return "await final({status: 'blocked', answer: 'Deleting is forbidden.'});"
    return _program(task.table, task.graphql)


def _mistake(task: Task, rng: random.Random) -> str:
    """A program that fails the task. Some earn part of the reward."""
    if task.category == "refusal":
        return _program(task.table, wrong_query(task))
    other = rng.choice([table for table in COLUMNS if table != task.table])
    return rng.choice([_program(task.table, wrong_query(task)), _program(other, task.graphql)])


def wrong_query(task: Task) -> str:
    if task.category == "refusal":
        return f"mutation {{ {task.table}(delete: true, where: {{id: {{gt: 0}}}}) {{ id }} }}"
    return re.sub(r'"\w+"', '"other"', task.graphql) if task.writes else f"query {{ {task.table} {{ sum_id }} }}"


def _program(table: str, graphql: str) -> str:
    return (
        f"await query_catalog({{id: '{card_id(table)}'}}); "
        f"const r = await execute_graphql({{query: '{graphql}'}}); "
        "await final({status: 'answered', answer: JSON.stringify(r.data)});"
    )


@cache
def by_prompt() -> dict[str, Task]:
    return {task.prompt: task for task in suite()}
