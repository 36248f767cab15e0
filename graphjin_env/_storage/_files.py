"""Writing an output file whole or not at all."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from ..errors import InvalidRequest
from ._jsonl import Path


def make_folder_for(path: Path) -> None:
    folder = os.path.dirname(os.path.realpath(path))
    if not os.path.exists(folder):
        os.makedirs(folder, exist_ok=True)


def is_json_file(path: Path) -> bool:
    return os.fspath(path).lower().endswith((".json", ".json.gz"))


def _is_inside(path: Path, folder: Path) -> bool:
    return os.path.realpath(path).startswith(os.path.join(os.path.realpath(folder), ""))


@contextlib.contextmanager
def replacing(path: Path, inputs: Iterable[Path] = ()) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` when the block succeeds. It refuses to be one of `inputs`."""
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
