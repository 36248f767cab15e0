"""What each stage of the server's agent can parse. The interop suite `ax` checks this against the agent library."""

from __future__ import annotations

import json
import re
from typing import Any

_REQUIRED_KEYS = {
    "distiller": ("javascriptCode",),
    "executor": ("javascriptCode",),
    "responder": ("answer", "status"),
    "finalize": ("answer",),
}
_STATUSES = ("answered", "needs_clarification", "blocked", "error")
_TITLES = {"javascriptCode": "Javascript Code", "status": "Status", "answer": "Answer", "data": "Data"}
_FINAL_CALL = re.compile(r"\bfinal\s*\(")
_ERROR_STATUS = re.compile(r"""\bstatus['"]?\s*:\s*['"`]error['"`]""")
# What JavaScript's trim() removes, which is not quite what Python's strip() does.
_SPACE = "\t\n\v\f\r \xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff" + "".join(map(chr, range(0x2000, 0x200B)))


def expects_program(stage: str) -> bool:
    return "answer" not in _REQUIRED_KEYS.get(stage, ())


def parse_problem(stage: str, completion: str) -> str | None:
    """Why the stage cannot parse this completion, or None if it can."""
    if not (keys := _REQUIRED_KEYS.get(stage)):
        return None
    text = completion.strip(_SPACE)
    try:
        fields = _fields(stage, text)
    except (ValueError, RecursionError):
        return "its JSON is broken or cut off"
    if not fields and not text.startswith("{"):
        if "```" in text:
            return "it is inside a code fence"
        return "it is prose or a bare program, not JSON" if text else "it is empty"
    for key in keys:
        if not isinstance(fields.get(key), str):
            return f'it has no "{key}" string'
    if "status" in keys and fields["status"] not in _STATUSES:
        return f"its status is not one of {', '.join(_STATUSES)}"
    return None


def program_in(stage: str, completion: str) -> str | None:
    """The bare JavaScript of a completion, if the stage takes a program and can parse it."""
    if "javascriptCode" not in _REQUIRED_KEYS.get(stage, ()) or parse_problem(stage, completion):
        return None
    return str(_fields(stage, completion.strip(_SPACE))["javascriptCode"])


def asks_for_error(stage: str, completion: str, answer: str) -> bool:
    """Whether this completion had its episode end in the status `error`. `answer` is the one that it ended with.

    Many programs ask for that status only in a guard. Such a program counts if the answer is in its own words.
    """
    if (program := program_in(stage, completion)) is not None:
        endings = [bool(_ERROR_STATUS.search(rest)) for rest in _FINAL_CALL.split(program)[1:]]
        return any(endings) and (all(endings) or (answer != "" and answer in program))
    if stage != "responder" or parse_problem(stage, completion):
        return False
    return bool(_fields(stage, completion.strip(_SPACE))["status"] == "error")


def _fields(stage: str, text: str) -> Any:
    return json.loads(text.strip()) if text.startswith("{") else _labelled_fields(stage, text)


def _labelled_fields(stage: str, text: str) -> dict[str, Any]:
    """Read the other form that the agent accepts: lines such as `Answer: 8`. A value runs up to the next label."""
    keys = [*_REQUIRED_KEYS[stage], *(["data"] if stage == "responder" else [])]
    labels = {label: key for key in keys for label in (key, _TITLES[key])}
    sections: list[tuple[str, list[str]]] = []
    for line in text.split("\n"):
        label, colon, rest = line.strip(_SPACE).partition(":")
        if colon and label in labels:
            sections.append((labels[label], [rest]))
        elif sections:
            sections[-1][1].append(line)
    values = [(key, "\n".join(lines).strip(_SPACE)) for key, lines in sections]
    return {key: json.loads(value.strip()) if key == "data" else value for key, value in values}
