"""Writing an output file whole or not at all."""

from __future__ import annotations

import contextlib
import itertools
import os
import secrets
import shutil
from collections.abc import Container, Iterable, Iterator
from typing import BinaryIO

from ...errors import InvalidRequest
from ..types.file_kinds import kind_of
from .jsonl import Path, read_records


def make_folder_for(path: Path) -> None:
    folder = os.path.dirname(os.path.realpath(path))
    if not os.path.exists(folder):
        os.makedirs(folder, exist_ok=True)


def is_json_file(path: Path) -> bool:
    return os.fspath(path).lower().endswith((".json", ".json.gz"))


def _is_inside(path: Path, folder: Path) -> bool:
    return os.path.realpath(path).startswith(os.path.join(os.path.realpath(folder), ""))


def _kind_stored_in(path: Path) -> str:
    """The kind of the file's first record. It is "" if there is no such file, or it holds no records."""
    with contextlib.suppress(FileNotFoundError):
        for _, record in itertools.islice(read_records(os.path.abspath(path)), 2):  # The first may be damaged.
            if isinstance(record, dict):
                return kind_of(record)
    return ""


@contextlib.contextmanager
def replacing(path: Path, inputs: Iterable[Path] = (), *, own_kinds: Container[str] = ()) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` when the block succeeds.

    It refuses to replace one of `inputs`, or a log or other stored records that are not of the writer's `own_kinds`.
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
    if (kind := _kind_stored_in(path)).startswith("graphjin") and kind not in own_kinds:
        raise InvalidRequest(f"{path} is a log ({kind}), which is never replaced: choose another name for the output")
    make_folder_for(path)
    target = os.path.realpath(path)
    draft = os.path.join(os.path.dirname(target), f".graphjin-env-{secrets.token_hex(4)}.tmp")
    try:
        with open(draft, "xb") as file:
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
