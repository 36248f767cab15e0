"""A small MCP client over streamable HTTP: the handshake, listing tools, calling one, and closing."""

from __future__ import annotations

import contextlib
import itertools
import json
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from ...errors import FailureKind, GraphJinError
from .. import __version__
from ..types import strict_json
from .endpoint import parsed, sized_request, status_error
from .http import Reply, Response, Transport

T = TypeVar("T")

_VERSIONS = ("2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05")  # the first is the one we ask for
_METHOD_NOT_FOUND, _INVALID_PARAMS = -32601, -32602
_STREAM_END_SECONDS = 0.1  # a server should end an event stream right after its answer


@dataclass(frozen=True)
class ToolResult:
    """What a tool returned. `data` is its structured content, or its text parsed as JSON, or None.

    `is_error` is the tool's own flag. A GraphQL error leaves it false and sits in `data["errors"]`.
    """

    text: str
    data: Any
    is_error: bool


class McpSession:
    """Opens on first use. Safe to share between threads."""

    def __init__(self, transport: Transport, path: str, timeout: float) -> None:
        self._transport, self._path, self._timeout = transport, path, timeout
        self._session: dict[str, str] = {}  # the headers that the handshake settled
        self._instructions = ""
        self._ids = itertools.count(1)
        self._opening = threading.Lock()
        self._streams_end = True  # Once the server has left a stream open, we stop waiting for its streams to end.

    def tools(self) -> list[dict[str, Any]]:
        tools: list[dict[str, Any]] = []
        cursors: list[str] = []

        def page(result: dict[str, Any]) -> str:
            tools.extend(strict_json.objects(result, "tools"))
            cursor = strict_json.field(result, "nextCursor", str)
            if cursor in cursors or len(cursors) > 1000:
                raise ValueError("the tool list never ends")
            return cursor

        while cursor := self._request("tools/list", {"cursor": cursors[-1]} if cursors else {}, page):
            cursors.append(cursor)
        return tools

    def instructions(self) -> str:
        """The server's guide to its tools."""
        self._open()
        return self._instructions

    def call(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        return self._request("tools/call", {"name": name, "arguments": arguments}, _tool_result)

    def close(self) -> None:
        session, self._session = self._session, {}
        if "mcp-session-id" in session:
            # This is only a courtesy, because the session ends with its episode anyway.
            with contextlib.suppress(GraphJinError):
                self._transport.request("DELETE", self._path, timeout=0.5, headers=session)

    def _request(self, method: str, params: dict[str, Any], parse: Callable[[dict[str, Any]], T]) -> T:
        session = self._open()
        reply = self._post({"id": next(self._ids), "method": method, "params": params}, session)
        if reply.status == 404 and "mcp-session-id" in session:  # it has expired, and the request was not run
            self._session = {}
            reply = self._post({"id": next(self._ids), "method": method, "params": params}, self._open())
        return self._result(method, reply, parse)

    def _open(self) -> dict[str, str]:
        with self._opening:
            if not self._session:
                client = {"name": "graphjin-env", "version": __version__}
                params = {"protocolVersion": _VERSIONS[0], "capabilities": {}, "clientInfo": client}
                reply = self._post({"id": next(self._ids), "method": "initialize", "params": params}, {})
                version, self._instructions = self._result("initialize", reply, _version_and_instructions)
                session = {"mcp-protocol-version": version}
                if session_id := reply.headers.get("mcp-session-id"):
                    session["mcp-session-id"] = "".join(session_id.split())
                reply = self._post({"method": "notifications/initialized"}, session)
                if not 200 <= reply.status < 300:
                    raise status_error(self._transport, "POST", self._path, reply)
                self._session = session
            return self._session

    def _post(self, message: dict[str, Any], session: dict[str, str]) -> Reply:
        def read(response: Response) -> bytes:
            streamed = response.headers.get("content-type", "").lower().startswith("text/event-stream")
            if not (streamed and "id" in message and "method" in message):
                return response.read_all()
            for data in events(iter(response.read1, b"")):
                event = strict_json.loads(data)
                if not isinstance(event, dict) or "id" not in event:
                    continue
                if "method" in event:  # the server asks us something, and may wait for the answer
                    refusal = {"error": {"code": _METHOD_NOT_FOUND, "message": "not supported"}}
                    self._post(
                        {"id": event["id"], **({"result": {}} if event["method"] == "ping" else refusal)}, session
                    )
                elif event["id"] in (message["id"], None):
                    self._streams_end = self._streams_end and response.skip_rest(_STREAM_END_SECONDS)
                    return data
            raise ConnectionError("the event stream ended without an answer")

        body = sized_request({"jsonrpc": "2.0", **message}, "tool call")
        headers = {"accept": "application/json, text/event-stream", **session}
        return self._transport.request("POST", self._path, body, timeout=self._timeout, headers=headers, read=read)

    def _result(self, method: str, reply: Reply, parse: Callable[[dict[str, Any]], T]) -> T:
        def unwrap(message: dict[str, Any]) -> T:
            if (result := strict_json.optional(message, "result", dict)) is not None:
                return parse(result)
            if (error := strict_json.optional(message, "error", dict)) is None:
                raise ValueError("it has neither `result` nor `error`")
            by_agent = method == "tools/call" and error.get("code") in (_METHOD_NOT_FOUND, _INVALID_PARAMS)
            raise GraphJinError(
                f"MCP {method} failed with {error.get('code')}: {self._transport.excerpt(str(error.get('message')))}",
                url=self._transport.address.url + self._path,
                status=reply.status,
                code=str(error.get("code")),
                kind=FailureKind.INVALID_TOOL_CALL if by_agent else FailureKind.SERVER_ERROR,
            )

        if reply.status != 200 and not (reply.status == 400 and b'"jsonrpc"' in reply.body):
            raise status_error(self._transport, "POST", self._path, reply)
        return parsed(self._transport, "POST", self._path, reply, unwrap)


def events(stream: Iterable[bytes]) -> Iterator[bytes]:
    """The data of each server-sent event that has any, as soon as it is complete."""
    line = bytearray()
    data: list[bytes] = []
    after_return = False
    for chunk in stream:
        *ended, rest = re.split(rb"\r\n|\r|\n", chunk.removeprefix(b"\n") if after_return else chunk)
        after_return = chunk.endswith(b"\r")
        for piece in ended:
            line += piece
            name, _, value = bytes(line).removeprefix(b"\xef\xbb\xbf").partition(b":")
            if name == b"data":
                data.append(value.removeprefix(b" "))
            elif not line:
                if any(data):
                    yield b"\n".join(data)
                data = []
            line.clear()
        line += rest


def _version_and_instructions(result: dict[str, Any]) -> tuple[str, str]:
    version = strict_json.field(result, "protocolVersion", str)
    if version not in _VERSIONS:
        raise ValueError(f"the server speaks MCP {version!r:.40}, and this client {', '.join(_VERSIONS)}")
    return version, strict_json.field(result, "instructions", str)


def _tool_result(result: dict[str, Any]) -> ToolResult:
    parts = strict_json.objects(result, "content")
    text = "\n".join(strict_json.field(part, "text", str) for part in parts if part.get("type") == "text")
    data = result.get("structuredContent")
    if data is None:
        with contextlib.suppress(ValueError):
            data = strict_json.loads(text.encode())
    return ToolResult(
        text or ("" if data is None else json.dumps(data)), data, strict_json.field(result, "isError", bool)
    )
