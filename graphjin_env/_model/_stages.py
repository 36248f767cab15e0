"""What each stage of the server's agent can parse."""

from __future__ import annotations

import json

_REQUIRED_KEY = {
    "distiller": "javascriptCode",
    "executor": "javascriptCode",
    "responder": "answer",
    "finalize": "answer",
}


def expects_program(stage: str) -> bool:
    return _REQUIRED_KEY.get(stage) != "answer"


def parse_problem(stage: str, completion: str) -> str | None:
    """Why the stage cannot parse this completion, or None if it can."""
    if not (key := _REQUIRED_KEY.get(stage)):
        return None
    try:
        value = json.loads(completion)
    except (ValueError, RecursionError):
        text = completion.strip()
        if "```" in text:
            return "it is inside a code fence"
        if text.startswith("{"):
            return "its JSON is broken or cut off"
        return "it is prose or a bare program, not JSON" if text else "it is empty"
    return None if isinstance(value, dict) and isinstance(value.get(key), str) else f'it has no "{key}" string'
