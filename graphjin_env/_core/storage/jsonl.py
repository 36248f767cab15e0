"""The one place that encodes a record, and that reads records from users' files as they really have them.

A file is any sequence of JSON values, or arrays of them: one a line, pretty-printed or joined end to end.
It may be gzipped, and in UTF-8, UTF-16 or UTF-32 with any line ends and byte order marks.
"""

from __future__ import annotations

import contextlib
import gzip
import io
import json
import os
import re
import sys
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, TextIO, cast

from ...errors import GraphJinError
from ..types import strict_json

Path = str | os.PathLike[str]

_CHUNK = 2**20
_SPACE = re.compile(r"[ \t\n\ufeff]*")
_PRETTY_PRINTED = re.compile(r'\{\n[ \t"]')
_NOT_TEXT = re.compile(r"[\udc80-\udcff]")  # What the decoder makes of bytes that it cannot read.
_MAX_BYTES_OF_OURS = 256 * 2**20  # An episode can hold several replies. We write no larger record.
_OUR_RECORD = re.compile(r'\{\s*"schema_version":\s*"graphjin-env\.')
_decode_at = json.JSONDecoder().raw_decode


class BadRecord(GraphJinError, ValueError):
    """A record that cannot be used, named by the line where it starts."""

    def __init__(self, path: Path, line: int, cause: object, *, torn: bool = False) -> None:
        super().__init__(f"{'<stdin>' if path == '-' else path}:{line}: {cause}")
        self.torn = torn  # it is an unfinished last line, as a killed writer leaves


def encode_record(record: Mapping[str, Any]) -> bytes:
    """One line of strict JSON that `read_records` can read, whatever the record holds."""
    try:
        line = json.dumps(record, allow_nan=False)
        strict_json.check_depth(record)
    except (TypeError, ValueError, RecursionError):
        line = json.dumps(strict_json.storable(record))
    if len(line) > _MAX_BYTES_OF_OURS:
        raise GraphJinError(
            f"a record of {len(line) >> 20} MiB cannot be stored: the limit is {_MAX_BYTES_OF_OURS >> 20}"
        )
    return line.encode() + b"\n"


def read_records(path: Path) -> Iterator[tuple[int, dict[str, Any] | BadRecord]]:
    """Each record with the line where it starts. "-" is standard input.

    Reading goes on after a bad line. A bad record of many lines is raised, because nothing shows where it ends.
    """
    with contextlib.nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as file:
        stream = io.BufferedReader(cast(io.RawIOBase, file))
        reader = _Reader(path)
        try:
            source: Any = gzip.GzipFile(fileobj=stream) if stream.peek(2)[:2] == b"\x1f\x8b" else stream
            text = io.TextIOWrapper(source, json.detect_encoding(source.peek(4)[:4]), "surrogateescape")
            yield from reader.records(text)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            yield reader.line, BadRecord(path, reader.line, f"the gzip stream is damaged: {error}")
        except UnicodeError as error:
            yield reader.line, BadRecord(path, reader.line, f"the rest of the file is not text: {error}")
        finally:
            if not stream.closed:
                stream.detach()  # Standard input is not ours to close.


class _Reader:
    """Its buffer has the current line, or a part of a long array's line, and whatever more a record needs."""

    def __init__(self, path: Path) -> None:
        self.line = 1
        self._path, self._buffer, self._position = path, "", 0

    def records(self, text: TextIO) -> Iterator[tuple[int, dict[str, Any] | BadRecord]]:
        array_line = 0
        while first := self._next_character(text):
            line = self.line
            if first in (",]" if array_line else "["):
                array_line = {"[": line, ",": array_line, "]": 0}[first]
                self._position += 1
                continue
            try:
                record = self._record(text, is_in_array=array_line > 0)
            except _Unreadable as error:
                if _PRETTY_PRINTED.match(self._buffer, self._position):
                    raise BadRecord(self._path, line, error) from None
                lost = "; the rest of the array on this line is lost with it" if array_line == line else ""
                array_line = 0 if lost else array_line
                is_torn = not self._skip_line(text) and not isinstance(error, _TooLarge)
                yield line, BadRecord(self._path, line, f"{error}{lost}", torn=is_torn)
            else:
                yield line, record
        if array_line:
            unclosed = f"the array that opens on line {array_line} is never closed"
            yield self.line, BadRecord(self._path, self.line, unclosed)

    def _record(self, text: TextIO, *, is_in_array: bool) -> dict[str, Any]:
        if not self._buffer.startswith("{", self._position):
            start = self._buffer[self._position : self._position + 30].partition("\n")[0]
            raise _Unreadable(f"expected a JSON object, not {start!r}")
        if not (is_in_array or self._buffer.endswith("\n")):  # So a line that never ends is never parsed.
            self._extend(text.readline(self._room() + 1))
        while True:
            self._room()
            try:
                record, end = _decode_at(self._buffer, self._position)
                strict_json.check_depth(record)
                break
            except json.JSONDecodeError as error:
                # Only an error at the very end of the buffer can be mended by reading on.
                is_cut = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - 12
                offset, reason = error.pos - self._position, error.msg.removesuffix(" at").removesuffix(" starting")
                if not (is_cut and self._extend(text.read(min(len(self._buffer) - self._position, self._room() + 1)))):
                    raise _Unreadable(f"not valid JSON: {reason}, {offset} characters into the record") from None
            except RecursionError:
                raise _Unreadable(f"the record cannot be read: {strict_json.TOO_DEEP}") from None
            except ValueError as error:
                raise _Unreadable(f"the record cannot be read: {error}") from None
        if not self._buffer.isascii() and (bad := _NOT_TEXT.search(self._buffer, self._position, end)):
            raise _Unreadable(f"character {bad.start() - self._position + 1} of the record is not UTF-8 or UTF-16 text")
        self._advance(end)
        return cast(dict[str, Any], record)

    def _room(self) -> int:
        """How many more characters the record at the position may have. It raises if it has too many already."""
        limit = _MAX_BYTES_OF_OURS if _OUR_RECORD.match(self._buffer, self._position) else strict_json.MAX_BYTES
        if (room := limit - (len(self._buffer) - self._position)) < 0:
            raise _TooLarge(f"the record is larger than {limit >> 20} MiB")
        return room

    def _next_character(self, text: TextIO) -> str:
        """Move to the next one that is not white space, and return it. It is "" at the end."""
        while True:
            self._advance(cast(re.Match[str], _SPACE.match(self._buffer, self._position)).end())
            if self._position < len(self._buffer) or not self._extend(text.readline(_CHUNK)):
                return self._buffer[self._position : self._position + 1]

    def _skip_line(self, text: TextIO) -> bool:
        """Move to the end of the line, and say whether it has one."""
        while (end := self._buffer.find("\n", self._position)) < 0:
            self._position = len(self._buffer)
            if not self._extend(text.readline(_CHUNK)):
                return False
        self._position = end
        return True

    def _advance(self, position: int) -> None:
        if self._buffer.find("\n", self._position, position) >= 0:  # Finding none is far quicker than counting none.
            self.line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _extend(self, more: str) -> bool:
        if more:
            self._buffer, self._position = self._buffer[self._position :] + more, 0
        return more != ""


class _Unreadable(Exception):
    pass


class _TooLarge(_Unreadable):
    pass
