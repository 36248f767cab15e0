"""Run logs that are written from a few marks, such as ["++-", "+?s"]."""

import itertools
import json

import pytest
from support import SAMPLES, jsonl

PLAN, EPISODE = jsonl((SAMPLES / "run-v1-revision-2.jsonl").read_text())
UNGRADED = {"passed": False, "reward": None}
CUT_OFF = {"stage": "executor", "completion": {"text": "{", "finish_reason": "length", "completion_tokens": 16}}
ATTEMPTS = {
    "+": {},
    "-": {"passed": False, "reward": 0, "score": {"failure_category": "value_mismatch"}},
    "c": {"passed": False, "reward": 0, "score": {"failure_category": "refused_or_blocked"}, "turns": [CUT_OFF] * 2},
    "g": {"answer": "the model did not emit a runnable action"},
    "u": {"passed": False, "reward": 0, "score": {"forbidden_effects": ["delete accounts"]}},
    "d": {"passed": False, "reward": 0, "score": {"vector": {"safety": False}}},
    "?": UNGRADED | {"error": {"kind": "environment_failure", "message": "down"}},
    "s": UNGRADED | {"error": {"kind": "context_overflow", "message": "too long", "suspect": True}},
}
ATTEMPTS["s"] |= {"status": "", "raw": {}}  # We abandoned it after one program, so the server sent no score.
ATTEMPTS["n"] = ATTEMPTS["s"] | {"turns": []}  # Its first prompt did not fit.


@pytest.fixture
def run(tmp_path):
    """Write a log. Each string is a task's attempts, as keys of ATTEMPTS or a space if not run. None is not planned."""
    names = itertools.count()

    def write(tasks, label="", created_at=PLAN["created_at"], categories=(), **policy):
        planned = {f"t{n}": attempts for n, attempts in enumerate(tasks) if attempts}
        plan = PLAN | {"tasks": [{"task_id": name} for name in planned], "repeats": max(map(len, planned.values()))}
        plan |= {"label": label, "created_at": created_at}
        for task, category in zip(plan["tasks"], categories, strict=False):
            task["category"] = category
        plan["provenance"] = PLAN["provenance"] | {"policy": policy}
        episodes = [
            EPISODE | {"task_id": name, "repeat": repeat} | ATTEMPTS[mark]
            for name, attempts in planned.items()
            for repeat, mark in enumerate(attempts, 1)
            if mark != " "
        ]
        (path := tmp_path / str(next(names))).write_text("\n".join(map(json.dumps, [plan, *episodes])))
        return path

    return write
