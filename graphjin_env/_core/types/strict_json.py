"""JSON as this package reads and writes it. Every defect is a ValueError that names the cause."""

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
