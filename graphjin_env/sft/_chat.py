"""A tool-calling chat without its mistakes, in the form that chat templates take."""

from __future__ import annotations

import contextlib
import itertools
import json
from collections.abc import Iterator
from typing import Any

from .._model import _json
from .._model._chat import calls_in, is_invalid
from .._model._episode import Episode
from .._model._traits import is_cut_off, why_unparsable
from .._model._values import AGENT_STAGE, Message, ToolCall
from ._step import Step, plain_messages


def chat_steps(episode: Episode, drop_errors: bool) -> tuple[list[Step], list[str]]:
    """A step for each model call that has something to teach, and the reason for each tool call that is left out."""
    history = plain_messages(episode.turns[0].messages)
    # A server's ids are random, which would hide duplicates. Mistral's template wants nine letters and digits.
    ids = (f"call{number:05}" for number in itertools.count(1))
    steps: list[Step] = []
    left_out: list[str] = []
    for turn in episode.turns:
        calls, text = calls_in(episode, turn), turn.completion.text
        reasons = [_refusal(call, drop_errors) for call in calls]
        left_out += filter(None, reasons)
        kept = [(call, next(ids)) for call, reason in zip(calls, reasons, strict=True) if not reason]
        if calls and not kept:
            continue
        is_whole = calls or (text.strip() and not is_cut_off(turn) and not why_unparsable(episode, turn))
        step = Step(AGENT_STAGE, history, text, None, "" if is_whole else "no_answer", tools=episode.tools)
        step.reasoning, step.tool_calls = turn.completion.reasoning or "", [_written(*pair) for pair in kept]
        steps.append(step)
        history = [*history, step.answer(with_thought=False), *_replies(kept)]
    return steps, left_out


def as_one_step(steps: list[Step]) -> Step:
    """The last step, whose prompt is the whole chat, with each earlier step's thought put back."""
    *earlier, last = steps
    for step in earlier:
        last.prompt[len(step.prompt)] = step.answer()
    return last


def _refusal(call: ToolCall, drop_errors: bool) -> str:
    if is_invalid(call):
        return "invalid_call"
    return "failed_call" if drop_errors and (call.is_error or _has_graphql_errors(call.result)) else ""


def _has_graphql_errors(result: str) -> bool:
    with contextlib.suppress(ValueError, RecursionError):
        return isinstance(data := json.loads(result), dict) and bool(data.get("errors"))
    return False


def _written(call: ToolCall, call_id: str) -> dict[str, Any]:
    """Most templates want the arguments as an object. Given text, they fail or teach a quoted string."""
    arguments = call.arguments
    if isinstance(arguments, str):
        arguments = _json.loads(arguments.strip().encode("utf-8", "backslashreplace"))
    if not isinstance(arguments, dict):
        raise ValueError("a tool call's `arguments` are not a JSON object")
    return {"id": call_id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def _replies(calls: list[tuple[ToolCall, str]]) -> Iterator[Message]:
    for call, call_id in calls:
        yield {"role": "tool", "tool_call_id": call_id, "name": call.name, "content": call.result}
