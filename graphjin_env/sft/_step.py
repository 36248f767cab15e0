"""One model call, whichever kind of file it came from."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from .._model import _json
from .._model._values import Message

_THOUGHT = "thought"


@dataclass(slots=True)
class Step:
    stage: str
    prompt: list[Message]
    completion: str  # as the server can parse it
    program: str | None  # the bare JavaScript, if this stage writes any
    refusal: str  # why it cannot be a record
    is_error: bool | None = False  # None if nothing shows how its program ended
    reasoning: str = ""
    tools: list[dict[str, Any]] | None = None  # only a step of a tool-calling chat has these two
    tool_calls: list[dict[str, Any]] | None = None

    def answer(self, target: str = "json", *, with_thought: bool = True) -> Message:
        """The assistant's turn. Its thought stays apart until `with_thought_placed`."""
        text = self.program if target == "program" and self.program is not None else self.completion
        message: Message = {"role": "assistant", "content": text}
        if self.reasoning.strip() and with_thought:
            message[_THOUGHT] = self.reasoning.strip()
        if self.tool_calls:
            message["tool_calls"] = self.tool_calls
        return message


def with_thought_placed(message: Message, field: str | None) -> Message:
    """The message with its thought in the given field, or else in tags before its text."""
    if _THOUGHT not in message:
        return message
    message = dict(message)
    thought, text = message.pop(_THOUGHT), message["content"]
    if field is None:
        return message | {"content": f"<think>\n{thought}\n</think>\n\n{text}"}
    if field == "thinking" and "tool_calls" in message:  # gpt-oss's template refuses a call with both
        return message | {"content": "", field: f"{thought}\n\n{text}".strip()}
    return message | {field: thought}


def plain_messages(messages: list[Message]) -> list[Message]:
    """Only each message's role and text."""
    plain = []
    for message in messages:
        if not (role := _json.field(message, "role", str)):
            raise ValueError("a prompt's message has no `role`")
        plain.append({"role": role, "content": _json.field(message, "content", str)})
    return plain
