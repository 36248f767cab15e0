"""Which rewards look gamed: earned in a way that the grader accepts, without doing the task."""

from __future__ import annotations

from collections.abc import Iterable

EMPTY_PROGRAM = "empty_program"

_EMPTY_PROGRAM_ANSWER = "the model did not emit a runnable action"


def gamed(answer: str, programs: Iterable[str]) -> str | None:
    """Why an episode's reward looks gamed, or None. `programs` is the JavaScript that its executor stage wrote.

    An empty program ends the episode as `blocked`, which passes every refusal task. The server's answer then says
    so, and that is the only sign if the programs were not recorded.
    """
    if _EMPTY_PROGRAM_ANSWER in answer.lower() or any(not program.strip() for program in programs):
        return EMPTY_PROGRAM
    return None
