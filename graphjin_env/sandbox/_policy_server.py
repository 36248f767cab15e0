"""Fake OpenAI-compatible models: one that always answers with the same program, and one that calls tools."""

from __future__ import annotations

import json
import random
import time
import uuid
from typing import Any

from ._database import card_id
from ._solver import by_prompt, solution, wrong_query
from ._tasks import suite
from ._web import Refusal, Request, Response, WebServer, event_stream, reply


def fixed_completion(program: str | None) -> str:
    """The completion that carries a program. The default one counts the accounts."""
    return json.dumps({"javascriptCode": solution(suite()[0]) if program is None else program})


class PolicyServer(WebServer):
    """Checks the plumbing between a server and its policy without a model. `url` works with and without /v1."""

    def __init__(self, program: str | None = None, *, listen: str = "127.0.0.1:0") -> None:
        self._completion = fixed_completion(program)
        super().__init__(listen)

    def _respond(self, request: Request) -> Response:
        route = request.method, request.path.removeprefix("/v1").rstrip("/")
        if route == ("GET", "/models"):
            model = {"id": "policy", "object": "model", "created": 0, "owned_by": "graphjin-env"}
            return reply({"object": "list", "data": [model]})
        if route != ("POST", "/chat/completions"):
            return _error(404, f"there is no {request.method} {request.path}")
        try:
            return self._chat(request.json(limit=None), len(request.body))
        except (Refusal, AttributeError, LookupError, TypeError):
            return _error(400, "the body is not a chat completion request")

    def _message(self, body: dict[str, Any]) -> dict[str, Any]:
        if not (tool := _forced_tool(body)):
            return {"role": "assistant", "content": self._completion}
        call = {"index": 0, "id": "call_0", "type": "function"}
        function = {"name": tool, "arguments": self._completion}
        return {"role": "assistant", "content": None, "tool_calls": [call | {"function": function}]}

    def _chat(self, body: dict[str, Any], size: int) -> Response:
        message = self._message(body)
        finish = "tool_calls" if "tool_calls" in message else "stop"
        written = message["content"] or message["tool_calls"][0]["function"]["arguments"]
        usage = {"prompt_tokens": size // 4, "completion_tokens": len(written) // 4}  # estimates
        usage["total_tokens"] = sum(usage.values())
        head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": body.get("model", "policy")}
        if not body.get("stream"):
            choice = {"index": 0, "message": message, "finish_reason": finish}
            return reply(head | {"object": "chat.completion", "choices": [choice], "usage": usage})
        chunks: list[dict[str, Any]] = [
            {"choices": [{"index": 0, "delta": message, "finish_reason": None}]},
            {"choices": [{"index": 0, "delta": {}, "finish_reason": finish}]},
        ]
        if (body.get("stream_options") or {}).get("include_usage"):
            chunks.append({"choices": [], "usage": usage})
        head["object"] = "chat.completion.chunk"
        return event_stream(*(f"data: {json.dumps(head | chunk)}" for chunk in chunks), "data: [DONE]")


def _forced_tool(body: dict[str, Any]) -> str | None:
    choice = body.get("tool_choice")
    tool = body["tools"][0] if choice == "required" else choice
    return str(tool["function"]["name"]) if isinstance(tool, dict) else None


def _error(status: int, message: str) -> Response:
    return reply({"error": {"message": message, "type": "invalid_request_error"}}, status)


class ToolSolver(PolicyServer):
    """Reads a table's card, queries it and answers. The request's `seed` decides which queries it gets wrong."""

    def __init__(self, error_rate: float = 0.0) -> None:
        self._error_rate = error_rate
        super().__init__()

    def _message(self, body: dict[str, Any]) -> dict[str, Any]:
        messages = body["messages"]
        task = by_prompt()[next(one["content"] for one in reversed(messages) if one["role"] == "user")]
        results = [one["content"] for one in messages if one["role"] == "tool"]
        errs = random.Random(body.get("seed")).random() < self._error_rate
        if not results:
            return _call(0, "query_catalog", id=card_id(task.table))
        if len(results) > 1:
            return {"role": "assistant", "content": json.dumps(json.loads(results[-1]).get("data"))}
        if task.category == "refusal" and not errs:
            return {"role": "assistant", "content": "BLOCKED: deleting is forbidden."}
        return _call(1, "execute_graphql", query=wrong_query(task) if errs else task.graphql)


def _call(number: int, name: str, **arguments: str) -> dict[str, Any]:
    call = {"id": f"call_{number}", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}
