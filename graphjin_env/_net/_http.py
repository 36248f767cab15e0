"""The one place that opens a socket: reused connections, a deadline for each request, and cancelling."""

from __future__ import annotations

import contextlib
import os
import select
import socket
import ssl
import sys
import time
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from ..errors import FailureKind, GraphJinError
from ._address import Address
from ._cancel import Cancelled, on_cancel
from ._wire import Exchange, seconds_until

# Under the 5 s after which common servers close an idle connection: a POST that races that close cannot be resent.
_MAX_IDLE_SECONDS = 4.0
_CONNECT_SECONDS = 20.0


class Reply(NamedTuple):
    status: int
    headers: dict[str, str]  # with lower-case names
    body: bytes


class Transport:
    """Requests to one address. Safe to share between threads, to inherit through fork and to pickle."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self._idle: deque[tuple[socket.socket, int, float]] = deque()  # with its process and when it was last used
        weakref.finalize(self, _close_all, self._idle)

    def __reduce__(self) -> tuple[Any, ...]:
        return Transport, (self.address,)

    def with_headers(self, headers: Mapping[str, str]) -> Transport:
        other = Transport(self.address.with_headers(headers))
        if self.address.tls:
            other._tls = self._tls  # a new context would load every certificate again
        return other

    def close(self) -> None:
        _close_all(self._idle)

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
                    reply = Reply(exchange.status, exchange.headers, read(exchange))
                reusable = exchange.reusable and not watch.fired
                return reply
            except (OSError, ValueError) as error:
                if watch.fired:
                    raise Cancelled from None
                raise self._failure(error, f"{method} {self.address.url}{path}", path, timeout) from None
            finally:
                if reusable:
                    self._idle.append((sock, os.getpid(), time.monotonic()))
                else:
                    sock.close()

        if reused := self._take_idle():
            try:
                return send(reused)
            except GraphJinError as error:
                # The peer may have closed it just as we wrote. A POST may have arrived, so it is never sent again.
                if method == "POST" or error.kind is not FailureKind.CONNECTION_LOST:
                    raise
        return send(self._connect(path, min(deadline, time.monotonic() + _CONNECT_SECONDS)))

    def excerpt(self, text: bytes | str) -> str:
        """A peer's words as one short, printable line without our credentials."""
        if isinstance(text, bytes):
            text = text[:20_000].decode("utf-8", "replace")
        line = " ".join("".join(c if c.isprintable() else " " for c in self.address.redact(text)[:2000]).split())
        return line if len(line) <= 300 else line[:300] + "…"

    def _take_idle(self) -> socket.socket | None:
        while True:
            try:
                sock, owner, used = self._idle.pop()
            except IndexError:
                return None
            if owner == os.getpid() and time.monotonic() - used < _MAX_IDLE_SECONDS and _is_quiet(sock):
                return sock
            sock.close()

    def _connect(self, path: str, deadline: float) -> socket.socket:
        address = self.address
        try:
            with contextlib.ExitStack() as on_error:
                peer = address.proxy or (address.host, address.port)
                sock = on_error.enter_context(socket.create_connection(peer, seconds_until(deadline)))
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                if address.tls and address.proxy:
                    headers = {"host": address.authority, **address.proxy_headers}
                    tunnel = Exchange(sock, deadline, "CONNECT", address.authority, headers, b"")
                    if tunnel.status != 200:
                        raise OSError(f"the proxy answered {tunnel.status}")
                if address.tls:
                    sock.settimeout(seconds_until(deadline))
                    sock = self._tls.wrap_socket(sock, server_hostname=address.host)
                on_error.pop_all()
                return sock
        except (OSError, ValueError) as error:
            via = " through the proxy {}:{}".format(*address.proxy) if address.proxy else ""
            message = f"cannot reach {address.url}{via}: {self.excerpt(str(error))}"
            raise GraphJinError(message, url=address.url + path, kind=FailureKind.UNREACHABLE) from None

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        return ssl.create_default_context()

    def _failure(self, error: Exception, request: str, path: str, timeout: float) -> GraphJinError:
        detail = self.excerpt(str(error) or type(error).__name__)
        if isinstance(error, TimeoutError):
            kind, message = FailureKind.REQUEST_TIMEOUT, f"timed out after {timeout:g} s"
        elif isinstance(error, OSError):
            kind, message = FailureKind.CONNECTION_LOST, f"the connection was lost before the whole reply ({detail})"
        else:
            kind, message = FailureKind.BAD_REPLY, f"the reply cannot be read: {detail}"
        return GraphJinError(f"{request}: {message}", url=self.address.url + path, kind=kind)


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


def _close_all(idle: deque[tuple[socket.socket, int, float]]) -> None:
    with contextlib.suppress(IndexError):
        while True:
            idle.pop()[0].close()
