"""Storing a repeated prompt once. A long value becomes a reference to an earlier one that it starts like.

Only the latest definitions can be referred to, so neither the writer nor the reader grows with the file.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from typing import Any

from .._core.types import strict_json

WINDOW = 512  # a reference names one of this many latest definitions

_SHORTEST = 200  # characters or token ids
_SHARED_KEYS = ("content", "prompt_token_ids", "description", "result")
_REFERENCE = "$shared"

Value = str | list[int]


class Packer:
    def __init__(self) -> None:
        self._defined: dict[str, Value] = {}  # by id, oldest first
        self._alike: dict[object, list[str]] = {}  # the ids of the values that have the same opening

    def pack(self, record: dict[str, Any]) -> tuple[dict[str, Value], dict[str, Any]]:
        """The definitions that must be written first, by id, and the record with references to them."""
        new: dict[str, Value] = {}

        def reference(value: Any) -> Any:
            if isinstance(value, dict) and _REFERENCE in value:  # a model's tool call can hold anything
                return {_REFERENCE: None, "rest": value}
            if not isinstance(value, (str, list)) or len(value) < _SHORTEST:
                return value
            alike = self._alike.get(_opening(value), [])
            kept, name = max(((_common_length(value, self._defined[name]), name) for name in alike), default=(0, ""))
            if 2 * kept < len(value):
                if len(new) == WINDOW // 2:
                    return value
                kept, name = len(value), hashlib.sha256(strict_json.dumps(value)).hexdigest()[:16]
                new[name] = self._defined[name] = value[:]  # A copy, since the user gets the original.
                self._alike[_opening(value)] = [*alike[-7:], name]
            return {_REFERENCE: name, "keep": kept, "rest": value[kept:]}

        packed = _with_shared(record, reference)
        # Keep half of the window free for the values that the next record adds.
        while len(self._defined) > WINDOW // 2:
            opening = _opening(self._defined.pop(name := next(iter(self._defined))))
            self._alike[opening] = [other for other in self._alike.get(opening, ()) if other != name]
            if not self._alike[opening]:
                del self._alike[opening]
        return new, packed


class Unpacker:
    def __init__(self) -> None:
        self._defined: dict[str, Value] = {}

    def define(self, name: str, value: Any) -> None:
        if not isinstance(value, (str, list)):
            raise ValueError("a shared value must be a string or a list")
        self._defined.pop(name, None)
        self._defined[name] = value
        if len(self._defined) > WINDOW:
            del self._defined[next(iter(self._defined))]

    def unpack(self, record: dict[str, Any]) -> dict[str, Any]:
        unpacked: dict[str, Any] = _with_shared(record, self._resolved)
        return unpacked

    def _resolved(self, value: Any) -> Any:
        if not (isinstance(value, dict) and _REFERENCE in value):
            return value
        if value[_REFERENCE] is None:
            return value.get("rest")
        base: Any = self._defined.get(strict_json.field(value, _REFERENCE, str))
        if base is None:
            raise ValueError("it refers to a prompt that no earlier line defines")
        return base[: strict_json.field(value, "keep", int)] + strict_json.field(value, "rest", type(base))


def _with_shared(value: Any, change: Callable[[Any], Any]) -> Any:
    """A copy in which `change` has been applied to each value that can be shared."""
    if type(value) is dict:
        return {key: change(item) if key in _SHARED_KEYS else _with_shared(item, change) for key, item in value.items()}
    if type(value) is list and value and type(value[0]) in (dict, list):
        return [_with_shared(item, change) for item in value]
    return value


def _opening(value: Value) -> str:
    return repr(value[:_SHORTEST])


def _common_length(one: Value, other: Value) -> int:
    low, high = 0, min(len(one), len(other))
    while low < high:  # by bisection, because comparing slices is far quicker than a loop over their items
        middle = (low + high + 1) // 2
        low, high = (middle, high) if one[low:middle] == other[low:middle] else (low, middle - 1)
    return low
