"""What an episode's completions show, beyond its grade."""

from __future__ import annotations

from ._completion import Turn
from ._episode import Episode
from ._gaming import gamed
from ._stages import parse_problem, program_in


def is_cut_off(turn: Turn) -> bool:
    return str(turn.completion.finish_reason).lower() in ("length", "max_tokens")


def why_unparsable(turn: Turn) -> str | None:
    return parse_problem(turn.stage, turn.completion.text)


def why_gamed(episode: Episode) -> str | None:
    """Why an episode's reward looks gamed, or None."""
    programs = (program_in(turn.stage, turn.completion.text) for turn in episode.turns if turn.stage == "executor")
    return gamed(episode.answer, [one for one in programs if one is not None]) if episode.reward else None
