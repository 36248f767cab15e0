"""A small threaded HTTP server for the stand-ins."""

from __future__ import annotations

import contextlib
import json
import socket
import socketserver
import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler
from typing import Any, NamedTuple, TypeVar
from urllib.parse import parse_qsl
from weakref import WeakSet

Self = TypeVar("Self", bound="WebServer")
Responder = Callable[["Request"], "Response"]


class WebServer:
    """Serves on threads of its own, from the moment it is made until `close`. It calls `tick` many times a second."""

    def __init__(self, listen: str, respond: Responder, tick: Callable[[], None] = lambda: None) -> None:
        host, _, port = listen.rpartition(":")
        if not port.isdecimal() or int(port) > 65535:
            raise ValueError(f"listen must be HOST:PORT, not {listen!r}")
        try:
            self._listener = _Listener(host.strip("[]"), int(port), respond, tick)
        except OSError as error:
            raise OSError(error.errno, f"cannot listen on {listen}: {error.strerror}") from None
        shown = "127.0.0.1" if host in ("", "0.0.0.0") else host
        self.url = f"http://{shown}:{self._listener.server_address[1]}"
        threading.Thread(target=self._listener.serve_forever, args=(0.02,), daemon=True).start()

    def close(self) -> None:
        """Stop, and cut every connection as a killed process would. It can be called twice."""
        with contextlib.suppress(OSError):
            self._listener.socket.shutdown(socket.SHUT_RDWR)  # wakes the accepting thread
        self._listener.shutdown()
        self._listener.server_close()
        for connection in self._listener.connections:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Response(NamedTuple):
    """A dict is sent as JSON, and a string as plain text."""

    body: dict[str, Any] | str
    status: int = 200
    headers: dict[str, str] | None = None


def event_stream(*events: str, **headers: str) -> Response:
    return Response("".join(f"{event}\n\n" for event in events), 200, {"Content-Type": "text/event-stream", **headers})


class HangUp(Exception):
    """Close the connection without a reply."""


class Refusal(Exception):
    """An error reply in the server's format."""

    def __init__(self, status: int, code: str, message: str = "") -> None:
        self.response = Response({"error": code} | ({"message": message} if message else {}), status)


class Request(BaseHTTPRequestHandler):
    """One connection, and the request that it has just read."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Listener

    def json(self, limit: int | None = 2**20) -> dict[str, Any]:
        try:
            value = json.loads(self._body[:limit] or b"{}")
        except (ValueError, RecursionError) as error:
            raise Refusal(400, "invalid_body", str(error)) from None
        if not isinstance(value, dict):
            raise Refusal(400, "invalid_body", "the body is not a JSON object")
        return value

    def check_connected(self) -> None:
        try:
            self.connection.setblocking(False)
            if not self.connection.recv(1, socket.MSG_PEEK):
                raise HangUp
        except BlockingIOError:
            pass
        finally:
            self.connection.setblocking(True)

    def handle(self) -> None:
        with contextlib.suppress(HangUp, OSError):
            super().handle()

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def _serve(self) -> None:
        self.path, _, query = self.path.partition("?")
        self.query = dict(parse_qsl(query))
        try:
            self._body = self._read_body()
            body, status, headers = self.server.respond(self)
        except Refusal as refusal:
            body, status, headers = refusal.response
        kind = "text/plain; charset=utf-8" if isinstance(body, str) else "application/json"
        data = (body if isinstance(body, str) else json.dumps(body)).encode()
        fields = {"Content-Type": kind, "Content-Length": len(data), **(headers or {})}
        if self.close_connection:
            fields["Connection"] = "close"
        head = f"HTTP/1.1 {status} {self.responses[status][0]}\r\n"
        head += "".join(f"{name}: {value}\r\n" for name, value in fields.items())
        self.wfile.write(f"{head}\r\n".encode() + data)

    do_GET = do_POST = do_PUT = do_DELETE = _serve

    def _read_body(self) -> bytes:
        try:
            if self.headers.get("Transfer-Encoding", "").lower() != "chunked":
                return self.rfile.read(max(0, int(self.headers.get("Content-Length", 0))))
            parts = []
            while size := int(self.rfile.readline().partition(b";")[0], 16):
                parts.append(self.rfile.read(size + 2)[:-2])
            self.rfile.readline()
            return b"".join(parts)
        except ValueError:
            self.close_connection = True
            raise Refusal(400, "unreadable_body") from None


class _Listener(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 1024

    def __init__(self, host: str, port: int, respond: Responder, tick: Callable[[], None]) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.respond, self._tick = respond, tick
        self.connections: WeakSet[socket.socket] = WeakSet()
        super().__init__((host, port), Request)

    def process_request(self, request: Any, client_address: Any) -> None:
        self.connections.add(request)
        super().process_request(request, client_address)

    def service_actions(self) -> None:
        self._tick()
