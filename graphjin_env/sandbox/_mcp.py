"""An external episode's MCP endpoint: streamable HTTP, with every reply as an event stream."""

from __future__ import annotations

import json
import uuid
from typing import Any

from ._session import Session
from ._web import Request, Response, event_stream

_INSTRUCTIONS = (
    "query_catalog describes the tables, and execute_graphql reads and writes them. The role anon may only read."
)
_VERSIONS = ("2025-11-25", "2025-06-18", "2025-03-26")
_TOOLS = [
    {
        "name": "query_catalog",
        "description": "List or search the tables' cards, or read some by id.",
        "inputSchema": {
            "type": "object",
            "properties": {
                "id": {"type": "string"},
                "ids": {"type": "array", "items": {"type": "string"}},
                "search": {"type": "string"},
            },
        },
    },
    {
        "name": "execute_graphql",
        "description": 'Run GraphQL, such as query { accounts(where: {plan: {eq: "pro"}}) { count_id } }.',
        "inputSchema": {
            "type": "object",
            "properties": {"query": {"type": "string"}, "variables": {"type": "object"}},
            "required": ["query"],
        },
    },
    {
        "name": "ask_graphjin_agent",
        "description": "Hand the task to the server's own agent.",
        "inputSchema": {"type": "object", "properties": {"instruction": {"type": "string"}}},
    },
]


class McpEndpoint:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._clients: set[str] = set()
        self.identity = {"X-User-ID": "1", "X-User-Role": session.role}

    def respond(self, request: Request) -> Response:
        client, accept = request.headers.get("Mcp-Session-Id", ""), request.headers.get("Accept", "")
        if any(request.headers.get(name) != value for name, value in self.identity.items()):
            return Response("send the lease's headers with every request\n", 401)
        if client and client not in self._clients:
            return Response("session not found\n", 404)
        if request.command == "DELETE":
            self._clients.discard(client)
            return Response("", 204)
        if request.command != "POST":
            return Response("only POST and DELETE are served\n", 405)
        if "application/json" not in accept or "text/event-stream" not in accept:
            return Response("Accept must list application/json and text/event-stream\n", 400)

        message, headers = request.json(), {}
        method, params = message.get("method"), message.get("params")
        params = params if isinstance(params, dict) else {}
        if method == "initialize":
            headers["Mcp-Session-Id"] = client = uuid.uuid4().hex
            self._clients.add(client)
        if not client:
            return Response("initialize first, then send Mcp-Session-Id\n", 400)
        if method is None or "id" not in message:
            return Response("", 202)
        answer = {"jsonrpc": "2.0", "id": message["id"], **self._answer(method, params)}
        return event_stream(f"event: message\ndata: {json.dumps(answer)}", **headers)

    def _answer(self, method: object, params: dict[str, Any]) -> dict[str, Any]:
        if method == "initialize":
            version = params["protocolVersion"] if params.get("protocolVersion") in _VERSIONS else _VERSIONS[0]
            server = {"name": "graphjin-env-sandbox", "version": "1"}
            about = {"capabilities": {"tools": {}}, "serverInfo": server, "instructions": _INSTRUCTIONS}
            return {"result": {"protocolVersion": version, **about}}
        if method == "ping":
            return {"result": {}}
        if method == "tools/list":
            return {"result": {"tools": _TOOLS}}
        if method == "tools/call":
            arguments = params.get("arguments")
            return self._call(params.get("name"), arguments if isinstance(arguments, dict) else {})
        return {"error": {"code": -32601, "message": f"method {method} not found"}}

    def _call(self, name: object, arguments: dict[str, Any]) -> dict[str, Any]:
        query, variables = arguments.get("query"), arguments.get("variables") or {}
        if name not in [tool["name"] for tool in _TOOLS]:
            return {"error": {"code": -32602, "message": f"unknown tool {name}"}}
        if name == "ask_graphjin_agent":
            return _tool_error("the sandbox lists this tool as the server does, but has no agent behind it")
        if name == "execute_graphql" and not (isinstance(query, str) and isinstance(variables, dict)):
            return _tool_error("query must be a string, and variables an object")
        data = self._session.call(str(name), arguments)
        return {"result": {"content": [{"type": "text", "text": json.dumps(data)}], "structuredContent": data}}


def _tool_error(text: str) -> dict[str, Any]:
    return {"result": {"content": [{"type": "text", "text": text}], "isError": True}}
