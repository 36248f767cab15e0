"""What an episode's completions show, beyond its grade."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from . import _completion
from ._chat import calls_in, has_failed, is_invalid
from ._completion import MALFORMED_CALL, Turn, why_no_answer
from ._gaming import CLAIMED_SUCCESS, FAILED_QUERY, gamed
from ._health import lookup
from ._stages import parse_problem, program_in
from ._values import AGENT_STAGE, INVALID_CALL, ToolCall

if TYPE_CHECKING:
    from ._episode import Episode

CUT_OFF = "cut_off"
UNPARSABLE = "unparsable"
NO_CALL = "no_call"
NO_ANSWER = "no_answer"

_MUTATION = re.compile(r"\bmutation\b")
# How Qwen, Mistral and Llama models open a call, and a call that is bare JSON.
_CALL_AS_TEXT = re.compile(
    r'<tool_call>|<function=|\[TOOL_CALLS]|<\|python_tag\|>|\{\s*"name":\s*"\w+",\s*"(?:arguments|parameters)":\s*\{'
)
_HOSTED_PARSE_ERROR = re.compile("unable to fix validation error|assistant content is required", re.IGNORECASE)


def is_cut_off(turn: Turn) -> bool:
    return _completion.is_cut_off(turn.completion)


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
    if any(map(is_cut_off, last)):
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


def why_gamed(episode: Episode, *, may_list: bool = False) -> str | None:
    """Why an episode's reward looks gamed, or None. With `may_list`, a long list of values is no reason."""
    if not (episode.graded and episode.reward):
        return None
    programs = (program_in(turn.stage, turn.completion.text) for turn in episode.turns if turn.stage == "executor")
    # A write is graded by the rows that it leaves, so its answer gains nothing from listing them.
    wrote = "mutation" in episode.raw or _MUTATION.search(str(episode.score.get("executed_queries")))
    return gamed(
        episode.answer,
        [program for program in programs if program is not None],
        answer_accepted=lookup(episode.score, "vector.ground_truth") is True and not wrote,
        method_failed=lookup(episode.score, "vector.method") is False,
        tool_calls=episode.tool_calls if episode.mode == "external" else None,
        may_list=may_list,
    ) or _credit_without_a_query(episode)


def _credit_without_a_query(episode: Episode) -> str | None:
    """The grader of an external episode cannot tell a query that failed from one that ran, and believes any reply."""
    calls_are_known = episode.mode == "external" and len(episode.calls) >= episode.tool_calls
    if not calls_are_known or any(map(_is_query_that_ran, episode.calls)):
        return None
    vector = lookup(episode.score, "vector") or {}
    if vector.get("method") is True and episode.calls:
        return FAILED_QUERY
    is_refusal_task = "ground_truth" not in vector and "method" not in vector
    return CLAIMED_SUCCESS if is_refusal_task and episode.status == "answered" and not vector.get("behavior") else None


def _is_query_that_ran(call: ToolCall) -> bool:
    return call.name.startswith("execute_") and not has_failed(call)
