"""A small threaded HTTP server for the stand-ins."""

from __future__ import annotations

import contextlib
import json
import socket
import socketserver
import threading
from dataclasses import dataclass, field
from email.message import Message
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any, TypeVar
from urllib.parse import parse_qsl

Self = TypeVar("Self", bound="WebServer")


class HangUp(Exception):
    """Close the connection without a reply."""


class Refusal(Exception):
    """An error reply in the server's format."""

    def __init__(self, status: int, code: str, message: str = "") -> None:
        self.response = reply({"error": code} | ({"message": message} if message else {}), status)


@dataclass(frozen=True)
class Response:
    status: int
    body: bytes = b""
    content_type: str = "application/json"
    headers: dict[str, str] = field(default_factory=dict)


def reply(value: object, status: int = 200) -> Response:
    return Response(status, json.dumps(value).encode())


def plain_text(status: int, text: str) -> Response:
    return Response(status, f"{text}\n".encode(), "text/plain; charset=utf-8")


def event_stream(*events: str, **headers: str) -> Response:
    return Response(200, "".join(f"{event}\n\n" for event in events).encode(), "text/event-stream", headers)


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    query: dict[str, str]
    headers: Message
    body: bytes
    connection: socket.socket

    def json(self, limit: int | None = 2**20) -> dict[str, Any]:
        try:
            value = json.loads(self.body[:limit] or b"{}")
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


class WebServer:
    """Serves from the moment it is made until `close`, on threads of its own."""

    def __init__(self, listen: str) -> None:
        host, _, port = listen.rpartition(":")
        if not port.isdecimal() or int(port) > 65535:
            raise ValueError(f"listen must be HOST:PORT, not {listen!r}")
        try:
            self._listener = _Listener(host.strip("[]"), int(port), self)
        except OSError as error:
            raise OSError(error.errno, f"cannot listen on {listen}: {error.strerror}") from None
        shown = "127.0.0.1" if host in ("", "0.0.0.0") else host
        self.url = f"http://{shown}:{self._listener.server_address[1]}"
        threading.Thread(target=self._listener.serve_forever, args=(0.02,), daemon=True).start()

    def close(self) -> None:
        """Stop at once, cutting every connection as a killed process would. It can be called twice."""
        with contextlib.suppress(OSError):
            self._listener.socket.shutdown(socket.SHUT_RDWR)  # wakes the accepting thread
        self._listener.shutdown()
        self._listener.server_close()
        for connection in list(self._listener.connections):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _respond(self, request: Request) -> Response:
        raise NotImplementedError

    def _tick(self) -> None:
        """Called many times a second."""


class _Listener(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 1024

    def __init__(self, host: str, port: int, app: WebServer) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.app = app
        self.connections: set[socket.socket] = set()
        super().__init__((host, port), _Handler)

    def process_request(self, request: Any, client_address: Any) -> None:
        self.connections.add(request)
        super().process_request(request, client_address)

    def close_request(self, request: Any) -> None:
        self.connections.discard(request)
        super().close_request(request)

    def service_actions(self) -> None:
        self.app._tick()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Listener

    def handle(self) -> None:
        with contextlib.suppress(HangUp, OSError):
            super().handle()

    def respond(self) -> None:
        try:
            path, _, query = self.path.partition("?")
            request = Request(self.command, path, dict(parse_qsl(query)), self.headers, self._body(), self.connection)
            response = self.server.app._respond(request)
        except Refusal as refusal:
            response = refusal.response
        fields = {"Content-Type": response.content_type, "Content-Length": len(response.body), **response.headers}
        if self.close_connection:
            fields["Connection"] = "close"
        head = f"HTTP/1.1 {response.status} {HTTPStatus(response.status).phrase}\r\n"
        head += "".join(f"{name}: {value}\r\n" for name, value in fields.items())
        self.wfile.write(f"{head}\r\n".encode() + response.body)

    do_GET = do_POST = do_PUT = do_DELETE = respond

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def _body(self) -> bytes:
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
