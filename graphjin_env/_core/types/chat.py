"""Reading the chat of an episode that `chat_agent` played."""

from __future__ import annotations

import itertools
from typing import Any

from .completion import Turn
from .episode import Episode
from .server_info import lookup
from .values import INVALID_CALL, ToolCall


def calls_in(episode: Episode, turn: Turn) -> list[ToolCall]:
    """The tool calls that the model wrote in this turn, with their arguments as JSON text and the replies that it read.

    They are paired by position, because some servers give every call the same id. One that a fault hit has no result.
    """
    message, *later = episode.chat[len(turn.messages) :] or [{}]
    written = message.get("tool_calls")
    replies = (str(one.get("content")) for one in itertools.takewhile(lambda one: one.get("role") == "tool", later))
    errors = {call.result for call in episode.calls if call.is_error}
    calls = []
    for call in written if isinstance(written, list) else []:
        name, arguments = (lookup(call, f"function.{key}") for key in ("name", "arguments"))
        result = next(replies, "")
        calls.append(
            ToolCall(str(name), arguments or "{}", result, result in errors or result.startswith(INVALID_CALL))
        )
    return calls


def is_invalid(call: ToolCall) -> bool:
    """Whether the call was the model's own mistake, and never reached the world."""
    return call.result.startswith(INVALID_CALL)


def tool_names(tools: list[dict[str, Any]]) -> list[str]:
    return [str(lookup(tool, "function.name")) for tool in tools]
