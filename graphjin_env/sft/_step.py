"""One model call, whichever kind of file it came from."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from .._model import _json
from .._model._values import Message


@dataclass(slots=True)
class Step:
    stage: str
    prompt: list[Message]
    completion: str  # as the server can parse it
    program: str | None  # the bare JavaScript, if this stage writes any
    refusal: str  # why it cannot be a record
    is_error: bool = False
    reasoning: str = ""
    tools: list[dict[str, Any]] | None = None  # only a step of a tool-calling chat has these two
    tool_calls: list[dict[str, Any]] | None = None

    def answer(self, target: str = "json", *, with_thought: bool = True) -> Message:
        """The assistant's turn."""
        text = self.program if target == "program" and self.program is not None else self.completion
        if self.reasoning and with_thought:
            text = f"<think>\n{self.reasoning.strip()}\n</think>\n\n{text}"
        message: Message = {"role": "assistant", "content": text}
        if self.tool_calls:
            message["tool_calls"] = self.tool_calls
        return message


def plain_messages(messages: list[Message]) -> list[Message]:
    """Only each message's role and text."""
    plain = []
    for message in messages:
        if not (role := _json.field(message, "role", str)):
            raise ValueError("a prompt's message has no `role`")
        plain.append({"role": role, "content": _json.field(message, "content", str)})
    return plain
