"""Which tasks are held out: by the server's own rule, by a split file, or by asking the eval server."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Callable

from .._model import _health
from .._storage._jsonl import BadRecord, Path, read_records
from ..client import Environment
from ..errors import InvalidRequest

_SPLIT_SCHEMA = "graphjin.eval.split/v1"
_AUTO = "auto:"


def held_out(holdout: Path | Environment | None) -> Callable[[str], bool]:
    """A function that says whether the task with a given id is on the eval side."""
    if holdout is None:
        return lambda _: False
    if isinstance(holdout, Environment):
        return _served_by(holdout).__contains__
    if is_url(holdout):
        with Environment(str(holdout), timeout=30.0) as server:
            return held_out(server)
    if isinstance(holdout, str) and holdout.startswith(_AUTO):
        ratio = _train_ratio(holdout)
        return lambda task_id: _position(task_id) >= ratio
    return _listed_in(holdout).__contains__


def is_url(holdout: Path | None) -> bool:
    return (
        isinstance(holdout, str) and ":" in holdout[2:] and not (holdout.startswith(_AUTO) or os.path.exists(holdout))
    )


def _train_ratio(split: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < (ratio := float(split.removeprefix(_AUTO))) < 1:
            return ratio
    raise InvalidRequest(f"`holdout=` needs a ratio between 0 and 1, as in auto:0.8, not {split!r}")


def _position(task_id: str) -> float:
    """Where the server puts a task between 0 and 1: the top 53 bits of a hash of its id."""
    digest = hashlib.sha256(f"graphjin.eval.split:{task_id}".encode("utf-8", "replace")).digest()
    return (int.from_bytes(digest[:8], "big") >> 11) / 2**53


def _served_by(server: Environment) -> set[str]:
    if _health.side(server.health()) != "eval":
        raise InvalidRequest(f"{server.base_url} does not serve the eval side, so its tasks are not held out")
    return {task.task_id for task in server.tasks()}


def _listed_in(path: Path) -> set[str]:
    for line, record in read_records(path):
        if isinstance(record, BadRecord):
            raise record
        ids = record.get("eval") or []
        if record.get("schema_version") != _SPLIT_SCHEMA or type(ids) is not list or {*map(type, ids)} - {str}:
            raise BadRecord(path, line, f"`holdout=` needs a split file ({_SPLIT_SCHEMA}) with task ids in `eval`")
        return set(ids)
    raise BadRecord(path, 1, "the split file is empty")
