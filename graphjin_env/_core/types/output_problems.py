"""What an episode's completions and tool calls show, beyond its grade."""

from __future__ import annotations

import itertools
import re
from typing import Any

from .episode import Episode
from .server_info import lookup
from .stages import parse_problem
from .values import AGENT_STAGE, INVALID_CALL, MALFORMED_CALL, ToolCall, Turn, is_cut_off, why_no_answer

CUT_OFF = "cut_off"
UNPARSABLE = "unparsable"
NO_CALL = "no_call"
NO_ANSWER = "no_answer"

# How Qwen, Mistral and Llama models open a call, and a call that is bare JSON.
_CALL_AS_TEXT = re.compile(
    r'<tool_call>|<function=|\[TOOL_CALLS]|<\|python_tag\|>|\{\s*"name":\s*"\w+",\s*"(?:arguments|parameters)":\s*\{'
)
_HOSTED_PARSE_ERROR = re.compile("unable to fix validation error|assistant content is required", re.IGNORECASE)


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


def why_unparsable(episode: Episode, turn: Turn) -> str | None:
    """Say why a completion did not parse. In a tool-calling chat, say why one of its calls was invalid."""
    if turn.stage != AGENT_STAGE:
        return parse_problem(turn.stage, turn.completion.text)
    if not (calls := calls_in(episode, turn)):
        return (
            "it writes a tool call as text"
            if _CALL_AS_TEXT.search(turn.completion.text)
            else why_no_answer(turn.completion)
        )
    if call := next(filter(is_invalid, calls), None):
        is_unknown = call.result.startswith(f"{INVALID_CALL}there is no tool")
        return "it calls an unknown tool" if is_unknown else "a call's arguments are invalid"
    return None


def output_problem(episode: Episode) -> str | None:
    """CUT_OFF or UNPARSABLE, if a stage ended on such a completion. One that a re-ask mended explains no failure.

    NO_CALL is a tool-calling model that answered at once, and NO_ANSWER one whose last reply said nothing.
    """
    last = {turn.stage: turn for turn in episode.turns}.values()
    if any(is_cut_off(turn.completion) for turn in last):
        return CUT_OFF
    if any(_says_nothing(episode, turn) for turn in last):
        return NO_ANSWER
    if any(why_unparsable(episode, turn) for turn in last):
        return UNPARSABLE
    # A hosted episode shows no completions, but the server's error says when they did not parse.
    if _HOSTED_PARSE_ERROR.search(str(lookup(episode.response or {}, "errors"))):
        return UNPARSABLE
    return NO_CALL if episode.chat and episode.turns and not episode.calls else None


def _says_nothing(episode: Episode, turn: Turn) -> bool:
    is_blank = not turn.completion.text.strip() and turn.completion.finish_reason != MALFORMED_CALL
    return turn.stage == AGENT_STAGE and is_blank and not calls_in(episode, turn)
