"""A task, and the reason that an episode has no grade."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from . import strict_json
from .file_kinds import what_it_is

STEP_STAGES = ("distiller", "executor", "responder", "finalize", "unknown")
AGENT_STAGE = "agent"  # The stage of every turn in an external episode.
INVALID_CALL = "Invalid tool call: "  # It opens the text that tells a model about a bad call.
INVALID_REPLY = "Invalid reply: "  # It opens the text about a reply that had neither a readable call nor an answer.

Message = dict[str, Any]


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
    def from_json(cls, payload: Mapping[str, Any]) -> Task:
        """Read one task of a server's /tasks, or of a suite file, which has `id`, `mutation` and `provenance`."""
        text = {
            name: strict_json.field(payload, name, str)
            for name in ("slug", "prompt", "category", "difficulty", "family")
        }
        text["family"] = text["family"] or strict_json.field(
            strict_json.field(payload, "provenance", dict), "source", str
        )
        task_id = strict_json.field(payload, "task_id", str) or strict_json.field(payload, "id", str)
        if not task_id and (other := what_it_is(payload)):
            raise ValueError(f"expected one task, but {other}")
        writes = (
            strict_json.field(payload, "writes", bool) if "writes" in payload else payload.get("mutation") is not None
        )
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
