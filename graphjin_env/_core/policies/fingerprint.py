"""A short digest that tells two policies' arguments apart in a run log, without showing them."""

from __future__ import annotations

import argparse
import dataclasses
import datetime
import enum
import functools
import hashlib
import numbers
import os
import re
import types
from collections.abc import Mapping, Set
from typing import Any

_MAX_DEPTH = 12
# A new credential does not make another policy, and a weak one could be guessed from its digest.
_CREDENTIAL = re.compile(r"(.*[_-])?(api[_-]?key|secret|password|authorization|(access|auth|api|hf)[_-]token)", re.I)


def fingerprint(value: object) -> str:
    """It is the same in every process. An object that is not plain data counts only by its name or its type."""
    return hashlib.sha256(ascii(_stable(value, _MAX_DEPTH)).encode()).hexdigest()[:16]


def _stable(value: Any, depth: int) -> object:
    if getattr(value, "ndim", None) == 0:  # A number of numpy or torch.
        value = value.item()
    if isinstance(value, (enum.Enum, os.PathLike, datetime.date, datetime.timedelta, numbers.Number)):
        return [str(value)]
    if value is None or isinstance(value, (str, bytes, range, re.Pattern)):
        return value
    if depth and (parts := _parts(value)) is not None:
        stable = [ascii(_stable(part, depth - 1)) for part in parts]
        digest = hashlib.sha256(" ".join(sorted(stable) if isinstance(value, (Mapping, Set)) else stable).encode())
        return [digest.hexdigest()]
    return [getattr(value, "__qualname__", type(value).__qualname__)]


def _parts(value: Any) -> list[Any] | None:
    if isinstance(value, Mapping):
        items = list(value.items())  # A policy may be adding to it.
        return [item for item in items if not (isinstance(item[0], str) and _CREDENTIAL.fullmatch(item[0]))]
    if isinstance(value, (list, tuple, Set)):
        return list(value)
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, type):
        return None
    if callable(value) and callable(getattr(value, "describe", None)):
        return [{key: item for key, item in value.describe().items() if key != "url"}]
    if dataclasses.is_dataclass(value):
        return [{field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}]
    return [vars(value)] if isinstance(value, (types.SimpleNamespace, argparse.Namespace)) else None
