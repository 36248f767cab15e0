"""A fake OpenAI-compatible model that solves the sandbox's tasks by calling tools."""

from __future__ import annotations

import json
import random
from typing import Any

from ._database import card_id
from ._policy_server import PolicyServer
from ._solver import by_prompt, wrong_query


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
