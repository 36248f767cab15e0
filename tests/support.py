"""Real servers and processes for the tests to talk to."""

import contextlib
import http.client
import itertools
import json
import re
import shlex
import socket
import socketserver
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from urllib.parse import urlsplit

ROOT = Path(__file__).parent.parent
SAMPLES = ROOT / "tests" / "samples"
TASK_ID = "gjv1_" + "a" * 24
HANG_UP = object()


@dataclass
class Request:
    method: str
    path: str
    headers: http.client.HTTPMessage
    body: bytes
    connection: socket.socket
    port: int

    @property
    def json(self):
        return json.loads(self.body)


class Peer:
    """An HTTP server that answers with `respond(request)` and records each request.

    A response is a JSON value, (status, body), (status, body, headers), raw bytes, or HANG_UP.
    """

    def __init__(self, respond, tls=None, port=0):
        self.requests = []
        self._connections = []
        peer = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def setup(self):
                if tls:
                    self.request = tls.wrap_socket(self.request, server_side=True, do_handshake_on_connect=False)
                peer._connections.append(self.request)
                super().setup()

            def handle(self):
                with contextlib.suppress(OSError):
                    super().handle()

            def finish(self):
                super().finish()
                self.request.close()

            def answer(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                request = Request(self.command, self.path, self.headers, body, self.request, self.client_address[1])
                peer.requests.append(request)
                response = respond(request)
                if response is HANG_UP or isinstance(response, bytes):
                    self.close_connection = True
                if response is not HANG_UP:
                    self.wfile.write(encoded(response))

            do_GET = do_POST = do_DELETE = do_CONNECT = answer

        class Server(socketserver.ThreadingTCPServer):
            daemon_threads = allow_reuse_address = True
            request_queue_size = 256

        self._server = Server(("127.0.0.1", port), Handler)
        self.port = self._server.server_address[1]
        self.url = f"http{'s' if tls else ''}://127.0.0.1:{self.port}"
        threading.Thread(target=self._server.serve_forever, args=(0.005,), daemon=True).start()

    def sent(self, method, path):
        return [request for request in self.requests if (request.method, request.path) == (method, path)]

    def drop_connections(self):
        for connection in self._connections:
            with contextlib.suppress(OSError):
                socket.socket.shutdown(connection, socket.SHUT_RDWR)

    def close(self):
        self._server.shutdown()
        self._server.server_close()
        self.drop_connections()


def encoded(response):
    if isinstance(response, bytes):
        return response
    status, body, headers = (*response, {})[:3] if isinstance(response, tuple) else (200, response, {})
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    fields = {"Content-Type": "application/json", "Content-Length": len(body), **headers}
    head = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
    return f"HTTP/1.1 {status} X\r\n{head}\r\n".encode() + body


def fetch(url, method, path, body=None, headers=()):
    """One request that uses none of our client. Returns the status, the body (parsed, if JSON) and the headers."""
    with contextlib.closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=20)) as connection:
        connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, dict(headers))
        response = connection.getresponse()
        data = response.read()
    headers = {name: value for name, value in response.getheaders() if name not in ("Content-Length", "Connection")}
    return (
        response.status,
        json.loads(data) if data and "json" in response.getheader("Content-Type", "") else data,
        headers,
    )


def forward(request, url, path=None):
    return fetch(url, request.method, path or request.path, request.body or None, request.headers.items())


def chat(content, **choice):
    return {"choices": [{"message": {"role": "assistant", "content": content}, "finish_reason": "stop", **choice}]}


def tool_calls(*calls):
    """A chat reply that makes these calls, each a name and its arguments."""
    functions = [{"name": name, "arguments": arguments} for name, arguments in calls]
    made = [{"id": f"c{n}", "type": "function", "function": function} for n, function in enumerate(functions)]
    return {
        "choices": [
            {"message": {"role": "assistant", "content": None, "tool_calls": made}, "finish_reason": "tool_calls"}
        ]
    }


def program(text):
    return json.dumps({"javascriptCode": text})


def unused_url():
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        return f"http://127.0.0.1:{sock.getsockname()[1]}"


def eventually(condition):
    deadline = time.monotonic() + 20
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)
    return result


def in_background(function):
    """Start `function`, and return a function that waits for what it returned or raised."""
    outcome = []

    def run():
        try:
            outcome.append(function())
        except RuntimeError as error:
            outcome.append(error)

    threading.Thread(target=run, daemon=True).start()
    return lambda: eventually(lambda: outcome)[0]


def snippets(heading, language="python", page="reference/frameworks.md"):
    """The code blocks of the manual's section with this heading, so that a suite can run them as they are written."""
    text = (ROOT / "docs" / page).read_text("utf-8")
    [section] = re.findall(rf"(?ms)^## {re.escape(heading)}\n(.*?)(?=^## |\Z)", text)
    blocks = re.findall(rf"(?ms)^```{language}\n(.*?)^```", section)
    assert blocks
    return blocks


def commands(script):
    """Each line of a shell snippet, as the arguments with which `python` runs it in this environment."""
    programs = {"python": [], "graphjin-env": ["-m", "graphjin_env"]}
    lines = [shlex.split(line.partition(" &")[0]) for line in script.replace("\\\n", " ").splitlines()]
    return [[*programs.get(name, [Path(sys.executable).with_name(name)]), *arguments] for name, *arguments in lines]


def announced_url(output):
    """The first URL that a server prints, which is where it listens."""
    return next(match[0] for line in output if (match := re.search(r"http://127\.0\.0\.1:\d+", line)))


def take(collector, count):
    return list(itertools.islice(collector, count))


def jsonl(text):
    return [json.loads(line) for line in text.splitlines()]


@contextlib.contextmanager
def python(*arguments, **options):
    """A Python process in the checkout, killed at the end of the block if it is still running."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": ROOT, **options}
    with subprocess.Popen([sys.executable, *map(str, arguments)], **options) as process:
        try:
            yield process
        finally:
            process.kill()
