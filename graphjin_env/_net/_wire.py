"""One HTTP/1.1 exchange on a socket, under a deadline.

`http.client` is not used, for two reasons. Its timeout starts again with each byte, so a reply that trickles never
meets it. And it reads headers with the email parser, which takes a third of a step's profile.
"""

from __future__ import annotations

import contextlib
import os
import re
import socket
import time
from collections.abc import Iterator, Mapping

from .._model._json import MAX_BYTES

_BLOCK = 2**16
_STATUS_LINE = re.compile(r"HTTP/1\.([01]) (\d{3})(?: |$)")


def seconds_until(deadline: float) -> float:
    seconds = deadline - time.monotonic()
    if seconds <= 0:
        raise TimeoutError("timed out")
    return min(seconds, 1e6)  # a socket takes no infinite timeout


class Exchange:
    """Sends a request and reads the head of its reply. OSError is the network's failure, and ValueError the peer's."""

    def __init__(
        self, sock: socket.socket, deadline: float, method: str, target: str, headers: Mapping[str, str], body: bytes
    ) -> None:
        self._sock, self._deadline = sock, deadline
        self._buffer, self._position, self._received = b"", 0, 0
        self.reusable = False  # until the whole reply has been read
        head = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
        self._send(f"{method} {target} HTTP/1.1\r\n{head}\r\n".encode("latin-1") + body)

        self.status = 100
        while self.status < 200:
            if not (match := _STATUS_LINE.match(line := self._line())):
                raise ValueError(f"it is not HTTP, and starts with {line[:60]!r}")
            self.status = int(match[2])
            self.headers = self._fields()
        connection = f"{headers.get('connection', '')} {self.headers.get('connection', '')}".lower()
        self._keep_alive = match is not None and match[1] == "1" and "close" not in connection

    def read(self) -> bytes:
        return b"".join(self.chunks())

    def chunks(self) -> Iterator[bytes]:
        """The body, as it arrives."""
        if self.status in (204, 304):
            pass
        elif "chunked" in self.headers.get("transfer-encoding", "").lower():
            while size := _size(self._line().partition(";")[0], 16):
                yield from self._exactly(size)
                if self._line():
                    raise ValueError("a chunk is longer than it says")
            self._fields()
        elif "content-length" in self.headers:
            yield from self._exactly(_size(self.headers["content-length"], 10))
        else:
            while self._position < len(self._buffer) or self._receive():
                yield self._take(_BLOCK)
            return
        self.reusable = self._keep_alive and self._position == len(self._buffer)

    def discard(self, rest: Iterator[bytes], seconds: float) -> None:
        """Skip what is left of `chunks()`, so that the connection can be reused. Give up after `seconds`."""
        self._deadline = min(self._deadline, time.monotonic() + seconds)
        with contextlib.suppress(OSError, ValueError):
            for _ in rest:
                pass

    def _send(self, data: bytes) -> None:
        """`sendall` first asks whether the socket has room, and each system call hands the GIL to another thread."""
        self._arm()
        if type(self._sock) is socket.socket and os.name == "posix":
            with contextlib.suppress(BlockingIOError):
                data = data[os.write(self._sock.fileno(), data) :]
        if data:
            self._sock.sendall(data)

    def _fields(self) -> dict[str, str]:
        fields: dict[str, str] = {}
        while line := self._line():
            name, _, value = line.partition(":")
            name, value = name.lower(), value.strip()
            if name == "content-length" and ("," in value or name in fields):  # a proxy may repeat it
                value, *others = {length.strip() for length in [*value.split(","), *fields.get(name, "").split()]}
                if others:
                    raise ValueError("its Content-Length headers disagree")
            fields[name] = value
            if len(fields) > 200:
                raise ValueError("it has too many headers")
        return fields

    def _line(self) -> str:
        while (end := self._buffer.find(b"\n", self._position)) < 0:
            if len(self._buffer) - self._position > _BLOCK:
                raise ValueError("it is not HTTP: a line of its head never ends")
            self._require_more()
        start, self._position = self._position, end + 1
        return self._buffer[start:end].rstrip(b"\r").decode("latin-1")

    def _exactly(self, size: int) -> Iterator[bytes]:
        while size:
            if self._position == len(self._buffer):
                self._require_more()
            data = self._take(size)
            size -= len(data)
            yield data

    def _take(self, most: int) -> bytes:
        data = self._buffer[self._position : self._position + most]
        self._position += len(data)
        return data

    def _require_more(self) -> None:
        if not self._receive():
            raise ConnectionError("the peer closed it")

    def _receive(self) -> bool:
        self._arm()
        data = self._sock.recv(_BLOCK)
        self._received += len(data)
        _check_size(self._received)
        self._buffer, self._position = self._buffer[self._position :] + data, 0
        return bool(data)

    def _arm(self) -> None:
        """Make the socket's timeout the time that is left. Setting it is a system call, so near enough will do."""
        seconds = seconds_until(self._deadline)
        if abs((self._sock.gettimeout() or 0) - seconds) > min(0.05, seconds / 100):
            self._sock.settimeout(seconds)


def _size(text: str, base: int) -> int:
    if not text.strip().isalnum():
        raise ValueError(f"{text[:20]!r} is not a length")
    return _check_size(int(text, base))


def _check_size(size: int) -> int:
    if size > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")
    return size
