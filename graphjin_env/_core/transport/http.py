"""The one place that opens a socket.

`http.client` sends and reads. This adds what it lacks: a deadline for the whole request, cancelling, a limit on a
reply's size, and connections that are reused. A POST is never sent twice.
"""

from __future__ import annotations

import contextlib
import errno
import http.client
import io
import select
import socket
import ssl
import sys
import time
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from ...errors import FailureKind, GraphJinError
from ..concurrency.cancel import Cancelled, on_cancel
from ..concurrency.threads import notify_after_fork
from ..types.strict_json import MAX_BYTES
from .address import Address

# Under the 5 s after which common servers close an idle connection: a POST that races that close cannot be resent.
_MAX_IDLE_SECONDS = 4.0
_CONNECT_SECONDS = 20.0
_KEEPALIVE_SECONDS = 30
_TIMEOUT_SLACK_SECONDS = 0.05
_ERRORS = (OSError, ValueError, http.client.HTTPException)

# The `code` of an error from a connection that could not be opened.
CONNECTION_REFUSED, NO_DESCRIPTORS = "connection_refused", "no_descriptors"
_CODES = {errno.ECONNREFUSED: CONNECTION_REFUSED, errno.EMFILE: NO_DESCRIPTORS, errno.ENFILE: NO_DESCRIPTORS}


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes


class Response(http.client.HTTPResponse):
    """A reply that is being read, under a deadline and a limit on its size."""

    def __init__(self, sock: socket.socket, *, deadline: float, **options: Any) -> None:
        self._incoming = _Incoming(sock, deadline)
        super().__init__(self._incoming, **options)  # type: ignore[arg-type]

    def begin(self) -> None:
        super().begin()
        _check_size(self.length or 0)
        self._incoming.may_end = self.length is None and not self.chunked

    def read_all(self) -> bytes:
        return self.read(MAX_BYTES + 1)

    def skip_rest(self, seconds: float) -> bool:
        """Read to the end, so that the connection can be reused. Say whether the end came within `seconds`."""
        self._incoming.deadline = min(self._incoming.deadline, time.monotonic() + seconds)
        try:
            self.read_all()
        except _ERRORS:
            self.will_close = True
        return not self.will_close


class _Incoming(io.RawIOBase):
    """The socket as `http.client` reads it.

    Left to itself, `http.client` starts its timeout again with each byte, so a reply that trickles never meets it.
    It also takes a hang-up for the end of the reply, which would pass half of one off as whole.
    """

    def __init__(self, sock: socket.socket, deadline: float) -> None:
        self.deadline = deadline
        self.may_end = False  # True for a body that only a hang-up ends.
        self._sock, self._stream, self._received = sock, sock.makefile("rb", buffering=0), 0

    def makefile(self, mode: str) -> io.BufferedReader:
        return io.BufferedReader(self, 2**16)  # A usual reply then takes one read.

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        _limit_waits(self._sock, self.deadline)
        count = self._stream.readinto(buffer) or 0
        if not count and not self.may_end:
            raise ConnectionError("the peer closed it")
        self._received += count
        _check_size(self._received)
        return count

    def close(self) -> None:
        self._stream.close()
        super().close()


class Transport:
    """Requests to one address. Safe to share between threads, to inherit through fork and to pickle."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self.idle = IdleConnections()
        self._tls: ssl.SSLContext | None = None
        weakref.finalize(self, self.idle.close)

    def __reduce__(self) -> tuple[Any, ...]:
        return Transport, (self.address,)

    def with_headers(self, headers: Mapping[str, str]) -> Transport:
        other = Transport(self.address.with_headers(headers))
        if self.address.tls:
            other._tls = self._tls_context()  # A new context would load every certificate again.
        return other

    def close(self) -> None:
        self.idle.close()

    def request(
        self,
        method: str,
        path: str,
        body: bytes | None = None,
        *,
        timeout: float,
        headers: Mapping[str, str] | None = None,
        read: Callable[[Response], bytes] = Response.read_all,
    ) -> Reply:
        """Return the reply, whatever its status."""
        deadline = time.monotonic() + timeout
        fields = {**self.address.headers, **(headers or {})}
        if body is not None:
            fields["content-type"] = "application/json"

        def send(connection: http.client.HTTPConnection) -> Reply:
            is_reusable, cancelling = False, on_cancel(partial(_hang_up, connection.sock))
            try:
                with cancelling:
                    _set_deadline(connection, deadline)
                    _send_in_one_piece(connection, method, self.address.target(path), body, fields)
                    with connection.getresponse() as response:
                        assert isinstance(response, Response)
                        reply = Reply(response.status, response.headers, read(response))
                        is_reusable = response.isclosed() and not response.will_close and response.status >= 200
                return reply
            except _ERRORS as error:
                if cancelling.fired:
                    raise Cancelled from None
                raise self._failure(error, method, path, timeout) from None
            finally:
                if is_reusable and not cancelling.fired and fields.get("connection") != "close":
                    self.idle.add(connection)
                else:
                    connection.close()

        if reused := self.idle.take():
            try:
                return send(reused)
            except GraphJinError as error:
                # The peer may have closed it just as we wrote. A POST may have arrived, so it is never sent again.
                if method == "POST" or error.kind is not FailureKind.CONNECTION_LOST:
                    raise
                self.idle.hang_ups += 1
        return send(self._connect(path, min(deadline, time.monotonic() + _CONNECT_SECONDS)))

    def excerpt(self, text: bytes | str) -> str:
        """A peer's words as one short, printable line without our credentials."""
        if isinstance(text, bytes):
            text = text[:20_000].decode("utf-8", "replace")
        line = " ".join("".join(c if c.isprintable() else " " for c in self.address.redact(text)[:2000]).split())
        return line if len(line) <= 300 else line[:300] + "…"

    def _connect(self, path: str, deadline: float) -> http.client.HTTPConnection:
        address = self.address
        host, port = address.proxy or (address.host, address.port)
        connection = http.client.HTTPConnection(host, port)
        if address.tls:
            connection = http.client.HTTPSConnection(host, port, context=self._tls_context())
            if address.proxy:
                connection.set_tunnel(address.host, address.port, {"host": address.authority, **address.proxy_headers})
        try:
            _set_deadline(connection, deadline)
            connection.connect()
            _keep_alive(connection.sock)
        except _ERRORS as error:
            connection.close()
            via = f" through the proxy {host}:{port}" if address.proxy else ""
            message = f"cannot reach {address.url}{via}: {self.excerpt(str(error))}"
            code = _CODES.get(getattr(error, "errno", None) or 0)
            raise GraphJinError(message, url=address.url + path, code=code, kind=FailureKind.UNREACHABLE) from None
        return connection

    def _tls_context(self) -> ssl.SSLContext:
        """Made on first use, with no lock for a fork to inherit. If two threads each make one, either will do."""
        if self._tls is None:
            self._tls = ssl.create_default_context()
        return self._tls

    def _failure(self, error: Exception, method: str, path: str, timeout: float) -> GraphJinError:
        detail, url = self.excerpt(str(error) or type(error).__name__), self.address.url + path
        if isinstance(error, TimeoutError):
            kind, message = FailureKind.REQUEST_TIMEOUT, f"timed out after {timeout:g} s"
        elif isinstance(error, OSError):
            kind, message = FailureKind.CONNECTION_LOST, f"the connection was lost before the whole reply ({detail})"
        else:
            kind, message = FailureKind.BAD_REPLY, f"the reply cannot be read: {detail}"
        return GraphJinError(f"{method} {url}: {message}", url=url, kind=kind)


class IdleConnections:
    """Those that wait for the next request, the newest last, each with the time when it was added."""

    def __init__(self) -> None:
        self.hang_ups = 0
        self._waiting: deque[tuple[http.client.HTTPConnection, float]] = deque()
        notify_after_fork(self)

    def after_fork(self) -> None:
        self.close()

    def add(self, connection: http.client.HTTPConnection) -> None:
        self._waiting.append((connection, time.monotonic()))

    def take(self) -> http.client.HTTPConnection | None:
        newest = self._take_newest()
        return newest[0] if newest else None

    def count_hang_ups(self) -> int:
        """How often the peer has been found to have closed an idle connection, as one that restarts does."""
        if newest := self._take_newest():
            self._waiting.append(newest)
        return self.hang_ups

    def close(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._waiting.pop()[0].close()

    def _take_newest(self) -> tuple[http.client.HTTPConnection, float] | None:
        """Close those that are too old, or that the peer has closed, until one can be used."""
        with contextlib.suppress(IndexError):
            while True:
                connection, added_at = self._waiting.pop()
                if time.monotonic() - added_at < _MAX_IDLE_SECONDS:
                    if _is_quiet(connection.sock):
                        return connection, added_at
                    self.hang_ups += 1
                connection.close()
        return None


def _send_in_one_piece(connection: http.client.HTTPConnection, *request: Any) -> None:
    """`http.client` would send the headers and the body apart, and wake the peer and our other threads twice."""
    pieces: list[bytes] = []
    connection.send = pieces.append  # type: ignore[assignment]
    connection.request(*request)
    connection.sock.sendall(b"".join(pieces))


def _set_deadline(connection: http.client.HTTPConnection, deadline: float) -> None:
    connection.timeout = _seconds_until(deadline)
    connection.response_class = partial(Response, deadline=deadline)  # type: ignore[assignment]
    if connection.sock:
        _limit_waits(connection.sock, deadline)


def _limit_waits(sock: socket.socket, deadline: float) -> None:
    """A timeout that is still nearly right is kept, because setting one makes the threads change turns."""
    seconds = _seconds_until(deadline)
    if not seconds <= (sock.gettimeout() or 0) <= seconds + _TIMEOUT_SLACK_SECONDS:
        sock.settimeout(seconds + _TIMEOUT_SLACK_SECONDS / 2)


def _seconds_until(deadline: float) -> float:
    seconds = deadline - time.monotonic()
    if seconds <= 0:
        raise TimeoutError("timed out")
    return min(seconds, 1e6)  # A socket takes no infinite timeout.


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")


def _keep_alive(sock: socket.socket) -> None:
    """A NAT drops a connection that is silent for minutes, as one is while a model writes."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name in "TCP_KEEPIDLE", "TCP_KEEPALIVE", "TCP_KEEPINTVL":  # The second is macOS's name for the first.
        if hasattr(socket, name):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _KEEPALIVE_SECONDS)


def _is_quiet(sock: socket.socket) -> bool:
    """Whether an idle connection is still open, with nothing unasked for in it."""
    if sys.platform == "win32":
        return not select.select([sock], [], [], 0)[0]
    poll = select.poll()  # select fails on a descriptor above 1023.
    poll.register(sock, select.POLLIN)
    return not poll.poll(0)


def _hang_up(sock: socket.socket) -> None:
    with contextlib.suppress(OSError):
        socket.socket.shutdown(sock, socket.SHUT_RDWR)  # SSLSocket's own would drop TLS under the reading thread.
