"""A tool-calling chat without its mistakes, in the form that chat templates take."""

from __future__ import annotations

import itertools
from typing import Any

from .._core.types import strict_json
from .._core.types.chat import calls_in, is_invalid
from .._core.types.completion import Turn, is_cut_off
from .._core.types.episode import Episode
from .._core.types.gaming import has_failed
from .._core.types.output_problems import why_unparsable
from .._core.types.values import AGENT_STAGE, ToolCall
from ._step import Options, Step, assistant_turn, plain_messages


def chat_steps(episode: Episode, options: Options) -> tuple[list[Step], list[str]]:
    """A step for each model call that has something to teach, and the reason for each call or reply that is left out.

    Each message is built anew from its text, thought and calls, so no field of the provider's reaches a record.
    """
    history = plain_messages(episode.turns[0].messages)
    # A server's ids are random, which would hide duplicates. Mistral's template wants nine letters and digits.
    ids = (f"call{number:05}" for number in itertools.count(1))
    steps: list[Step] = []
    left_out: list[str] = []
    for turn in episode.turns:
        calls = calls_in(episode, turn)
        if (
            calls and is_cut_off(turn.completion) and not is_invalid(calls[-1])
        ):  # It ran, so the rest of the chat depends on it.
            left_out.append("cut_off")
            break
        reasons = [_call_refusal(call, options.drop_errors) for call in calls] or [_reply_refusal(episode, turn)]
        left_out += filter(None, reasons)
        if all(reasons):
            continue
        kept = [(call, next(ids)) for call, reason in zip(calls, reasons, strict=False) if not reason]
        text, thought = turn.completion.text, turn.completion.reasoning or ""
        for together in [[pair] for pair in kept] if kept and options.split_calls else [kept]:
            written = [_written(*pair) for pair in together]
            answer = assistant_turn(text, thought, options.thought_place, written)
            steps.append(Step(AGENT_STAGE, history, answer, tools=episode.tools))
            past = answer if options.format == "messages" else assistant_turn(text, "", None, written)
            history = [*history, past]
            for call, call_id in together:
                history.append({"role": "tool", "tool_call_id": call_id, "name": call.name, "content": call.result})
            text = thought = ""  # they came before the turn's first call
    return steps[-1:] if options.format == "messages" else steps, left_out


def _reply_refusal(episode: Episode, turn: Turn) -> str:
    """Why a turn with no call is no answer. The chat goes on after such a turn only to tell the model its mistake."""
    if len(episode.chat) > len(turn.messages) + 1:
        return "invalid_reply"
    is_whole = turn.completion.text.strip() and not is_cut_off(turn.completion) and not why_unparsable(episode, turn)
    return "" if is_whole else "no_answer"


def _call_refusal(call: ToolCall, drop_errors: bool) -> str:
    if is_invalid(call):
        return "invalid_call"
    return "failed_call" if drop_errors and has_failed(call) else ""


def _written(call: ToolCall, call_id: str) -> dict[str, Any]:
    """Most templates want the arguments as an object. Given text, they fail or teach a quoted string."""
    arguments = call.arguments
    if isinstance(arguments, str):
        arguments = strict_json.loads(arguments.strip().encode("utf-8", "backslashreplace"))
    if not isinstance(arguments, dict):
        raise ValueError("a tool call's `arguments` are not a JSON object")
    return {"id": call_id, "type": "function", "function": {"name": call.name, "arguments": arguments}}
