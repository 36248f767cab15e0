"""What an episode's completions show, beyond its grade."""

from __future__ import annotations

import re

from ._completion import Turn
from ._episode import Episode
from ._gaming import gamed
from ._health import lookup
from ._stages import parse_problem, program_in

CUT_OFF = "cut_off"
UNPARSABLE = "unparsable"

_MUTATION = re.compile(r"\bmutation\b")
_HOSTED_PARSE_ERROR = re.compile("unable to fix validation error|assistant content is required", re.IGNORECASE)


def is_cut_off(turn: Turn) -> bool:
    return str(turn.completion.finish_reason).lower() in ("length", "max_tokens")


def why_unparsable(turn: Turn) -> str | None:
    return parse_problem(turn.stage, turn.completion.text)


def output_problem(episode: Episode) -> str | None:
    """CUT_OFF or UNPARSABLE, if a stage ended on such a completion. One that a re-ask mended explains no failure."""
    last = {turn.stage: turn for turn in episode.turns}.values()
    if any(map(is_cut_off, last)):
        return CUT_OFF
    # A hosted episode shows no completions, but the server's error says when they did not parse.
    if any(map(why_unparsable, last)) or _HOSTED_PARSE_ERROR.search(str(lookup(episode.response or {}, "errors"))):
        return UNPARSABLE
    return None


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
