"""The one place that opens a socket: reused connections, a deadline for each request, and cancelling."""

from __future__ import annotations

import contextlib
import errno
import select
import socket
import ssl
import sys
import time
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..errors import FailureKind, GraphJinError
from ._address import Address
from ._cancel import Cancelled, on_cancel
from ._fork import notify_after_fork
from ._loop import later
from ._wire import EXCHANGE_ERRORS, Exchange, seconds_until

# Under the 5 s after which common servers close an idle connection: a POST that races that close cannot be resent.
_MAX_IDLE_SECONDS = 4.0
_CONNECT_SECONDS = 20.0
_KEEPALIVE_SECONDS = 30

# The `code` of an error from a connection that could not be opened.
CONNECTION_REFUSED, NO_DESCRIPTORS = "connection_refused", "no_descriptors"
_CODES = {errno.ECONNREFUSED: CONNECTION_REFUSED, errno.EMFILE: NO_DESCRIPTORS, errno.ENFILE: NO_DESCRIPTORS}


class Reply(NamedTuple):
    status: int
    headers: dict[str, str]  # with lower-case names
    body: bytes


class Transport:
    """Requests to one address. Safe to share between threads, to inherit through fork and to pickle."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self._idle = _IdleSockets()
        self._tls: ssl.SSLContext | None = None
        weakref.finalize(self, self._idle.close)

    def __reduce__(self) -> tuple[Any, ...]:
        return Transport, (self.address,)

    def with_headers(self, headers: Mapping[str, str]) -> Transport:
        other = Transport(self.address.with_headers(headers))
        if self.address.tls:
            other._tls = self._tls_context()  # a new context would load every certificate again
        return other

    def close(self) -> None:
        self._idle.close()

    def count_hang_ups(self) -> int:
        """How often the peer has been found to have closed an idle connection, as one that restarts does."""
        return self._idle.count_hang_ups()

    def request(
        self,
        method: str,
        path: str,
        body: bytes | None = None,
        *,
        timeout: float,
        headers: Mapping[str, str] | None = None,
        read: Callable[[Exchange], bytes] = Exchange.read,
    ) -> Reply:
        """Return the reply, whatever its status."""
        deadline = time.monotonic() + timeout
        fields = {**self.address.headers, **(headers or {})}
        if body is not None:
            fields |= {"content-type": "application/json", "content-length": str(len(body))}

        def send(sock: socket.socket) -> Reply:
            reusable = False
            watch = on_cancel(lambda: _hang_up(sock))
            try:
                with watch:
                    exchange = Exchange(sock, deadline, method, self.address.target(path), fields, body or b"")
                    with contextlib.closing(exchange):
                        reply = Reply(exchange.status, exchange.headers, read(exchange))
                reusable = exchange.reusable and not watch.fired
                return reply
            except EXCHANGE_ERRORS as error:
                if watch.fired:
                    raise Cancelled from None
                raise self._failure(error, f"{method} {self.address.url}{path}", path, timeout) from None
            finally:
                if reusable:
                    self._idle.add(sock)
                else:
                    sock.close()

        if reused := self._idle.take():
            try:
                return send(reused.sock)
            except GraphJinError as error:
                # The peer may have closed it just as we wrote. A POST may have arrived, so it is never sent again.
                if method == "POST" or error.kind is not FailureKind.CONNECTION_LOST:
                    raise
                self._idle.hang_ups += 1
        return send(self._connect(path, min(deadline, time.monotonic() + _CONNECT_SECONDS)))

    def excerpt(self, text: bytes | str) -> str:
        """A peer's words as one short, printable line without our credentials."""
        if isinstance(text, bytes):
            text = text[:20_000].decode("utf-8", "replace")
        line = " ".join("".join(c if c.isprintable() else " " for c in self.address.redact(text)[:2000]).split())
        return line if len(line) <= 300 else line[:300] + "…"

    def _connect(self, path: str, deadline: float) -> socket.socket:
        address = self.address
        try:
            with contextlib.ExitStack() as on_error:
                peer = address.proxy or (address.host, address.port)
                sock = on_error.enter_context(socket.create_connection(peer, seconds_until(deadline)))
                _set_options(sock)
                if address.tls and address.proxy:
                    headers = {"host": address.authority, **address.proxy_headers}
                    tunnel = Exchange(sock, deadline, "CONNECT", address.authority, headers, b"")
                    tunnel.close()
                    if tunnel.status != 200:
                        raise OSError(f"the proxy answered {tunnel.status}")
                if address.tls:
                    sock.settimeout(seconds_until(deadline))
                    sock = self._tls_context().wrap_socket(sock, server_hostname=address.host)
                on_error.pop_all()
                return sock
        except EXCHANGE_ERRORS as error:
            via = " through the proxy {}:{}".format(*address.proxy) if address.proxy else ""
            message = f"cannot reach {address.url}{via}: {self.excerpt(str(error))}"
            code = _CODES.get(getattr(error, "errno", None) or 0)
            raise GraphJinError(message, url=address.url + path, code=code, kind=FailureKind.UNREACHABLE) from None

    def _tls_context(self) -> ssl.SSLContext:
        """Made on first use, with no lock for a fork to inherit. If two threads each make one, either will do."""
        if self._tls is None:
            self._tls = ssl.create_default_context()
        return self._tls

    def _failure(self, error: Exception, request: str, path: str, timeout: float) -> GraphJinError:
        detail = self.excerpt(str(error) or type(error).__name__)
        if isinstance(error, TimeoutError):
            kind, message = FailureKind.REQUEST_TIMEOUT, f"timed out after {timeout:g} s"
        elif isinstance(error, OSError):
            kind, message = FailureKind.CONNECTION_LOST, f"the connection was lost before the whole reply ({detail})"
        else:
            kind, message = FailureKind.BAD_REPLY, f"the reply cannot be read: {detail}"
        return GraphJinError(f"{request}: {message}", url=self.address.url + path, kind=kind)


class _Idle(NamedTuple):
    sock: socket.socket
    expires: float

    @property
    def usable(self) -> bool:
        return time.monotonic() < self.expires


class _IdleSockets:
    """Connections that wait for the next request, the newest last. Those that are not taken in time are closed."""

    def __init__(self) -> None:
        self.hang_ups = 0
        self._waiting: deque[_Idle] = deque()
        self._added_at = self._sweep_due = 0.0
        notify_after_fork(self)

    def after_fork(self) -> None:
        self._sweep_due = 0.0
        self.close()

    def add(self, sock: socket.socket) -> None:
        self._added_at = time.monotonic()
        self._put_back(_Idle(sock, self._added_at + _MAX_IDLE_SECONDS))

    def _put_back(self, idle: _Idle) -> None:
        self._waiting.append(idle)
        if idle.expires > self._sweep_due:
            self._sweep_due = idle.expires + 1
            later(self._sweep_due - time.monotonic(), self._sweep)

    def count_hang_ups(self) -> int:
        """Looking takes a system call, which is saved just after a reply: no server restarts in 20 ms."""
        if time.monotonic() - self._added_at > 0.02 and (idle := self.take()):
            self._put_back(idle)
        return self.hang_ups

    def take(self) -> _Idle | None:
        with contextlib.suppress(IndexError):
            while not ((idle := self._waiting.pop()).usable and _is_quiet(idle.sock)):
                self.hang_ups += idle.usable
                idle.sock.close()
            return idle
        return None

    def close(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._waiting.pop().sock.close()

    def _sweep(self) -> None:
        for idle in list(self._waiting):
            if not idle.usable:
                with contextlib.suppress(ValueError, IndexError, RuntimeError):  # a request may have taken it just now
                    self._waiting.remove(idle)
                    idle.sock.close()


def _set_options(sock: socket.socket) -> None:
    """A NAT drops a connection that is silent for minutes, as one is while a model writes. Keepalive prevents that."""
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name in "TCP_KEEPIDLE", "TCP_KEEPALIVE", "TCP_KEEPINTVL":  # The second is macOS's name for the first.
        if hasattr(socket, name):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _KEEPALIVE_SECONDS)


def _is_quiet(sock: socket.socket) -> bool:
    """Whether an idle connection is still open, with nothing unasked for in it."""
    if sys.platform == "win32":
        return not select.select([sock], [], [], 0)[0]
    poll = select.poll()  # select fails on a descriptor above 1023
    poll.register(sock, select.POLLIN)
    return not poll.poll(0)


def _hang_up(sock: socket.socket) -> None:
    with contextlib.suppress(OSError):
        socket.socket.shutdown(sock, socket.SHUT_RDWR)  # SSLSocket's own would drop TLS under the reading thread
