"""Writing a run log: one writer, each episode on disk before the next, and resuming."""

from __future__ import annotations

import contextlib
import errno
import json
import logging
import os
import sys
import zlib
from typing import Any

from .._model import _health
from .._storage._jsonl import Path
from ..errors import GraphJinError, InvalidRequest
from ._record import RUN_SCHEMA, Plan, Results
from ._run import LogReader

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

log = logging.getLogger(__name__)

_OPENING = json.dumps({"schema_version": RUN_SCHEMA}).removesuffix("}").encode()


class LogWriter:
    """Opens and locks the log. `results` holds what it already had."""

    def __init__(self, path: Path, plan: Plan, *, resume: bool) -> None:
        if path == "-" or (os.path.exists(path) and not os.path.isfile(path)):
            raise InvalidRequest(f"{path} is not a regular file, which a run log must be")
        self._path = path
        self._file = open(path, "a+b", buffering=0)  # noqa: SIM115 (closed by `close`)
        try:
            self._lock()
            self.results = self._begin(plan, resume)
        except BaseException:
            self._file.close()
            raise

    def write(self, record: dict[str, Any]) -> None:
        self._append(json.dumps(record).encode() + b"\n")

    def close(self) -> None:
        if sys.platform != "win32":  # a forked child shares the lock, and would keep it
            with contextlib.suppress(OSError):
                fcntl.flock(self._file, fcntl.LOCK_UN)
        self._file.close()

    def _begin(self, plan: Plan, resume: bool) -> Results:
        size = self._file.seek(0, os.SEEK_END)
        if size and not resume:
            raise InvalidRequest(f"{self._path} already exists: continue it with --resume, or choose another name")
        self._file.seek(0)
        opening, whole_lines = self._file.read(len(_OPENING)), self._end_of_last_line(size)
        if not whole_lines and _OPENING.startswith(opening):  # new, or cut off within its first record
            self._file.truncate(0)
            self.write(plan.to_json())
            return Results(plan)

        reader = LogReader(self._path)
        results = reader.read()
        if differences := _health.differences(_settings(results.plan), _settings(plan)):
            raise InvalidRequest(f"cannot resume {self._path}: it and this run differ in {', '.join(differences)}")
        if not opening.removeprefix(b"\xef\xbb\xbf").startswith(b"{") or b"\0" in opening:
            raise InvalidRequest(f"cannot add to {self._path}: it is no longer plain UTF-8 JSON Lines")
        if reader.torn:
            self._file.truncate(whole_lines)
        elif whole_lines < size:
            self._append(b"\n")
        return results

    def _end_of_last_line(self, end: int) -> int:
        while end > 0:
            start = self._file.seek(max(0, end - 2**16))
            if (newline := self._file.read(end - start).rfind(b"\n")) >= 0:
                return start + newline + 1
            end = start
        return 0

    def _append(self, data: bytes) -> None:
        try:
            while data:
                data = data[self._file.write(data) :]
            os.fsync(self._file.fileno())
        except OSError as error:
            message = f"cannot write to {self._path}: {error.strerror}; --resume continues from what is there"
            raise GraphJinError(message) from error

    def _lock(self) -> None:
        try:
            if sys.platform == "win32":
                self._file.seek(2**31 - 2)  # far from the data, because this lock also keeps readers out
                msvcrt.locking(self._file.fileno(), msvcrt.LK_NBLCK, 1)
            else:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):
                raise InvalidRequest(f"another process is writing to {self._path}") from None
            log.warning("%s cannot be locked (%s), so take care that no other process writes to it", self._path, error)


def _settings(plan: Plan) -> dict[str, Any]:
    """What must not change within one log. A server's address may: a container comes back on another port."""
    ids = sorted(task.task_id for task in plan.tasks)
    played = {name: plan.provenance.get(name) for name in ("mode", "policy", "max_turns", "episode_timeout")}
    return {
        **plan.identity,
        **_flattened(json.loads(json.dumps(played))),
        "label": plan.label,
        "repeats": plan.repeats,
        "side": _health.side(plan.health),
        "tasks": f"{len(ids)} with checksum {zlib.crc32(' '.join(ids).encode()):08x}",
    }


def _flattened(value: Any, prefix: str = "") -> dict[str, Any]:
    if not isinstance(value, dict):
        return {prefix.rstrip("."): value}
    return {name: leaf for key, item in value.items() for name, leaf in _flattened(item, f"{prefix}{key}.").items()}
