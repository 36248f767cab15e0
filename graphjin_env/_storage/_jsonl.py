"""The one place that encodes a record, and that reads records from users' files as they really have them.

A file is any sequence of JSON values, or arrays of them: one a line, pretty-printed or joined end to end.
It may be gzipped, and in UTF-8, UTF-16 or UTF-32 with any line ends and byte order marks.
"""

from __future__ import annotations

import codecs
import contextlib
import gzip
import io
import json
import os
import re
import sys
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO, cast

from .._model import _json
from ..errors import GraphJinError

Path = str | os.PathLike[str]

_CHUNK = 2**20
_SPACE = re.compile(r"[ \t\n\ufeff]*")
_UNDECODABLE = "\x00"  # stands for bytes that are not text: no JSON value can hold it, so the record fails
_MAX_BYTES_OF_OURS = 256 * 2**20  # An episode can hold several replies. We write no larger record.
_OUR_RECORD = re.compile(r'\{\s*"schema_version":\s*"graphjin-env\.')
_decode_at = json.JSONDecoder().raw_decode


class BadRecord(GraphJinError, ValueError):
    """A record that cannot be used, named by the line where it starts."""

    def __init__(self, path: Path, line: int, cause: object, *, torn: bool = False) -> None:
        super().__init__(f"{'<stdin>' if path == '-' else path}:{line}: {cause}")
        self.torn = torn  # it is an unfinished last line, as a killed writer leaves


class _TooLarge(ValueError):
    pass


def encode_record(record: Mapping[str, Any]) -> bytes:
    """One line of strict JSON that `read_records` can read, whatever the record holds."""
    try:
        line = json.dumps(record, allow_nan=False)
        _json.check_depth(record)
    except (TypeError, ValueError, RecursionError):
        line = json.dumps(_json.storable(record))
    if len(line) > _MAX_BYTES_OF_OURS:
        raise GraphJinError(
            f"a record of {len(line) >> 20} MiB cannot be stored: the limit is {_MAX_BYTES_OF_OURS >> 20}"
        )
    return line.encode() + b"\n"


def read_records(path: Path) -> Iterator[tuple[int, dict[str, Any] | BadRecord]]:
    """Each record with the line where it starts. Reading goes on after a bad one. "-" is standard input."""
    with contextlib.nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as file:
        yield from _Reader(path, _text(file)).records()


def _text(file: BinaryIO) -> Iterator[str]:
    stream = io.BufferedReader(cast(io.RawIOBase, file), _CHUNK)
    try:
        source: io.BufferedIOBase = gzip.GzipFile(fileobj=stream) if stream.peek(2)[:2] == b"\x1f\x8b" else stream
        data = source.read(4)  # enough to tell the encoding
        decoder = codecs.getincrementaldecoder(json.detect_encoding(data))("graphjin_env.mark")
        newlines = io.IncrementalNewlineDecoder(decoder, translate=True)
        while data:
            yield newlines.decode(data)
            data = source.read1(_CHUNK)
        yield newlines.decode(b"", final=True)
    finally:
        if not stream.closed:
            stream.detach()  # standard input is not ours to close


def _mark(error: Any) -> tuple[str | bytes, int]:
    try:
        return codecs.lookup_error("surrogatepass")(error)
    except UnicodeDecodeError as bad:
        return _UNDECODABLE, bad.end


codecs.register_error("graphjin_env.mark", _mark)


class _Reader:
    def __init__(self, path: Path, chunks: Iterator[str]) -> None:
        self._path, self._chunks = path, chunks
        self._buffer, self._position, self._line = "", 0, 1
        self._indent = ""  # The indentation of the current line.
        self._damage: Exception | None = None

    def records(self) -> Iterator[tuple[int, dict[str, Any] | BadRecord]]:
        array_line = 0
        while first := self._skip_space():
            if first in (",]" if array_line else "["):
                array_line = {"[": self._line, ",": array_line, "]": 0}[first]
                self._position += 1
                continue
            line = self._line
            try:
                value = self._value()
            except ValueError as error:
                pretty = self._buffer.startswith("{\n", self._position)
                cause, may_be_torn = str(error), not (pretty or isinstance(error, _TooLarge))
                if array_line == line:
                    array_line, cause = 0, f"{cause}; the rest of the array on this line is lost with it"
                found = self._skip_to(f"\n{self._indent}{{" if pretty else "\n")
                cause = cause if found or not self._damage else str(self._damage)
                yield line, BadRecord(self._path, line, cause, torn=may_be_torn and not (found or self._damage))
                if not found:
                    return
            else:
                yield line, value
        if self._damage or array_line:
            unclosed = f"the array that opens on line {array_line} is never closed"
            yield self._line, BadRecord(self._path, self._line, self._damage or unclosed)

    def _value(self) -> Any:
        if len(self._buffer) - self._position < _CHUNK // 4:
            self._read(_CHUNK)  # a parse that meets the buffer's end is wasted
        if not self._buffer.startswith("{", self._position):
            start = self._buffer[self._position : self._position + 30].partition("\n")[0]
            raise ValueError(f"expected a JSON object, not {start!r}")
        while True:
            try:
                value, end = _decode_at(self._buffer, self._position)
                break
            except RecursionError:
                raise ValueError(f"the record cannot be read: {_json.TOO_DEEP}") from None
            except json.JSONDecodeError as error:
                # Only an error at the very end of the buffer can be mended by reading on.
                cut = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - 12
                size, offset = len(self._buffer) - self._position, error.pos - self._position
                reason = error.msg.removesuffix(" at").removesuffix(" starting")
            limit = _MAX_BYTES_OF_OURS if _OUR_RECORD.match(self._buffer, self._position) else _json.MAX_BYTES
            room = limit + 1 - size
            if cut and room <= 0:
                raise _TooLarge(f"the record is larger than {limit >> 20} MiB")
            if not (cut and self._read(min(size, room))):
                if self._buffer.startswith(_UNDECODABLE, self._position + offset):
                    raise ValueError(f"character {offset + 1} of the record is not UTF-8 or UTF-16 text")
                raise ValueError(f"not valid JSON: {reason}, {offset} characters into the record")
        try:
            _json.check_depth(value)
        except ValueError as error:
            raise ValueError(f"the record cannot be read: {error}") from None
        self._advance(end)
        return value

    def _skip_space(self) -> str:
        """Move to the next character that is not white space, and return it. "" at the end."""
        while True:
            match = _SPACE.match(self._buffer, self._position)
            assert match
            _, newline, indent = match[0].replace("\ufeff", "").rpartition("\n")
            self._indent = (indent if newline else self._indent + indent)[:100]
            self._advance(match.end())
            if self._position < len(self._buffer) or not self._read():
                return self._buffer[self._position : self._position + 1]

    def _skip_to(self, marker: str) -> bool:
        while (found := self._buffer.find(marker, self._position)) < 0:
            self._advance(max(self._position, len(self._buffer) - len(marker) + 1))
            if not self._read():
                return False
        self._advance(found)
        return True

    def _advance(self, position: int) -> None:
        # Looking for one line end is far quicker than counting them.
        if self._buffer.find("\n", self._position, position) >= 0:
            self._line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _read(self, wanted: int = 1) -> bool:
        """Add at least `wanted` characters to the buffer, or what is left. Says whether there were any."""
        parts, added = [], 0
        try:
            for chunk in self._chunks:
                parts.append(chunk)
                added += len(chunk)
                if added >= wanted:
                    break
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            self._damage = ValueError(f"the gzip stream is damaged: {error}")
        if added:
            self._buffer, self._position = "".join([self._buffer[self._position :], *parts]), 0
        return added > 0
