"""Whether a program of a step episode failed. The server does not say, but the next prompt shows its result."""

from __future__ import annotations

import json
import re

from .._core.types.episode import Episode
from .._core.types.values import Message

_AFTER_FINAL = {"distiller": "executor", "executor": "responder"}
_FINISHED = ("answered", "needs_clarification", "blocked")

_GRAPHQL_ERRORS = re.compile(r'"errors":\s*\[\s*[{"]')
_AX_RESULT, _AX_VARIABLES = "\n```\nResult:\n", "\n\nLive Runtime State: "
_AX_CRASH = re.compile(r"(?m)^\[runtime error\]")
_AX_ERRORS_IN_VARIABLE = re.compile(r"(?m)^\S+: object \(\d keys\) = \{(?:data, )?errors(?:, data)?\} \[from t\d+")
_PLAIN_RESULT = "\nResult: "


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
