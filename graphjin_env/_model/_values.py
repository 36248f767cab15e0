"""A task, and the reason that an episode has no grade."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..errors import FailureKind
from . import _json
from ._file_kinds import what_it_is

STEP_STAGES = ("distiller", "executor", "responder", "finalize", "unknown")
AGENT_STAGE = "agent"  # The stage of every turn in an external episode.
INVALID_CALL = "Invalid tool call: "  # It opens the text that tells a model about a bad call.
INVALID_REPLY = "Invalid reply: "  # It opens the text about a reply that had neither a readable call nor an answer.

Message = dict[str, Any]

_SUSPECTS = {
    FailureKind.TRANSPORT_ERROR,
    FailureKind.EPISODE_TIMEOUT,
    FailureKind.MAX_TURNS,
    FailureKind.COMPLETION_TOO_LARGE,
    FailureKind.CONTEXT_OVERFLOW,
    FailureKind.INVALID_TOOL_CALL,
    FailureKind.AGENT_ERROR,
    FailureKind.CONTENT_FILTER,
    FailureKind.UNFINISHED_COMPLETION,
}


@dataclass(frozen=True)
class Task:
    """One task. Only `task_id` names it: several tasks can share a slug."""

    task_id: str
    slug: str = ""
    prompt: str = ""
    category: str = ""
    difficulty: str = ""
    writes: bool = False
    family: str = ""

    @classmethod
    def from_json(cls, reply: Mapping[str, Any]) -> Task:
        """Read one task of a server's /tasks, or of a suite file, which has `id`, `mutation` and `provenance`."""
        text = {name: _json.field(reply, name, str) for name in ("slug", "prompt", "category", "difficulty", "family")}
        text["family"] = text["family"] or _json.field(_json.field(reply, "provenance", dict), "source", str)
        task_id = _json.field(reply, "task_id", str) or _json.field(reply, "id", str)
        if not task_id and (other := what_it_is(reply)):
            raise ValueError(f"expected one task, but {other}")
        writes = _json.field(reply, "writes", bool) if "writes" in reply else reply.get("mutation") is not None
        return cls(task_id, writes=writes, **text)


@dataclass(frozen=True)
class ToolCall:
    """A call that went through a lease. `result` is the tool's text, or else why the call failed.

    `arguments` is a dict, or the text that was given if that was not a JSON object.
    """

    name: str
    arguments: dict[str, Any] | str
    result: str
    is_error: bool = False


@dataclass(frozen=True)
class Failure:
    """Why an episode has no grade. It is `suspect` if the policy may have caused it, and a fault otherwise."""

    kind: FailureKind
    message: str
    suspect: bool = False

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}"


def failure(kind: FailureKind, message: str) -> Failure:
    return Failure(kind, message, kind in _SUSPECTS)
