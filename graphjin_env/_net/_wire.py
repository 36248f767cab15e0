"""One HTTP/1.1 exchange on a socket. `http.client` reads the reply, under our deadline and our limit on its size."""

from __future__ import annotations

import contextlib
import http.client
import io
import socket
import time
from collections.abc import Iterator, Mapping
from typing import Any

from .._model._json import MAX_BYTES

# What an exchange raises. OSError is the network's failure, and the others are the peer's.
EXCHANGE_ERRORS = (OSError, ValueError, http.client.HTTPException)
_BLOCK = 2**16


def seconds_until(deadline: float) -> float:
    seconds = deadline - time.monotonic()
    if seconds <= 0:
        raise TimeoutError("timed out")
    return min(seconds, 1e6)  # a socket takes no infinite timeout


class Exchange:
    """Sends a request and reads the head of its reply. Closing it leaves the socket open."""

    def __init__(
        self, sock: socket.socket, deadline: float, method: str, target: str, headers: Mapping[str, str], body: bytes
    ) -> None:
        head = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
        sock.settimeout(seconds_until(deadline))
        sock.sendall(f"{method} {target} HTTP/1.1\r\n{head}\r\n".encode("latin-1") + body)

        self._incoming = _Incoming(sock, deadline)
        self._response = response = http.client.HTTPResponse(self._incoming)  # type: ignore[arg-type]
        try:
            _read_head(response)
            _set_framing(response)
        except BaseException:
            response.close()
            raise
        self.status = response.status
        self.headers = {name.lower(): " ".join(value.split()) for name, value in response.getheaders()}
        self.reusable = False  # until the whole reply has been read

        self._incoming.may_end = response.length is None and not response.chunked
        says_close = "close" in f"{headers.get('connection')} {response.getheader('connection')}".lower()
        self._keep_alive = response.version == 11 and not says_close and not self._incoming.may_end

    def read(self) -> bytes:
        return b"".join(self.chunks())

    def chunks(self) -> Iterator[bytes]:
        """The body, as it arrives."""
        while data := self._response.read1(_BLOCK):
            yield data
        self.reusable = self._keep_alive

    def discard(self, rest: Iterator[bytes], seconds: float) -> None:
        """Skip what is left of `chunks()`, so that the connection can be reused. Give up after `seconds`."""
        self._incoming.deadline = min(self._incoming.deadline, time.monotonic() + seconds)
        with contextlib.suppress(*EXCHANGE_ERRORS):
            for _ in rest:
                pass

    def close(self) -> None:
        self._response.close()


class _Incoming(io.RawIOBase):
    """The socket as `http.client` sees it, which only calls `makefile`.

    Left to itself, `http.client` starts its timeout again with each byte, so a reply that trickles never meets it.
    It also takes a hang-up for the end of the head or the body, which would pass half a reply off as a whole one.
    """

    def __init__(self, sock: socket.socket, deadline: float) -> None:
        self.deadline = deadline
        self.may_end = False  # true for a body that only a hang-up ends
        self._sock, self._received = sock, 0

    def makefile(self, mode: str) -> io.BufferedReader:
        return io.BufferedReader(self, _BLOCK)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._sock.settimeout(seconds_until(self.deadline))
        count = self._sock.recv_into(buffer)
        if not count and not self.may_end:
            raise ConnectionError("the peer closed it")
        self._received = _checked_size(self._received + count)
        return count


def _read_head(response: http.client.HTTPResponse) -> None:
    response.begin()
    while response.status < 200:  # `begin` skips a 100 reply, but no other interim one.
        response.headers = None  # type: ignore[assignment]
        response.begin()
    if response.headers.defects:  # the headers after a broken one are lost, and the body's length may be among them
        raise ValueError("one of its headers is malformed")


def _set_framing(response: http.client.HTTPResponse) -> None:
    """Say where the body ends. `http.client` would wait for a hang-up if that header is folded, a list or invalid."""
    if response.status in (204, 304):
        response.chunked = False
    elif "chunked" in response.getheader("transfer-encoding", "").lower():
        response.chunked, response.chunk_left, response.length = True, None, None
    elif (lengths := response.getheader("content-length")) is not None:
        length, *others = {length.strip() for length in lengths.split(",")}  # a proxy may repeat it
        if others:
            raise ValueError("its Content-Length headers disagree")
        if not length.isdecimal():
            raise ValueError(f"{length[:20]!r} is not a length")
        response.length = _checked_size(int(length))


def _checked_size(size: int) -> int:
    if size > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")
    return size
