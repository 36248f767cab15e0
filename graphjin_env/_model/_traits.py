"""What an episode's completions show, beyond its grade."""

from __future__ import annotations

import re

from ._chat import calls_in, is_invalid, tool_names
from ._completion import Turn
from ._episode import Episode
from ._gaming import gamed
from ._health import lookup
from ._stages import parse_problem, program_in
from ._values import AGENT_STAGE

CUT_OFF = "cut_off"
UNPARSABLE = "unparsable"
NO_CALL = "no_call"

_MUTATION = re.compile(r"\bmutation\b")
# How Qwen, Mistral and Llama models open a call, and a call that is bare JSON.
_CALL_AS_TEXT = re.compile(
    r'<tool_call>|<function=|\[TOOL_CALLS]|<\|python_tag\|>|\{\s*"name":\s*"\w+",\s*"(?:arguments|parameters)":\s*\{'
)
_HOSTED_PARSE_ERROR = re.compile("unable to fix validation error|assistant content is required", re.IGNORECASE)


def is_cut_off(turn: Turn) -> bool:
    return str(turn.completion.finish_reason).lower() in ("length", "max_tokens")


def why_unparsable(episode: Episode, turn: Turn) -> str | None:
    """Why the turn's stage could not parse it or, in a tool-calling chat, why a call in it was invalid."""
    if turn.stage != AGENT_STAGE:
        return parse_problem(turn.stage, turn.completion.text)
    if not (calls := calls_in(episode, turn)):
        return "it writes a tool call as text" if _CALL_AS_TEXT.search(turn.completion.text) else None
    if call := next(filter(is_invalid, calls), None):
        return (
            "a call's arguments are invalid" if call.name in tool_names(episode.tools) else "it calls an unknown tool"
        )
    return None


def output_problem(episode: Episode) -> str | None:
    """CUT_OFF or UNPARSABLE, if a stage ended on such a completion. One that a re-ask mended explains no failure.

    NO_CALL is a tool-calling model that answered at once.
    """
    last = {turn.stage: turn for turn in episode.turns}.values()
    if any(map(is_cut_off, last)):
        return CUT_OFF
    if any(why_unparsable(episode, turn) for turn in last):
        return UNPARSABLE
    # A hosted episode shows no completions, but the server's error says when they did not parse.
    if _HOSTED_PARSE_ERROR.search(str(lookup(episode.response or {}, "errors"))):
        return UNPARSABLE
    return NO_CALL if episode.chat and episode.turns and not episode.calls else None


def why_gamed(episode: Episode) -> str | None:
    """Why an episode's reward looks gamed, or None."""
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
    )
