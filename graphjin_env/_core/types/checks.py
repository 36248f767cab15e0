"""Checks on arguments. Each returns a plain Python number, so that numpy's and torch's numbers are accepted."""

from __future__ import annotations

import contextlib
import math
import operator
from typing import Any

from .failures import InvalidRequest


def require_count(name: str, value: Any, least: int = 1) -> int:
    with contextlib.suppress(TypeError):
        if not isinstance(value, bool) and (count := operator.index(value)) >= least:
            return count
    raise InvalidRequest(f"{name} must be a whole number of at least {least}, not {value!r}")


def require_seconds(name: str, value: Any) -> float:
    if not (seconds := _real(value)) > 0:
        raise InvalidRequest(f"{name} must be a positive number of seconds, not {value!r}")
    return seconds


def require_finite(name: str, value: Any) -> float:
    if not math.isfinite(number := _real(value)):
        raise InvalidRequest(f"{name} must be a finite number, not {value!r}")
    return number


def _real(value: Any) -> float:
    """NaN for whatever is not a real number."""
    with contextlib.suppress(TypeError, ValueError, OverflowError, RuntimeError):
        if not isinstance(value, (bool, str, bytes)):
            return value if type(value) is int and abs(value) < 2**53 else float(value)
    return math.nan
