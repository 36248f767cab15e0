"""One model call as it will be taught, be it a program or a turn of a tool-calling chat."""

from __future__ import annotations

import itertools
import json
import re
from dataclasses import dataclass
from typing import Any

from .._core.types import strict_json
from .._core.types.episode import Episode
from .._core.types.gaming import has_failed
from .._core.types.output_problems import calls_in, is_invalid, why_unparsable
from .._core.types.values import AGENT_STAGE, Message, ToolCall, Turn, is_cut_off

_AFTER_FINAL = {"distiller": "executor", "executor": "responder"}
_FINISHED = ("answered", "needs_clarification", "blocked")

_GRAPHQL_ERRORS = re.compile(r'"errors":\s*\[\s*[{"]')
_AX_RESULT, _AX_VARIABLES = "\n```\nResult:\n", "\n\nLive Runtime State: "
_AX_CRASH = re.compile(r"(?m)^\[runtime error\]")
_AX_ERRORS_IN_VARIABLE = re.compile(r"(?m)^\S+: object \(\d keys\) = \{(?:data, )?errors(?:, data)?\} \[from t\d+")
_PLAIN_RESULT = "\nResult: "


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


def program_failed(program: str, episode: Episode, index: int) -> bool | None:
    """Whether the program of that turn crashed or had a query refused, or None if nothing shows how it ended.

    One that ended its stage has reached `final`, and so has not failed.
    """
    turn, *later = episode.turns[index:]
    # When its log grows long, Ax asks for a summary in between, which has no stage.
    following = next((one for one in later if one.stage != "unknown"), None)
    if following is None:
        finished = episode.status in _FINISHED and episode.score.get("failure_category") != "runaway"
        return False if finished else None
    if following.stage != turn.stage:
        return False if following.stage == _AFTER_FINAL.get(turn.stage) else None
    before, after = _question(turn.messages), _question(following.messages)
    if after.startswith(f"{before}\nProgram: "):
        return _failed_on_plain_engine(after)
    return _failed_on_ax(program, before, after)


def _question(prompt: list[Message]) -> str:
    """The message that holds the history. A re-ask only adds others after it."""
    return next((str(message.get("content")) for message in prompt if message.get("role") == "user"), "")


def _failed_on_ax(program: str, before: str, after: str) -> bool | None:
    """Ax, the server's agent, shortens older actions. It shows the newest in full, and then the live variables."""
    last_line = program.strip().removesuffix("```").rstrip().rpartition("\n")[2].strip()  # Ax takes a code fence off
    _, found, rest = after.rpartition(last_line + _AX_RESULT)
    if not found:
        return None
    result, _, variables = rest.partition(_AX_VARIABLES)
    if _AX_CRASH.search(result) or _GRAPHQL_ERRORS.search(result):
        return True
    earlier = _AX_ERRORS_IN_VARIABLE.findall(before.rpartition(_AX_VARIABLES)[2])  # each names the turn that set it
    return any(variable not in earlier for variable in _AX_ERRORS_IN_VARIABLE.findall(variables))


def _failed_on_plain_engine(after: str) -> bool | None:
    """The sandbox's plain engine ends its prompt with the results as a JSON list, which it cuts if it is long."""
    results = after.rpartition(_PLAIN_RESULT)[2]
    try:
        return any("errors" in result for result in json.loads(results))
    except (ValueError, TypeError, RecursionError):
        return True if _GRAPHQL_ERRORS.search(results) else None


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
        if calls and is_cut_off(turn.completion) and not is_invalid(calls[-1]):
            # The call ran although it was cut off, so the rest of the chat depends on it.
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
