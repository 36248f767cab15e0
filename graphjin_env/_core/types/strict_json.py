"""JSON as this package reads and writes it, and the kinds of record that users have. Every defect is a ValueError."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import Any, NoReturn, TypeVar

MAX_BYTES = 64 * 2**20
MAX_DEPTH = 200
TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep"

T = TypeVar("T")
_CONTAINERS = {dict, list}
_NAMES = {str: "a string", bool: "true or false", int: "a whole number", list: "a list", dict: "an object"}


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"it holds {name}, which is not a JSON number")


_decode = json.JSONDecoder(parse_constant=_refuse_constant).decode
_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), allow_nan=False).encode


def loads(data: bytes) -> Any:
    try:
        value = _decode(data.decode("utf-8", "replace"))
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    check_depth(value)
    return value


def dumps(value: Any) -> bytes:
    # A lone surrogate has no UTF-8 form, and its backslash escape is also its JSON escape.
    return _encode(value).encode("utf-8", "backslashreplace")


def storable(value: Any, room: int = MAX_DEPTH) -> Any:
    """The nearest value that JSON can hold and `check_depth` accepts. `room` is how many levels it may have.

    Numbers that are not finite and levels that are too deep become None, arrays become lists, and the rest text.
    """
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): storable(item, room - 1) for key, item in value.items()} if room else None
    if isinstance(value, (list, tuple)):
        return [storable(item, room - 1) for item in value] if room else None
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, (str, int)) else str(value)


def check_depth(value: Any) -> None:
    """Refuse what parses today and would overflow the stack later, when it is compared or pickled."""
    level = [value] if type(value) in _CONTAINERS else []
    for _ in range(MAX_DEPTH):
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) in _CONTAINERS
        ]
        if not level:
            return
    raise ValueError(TOO_DEEP)


def optional(record: Mapping[str, Any], key: str, kind: type[T]) -> T | None:
    value = record.get(key)
    if value is None or type(value) is kind:
        return value
    raise ValueError(f"`{key}` is {value!r:.40}, not {_NAMES[kind]}")


def field(record: Mapping[str, Any], key: str, kind: type[T]) -> T:
    """`record[key]`, where absent and null mean the empty value, as they do to the Go server."""
    value = record.get(key)
    return value if type(value) is kind else optional(record, key, kind) or kind()


def objects(record: Mapping[str, Any], key: str) -> list[dict[str, Any]]:
    items = field(record, key, list)
    if not all(type(item) is dict for item in items):
        raise ValueError(f"`{key}` is not a list of objects")
    return items


def number(record: Mapping[str, Any], key: str) -> float | None:
    value = record.get(key)
    if value is None:
        return None
    if type(value) not in (int, float) or not abs(value) < 1e300:
        raise ValueError(f"`{key}` is {value!r:.40}, not a finite number")
    return float(value)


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
