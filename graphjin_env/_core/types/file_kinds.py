"""The files that users have, and what to say when one is given in place of another."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

EVAL_EPISODE_SCHEMA = "graphjin.eval.episode/v2"
TRAJECTORY_SCHEMA = "graphjin.eval.trajectory/v1"

_RUN_FOLDER = "`load_run`, `compare` and `report` read the run's folder, .graphjin-evals/episodes/RUN_ID"
_SUITE = "a task suite, which holds no results; `Task.from_json` reads each of its `tasks`"
_KINDS = {
    "graphjin.eval.episode": f"one episode of `graphjin eval`; {_RUN_FOLDER}, and `sft` reads `graphjin eval export`",
    "graphjin.eval.report": f"a report of `graphjin eval`, which has no single attempts; {_RUN_FOLDER}",
    "graphjin.eval.trajectory": f"an export, which has no scores; `sft` reads it, and {_RUN_FOLDER}",
    "graphjin.eval.split": "a split file; `sft` takes it as `holdout=`",
    "graphjin.eval.suite": _SUITE,
    "graphjin-env.training": "a training log; `graphjin-env report` draws it, and `sft` reads it",
    "graphjin-env.collector": "a collector's state; `Collector.load_state_dict` takes it",
    "graphjin-env.episode": "an episode without its run; `sft` reads such files, and `measure` writes a run log",
}


def kind_of(record: Mapping[str, Any]) -> str:
    """A record's schema without its version, such as "graphjin.eval.report". It is "" if the record names none."""
    return str(record.get("schema_version") or "").partition("/")[0]


def what_it_is(record: Mapping[str, Any]) -> str | None:
    """A sentence that names the record's kind of file and what reads it, or None if the kind is not known."""
    kind = kind_of(record)
    if not kind and ("messages" in record or {"prompt", "completion"} <= record.keys()):
        return "this is already SFT output"
    words = _KINDS.get(kind) or (_SUITE if "tasks" in record and not kind else None)
    if not words and kind.startswith("graphjin.eval."):
        words = f"GraphJin's {record['schema_version']!s:.60}, which nothing here reads; {_RUN_FOLDER}"
    return words and f"this is {words}"


def unknown_version(record: Mapping[str, Any]) -> ValueError:
    return ValueError(f"unknown schema version {record['schema_version']!r:.60}; a newer graphjin-env may read it")
