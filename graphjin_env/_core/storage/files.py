"""Writing files safely: an output whole or not at all, and a log with each record on disk before the next."""

from __future__ import annotations

import contextlib
import errno
import itertools
import logging
import os
import secrets
import shutil
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, BinaryIO

from ...errors import GraphJinError, InvalidRequest
from ..concurrency.threads import notify_after_fork
from ..types.strict_json import kind_of
from .jsonl import BadRecord, Path, encode_record, read_records

log = logging.getLogger(__name__)

_DATA_LOST = (errno.EIO, errno.ENOSPC, errno.EDQUOT)  # any other error from fsync means that the mount has none


def make_folder_for(path: Path) -> None:
    folder = os.path.dirname(os.path.realpath(path))
    if not os.path.exists(folder):
        os.makedirs(folder, exist_ok=True)


def is_json_file(path: Path) -> bool:
    return os.fspath(path).lower().endswith((".json", ".json.gz"))


def _is_inside(path: Path, folder: Path) -> bool:
    return os.path.realpath(path).startswith(os.path.join(os.path.realpath(folder), ""))


def _first_record(path: Path) -> dict[str, Any]:
    """It is empty if there is no such file, or the file holds no records."""
    with contextlib.suppress(FileNotFoundError):
        for _, record in itertools.islice(read_records(os.path.abspath(path)), 2):  # The first may be damaged.
            if isinstance(record, dict):
                return record
    return {}


@contextlib.contextmanager
def replacing(
    path: Path, inputs: Iterable[Path] = (), *, is_own: Callable[[dict[str, Any]], bool] = lambda _: False
) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` when the block succeeds.

    It refuses to replace one of `inputs`, or a log or other stored records, unless `is_own` accepts the first record.
    """
    if os.path.exists(path) and not os.path.isfile(path):  # a pipe or a device cannot be replaced
        with open(path, "wb") as file:
            yield file
        return
    for source in inputs:
        with contextlib.suppress(OSError):
            if os.path.samestat(os.fstat(0) if source == "-" else os.stat(source), os.stat(path)):
                raise InvalidRequest(f"{path} is one of the inputs, and would be overwritten")
        if os.path.isdir(source) and is_json_file(path) and os.path.exists(path) and _is_inside(path, source):
            raise InvalidRequest(f"{path} is in the folder {source}, which is an input, and would be overwritten")
    if (kind := kind_of(record := _first_record(path))).startswith("graphjin") and not is_own(record):
        raise InvalidRequest(f"{path} is a log ({kind}), which is never replaced: choose another name for the output")
    make_folder_for(path)
    target = os.path.realpath(path)
    draft = os.path.join(os.path.dirname(target), f".graphjin-env-{secrets.token_hex(4)}.tmp")
    try:
        with open(draft, "xb", buffering=2**20) as file:
            yield file
        with contextlib.suppress(OSError):  # there is no earlier file, or the mount has no modes
            shutil.copymode(target, draft)
        os.replace(draft, target)
    except OSError as error:
        if error.filename in (draft, None):
            error.filename = os.fspath(path)
        raise
    finally:
        with contextlib.suppress(OSError):
            os.remove(draft)


if sys.platform == "win32":
    import msvcrt
else:
    import fcntl


class AppendLog:
    """Opens or creates the file and locks it. What it holds is untouched until `clear` or `mend`."""

    def __init__(self, path: Path) -> None:
        if path == "-" or (os.path.exists(path) and not os.path.isfile(path)):
            raise InvalidRequest(f"{path} is not a regular file, which a log must be")
        make_folder_for(path)
        self.path = path
        self._file = open(path, "a+b", buffering=0)  # noqa: SIM115 (closed by `close`)
        notify_after_fork(self)
        try:
            self._lock()
        except BaseException:
            self._file.close()
            raise

    def after_fork(self) -> None:
        """A child that kept the file open would keep it locked, even after its parent was killed."""
        self._file.close()

    def is_blank(self, schema_version: str) -> bool:
        """Whether the file is empty, or was cut off within a first record of this version."""
        opening = encode_record({"schema_version": schema_version}).removesuffix(b"}\n")
        return opening.startswith(self._start(len(opening))) and not self._end_of_last_line()

    def clear(self) -> None:
        self._file.truncate(0)

    def mend(self) -> None:
        """Make the file end with a whole line. A last record that was cut off is removed, and a whole one is kept."""
        start = self._start(8)
        if not start.removeprefix(b"\xef\xbb\xbf").startswith(b"{") or b"\0" in start:
            raise InvalidRequest(f"cannot add to {self.path}: it is no longer plain UTF-8 JSON Lines")
        if (end := self._end_of_last_line()) < self._file.seek(0, os.SEEK_END):
            [(_, last)] = deque(read_records(self.path), maxlen=1)
            if isinstance(last, BadRecord) and last.torn:
                self._file.truncate(end)
            else:
                self._append(b"\n")

    def write(self, *records: Mapping[str, Any]) -> None:
        self._append(b"".join(map(encode_record, records)))

    def close(self) -> None:
        if sys.platform != "win32":  # A child that has only just been forked still shares the lock.
            with contextlib.suppress(OSError, ValueError):
                fcntl.flock(self._file, fcntl.LOCK_UN)
        self._file.close()

    def _start(self, size: int) -> bytes:
        self._file.seek(0)
        return self._file.read(size)

    def _end_of_last_line(self) -> int:
        end = self._file.seek(0, os.SEEK_END)
        while end > 0:
            start = self._file.seek(max(0, end - 2**16))
            if (newline := self._file.read(end - start).replace(b"\r", b"\n").rfind(b"\n")) >= 0:
                return start + newline + 1
            end = start
        return 0

    def _append(self, data: bytes) -> None:
        try:
            while data:
                data = data[self._file.write(data) :]
            self._sync()
        except OSError as error:
            raise GraphJinError(f"cannot write to {self.path}: {error.strerror}; it can be resumed") from error

    def _sync(self) -> None:
        try:
            os.fsync(self._file.fileno())
        except OSError as error:
            if error.errno in _DATA_LOST:
                raise

    def _lock(self) -> None:
        try:
            if sys.platform == "win32":
                self._file.seek(2**31 - 2)  # far from the data, because this lock also keeps readers out
                msvcrt.locking(self._file.fileno(), msvcrt.LK_NBLCK, 1)
            else:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):
                raise InvalidRequest(f"another process is writing to {self.path}") from None
            log.warning("%s cannot be locked (%s), so take care that no other process writes to it", self.path, error)
