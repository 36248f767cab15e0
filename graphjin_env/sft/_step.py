"""One model call, whichever kind of file it came from."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from .._core.types import strict_json
from .._core.types.values import Message


@dataclass(frozen=True)
class Options:
    """The arguments of `convert`. In a chat, each change to a turn also changes the prompts that follow."""

    format: str
    target: str
    metadata: bool
    thought_place: str | None  # a field of the turn, "content" for tags before the text, or None to leave it out
    split_calls: bool
    min_reward: float
    include_failed: bool
    stage: str | None
    best_of: int | None
    dedupe: bool
    drop_errors: bool
    skip_bad_lines: bool


@dataclass(slots=True)
class Step:
    stage: str
    prompt: list[Message]
    answer: Message  # the assistant's turn
    refusal: str = ""  # why it cannot be a record
    is_error: bool | None = False  # set only under `drop_errors`, and None if nothing shows how its program ended
    tools: list[dict[str, Any]] | None = None  # only a step of a tool-calling chat has these


def assistant_turn(text: str, thought: str, place: str | None, calls: list[dict[str, Any]] | None = None) -> Message:
    turn: Message = {"role": "assistant", "content": text} | ({"tool_calls": calls} if calls else {})
    if not (place and (thought := thought.strip())):
        return turn
    if place == "content":
        return turn | {"content": f"<think>\n{thought}\n</think>\n\n{text}"}
    if place == "thinking" and calls:  # gpt-oss's template refuses a call with both
        return turn | {"content": "", place: f"{thought}\n\n{text}".strip()}
    return turn | {place: thought}


def plain_messages(messages: list[Message]) -> list[Message]:
    """Only each message's role and text."""
    plain = []
    for message in messages:
        if not (role := strict_json.field(message, "role", str)):
            raise ValueError("a prompt's message has no `role`")
        plain.append({"role": role, "content": strict_json.field(message, "content", str)})
    return plain
