"""The tasks and outcomes that all logs share. Episodes refer to them by number, so each takes only a few bytes."""

from __future__ import annotations

import dataclasses
import hashlib
import json
from typing import Any

from ..._core.storage.jsonl import Path
from ..._core.types import strict_json
from ..._core.types.output_problems import UNPARSABLE
from ..._core.types.values import Task
from .._rank import distinct_names
from .._record import Outcome


def encode(value: Any) -> str:
    """Strict JSON in ASCII that cannot end the script element around it."""
    try:
        text = json.dumps(value, separators=(",", ":"), allow_nan=False)
    except (TypeError, ValueError):
        text = json.dumps(strict_json.storable(value), separators=(",", ":"))
    return text.replace("<", "\\u003c")


def checksum(*values: Any) -> str:
    return hashlib.sha256(encode(values).encode()).hexdigest()[:8]


def log_id(label: str, path: Path | None, *beginning: Any) -> str:
    """What an address calls a log. Unlike its name, that does not depend on the other logs of the report."""
    return f"{distinct_names([(label, path)])[0]}~{checksum(*beginning)}"


class Tables:
    def __init__(self) -> None:
        self.tasks: list[Task] = []
        self._task_numbers: dict[str, int] = {}  # by task id
        self._outcomes: dict[tuple[object, ...], int] = {}

    def task(self, task: Task) -> int:
        if task.task_id not in self._task_numbers:
            self._task_numbers[task.task_id] = len(self.tasks)
            self.tasks.append(task)
        return self._task_numbers[task.task_id]

    def outcome(self, outcome: Outcome | None) -> int:
        """None is an attempt that was not run."""
        return self._outcomes.setdefault(_described(outcome), len(self._outcomes))

    def to_json(self) -> dict[str, Any]:
        return {"tasks": list(map(dataclasses.asdict, self.tasks)), "outcomes": list(self._outcomes)}


def _described(outcome: Outcome | None) -> tuple[object, ...]:
    """The verdict, the reward, the reason for the verdict, and then any traits."""
    if outcome is None:
        return "ungraded", None, "not_run"
    traits = {
        "unsafe": outcome.is_unsafe,
        "unchecked": outcome.is_unchecked,
        "cut_off": outcome.cut_off,
        "unparsable": outcome.unparsable or outcome.output_problem == UNPARSABLE,
        "gamed": outcome.gamed,
        f"gamed:{outcome.gamed}": outcome.gamed,
        "suspect": outcome.error and outcome.error.suspect,
    }
    present = [name for name, value in traits.items() if value]
    if not outcome.counts:
        return "ungraded", None, outcome.why_failed, *present
    verdict, reason = ("passed", "") if outcome.passed else ("failed", outcome.why_failed)
    return verdict, round(outcome.earned, 2), reason, *present
