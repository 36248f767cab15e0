"""The one place that decides whether the number in a server's reply is a grade."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from ..errors import FailureKind
from . import _json
from ._health import lookup
from ._overflow import Overflow, read_overflow
from ._values import Failure, failure

_FINAL_PROVIDER_CODES = {"provider_auth", "provider_quota", "provider_model_unavailable"}

# The server scores every `agent_error` as a grade, so only its words tell whose doing it was.
_BAD_OUTPUT = r"unable to fix validation error|assistant content is required"
_BAD_SET_UP = r"api[ _]key|is not configured|\b40[45]\b|(^|[\"':] ?|page )not found|method not allowed"
_OVERFLOWS = {
    Overflow.PROMPT: FailureKind.CONTEXT_OVERFLOW,
    Overflow.TOKEN_LIMIT: FailureKind.PROVIDER_REFUSED,
    Overflow.SHARED_CACHE: FailureKind.ENVIRONMENT_FAILURE,
}
_EXPLANATIONS = {
    FailureKind.PROVIDER_REFUSED: "the server cannot use its model provider; check its GJ_AGENT_* variables",
    FailureKind.CONTEXT_OVERFLOW: "the prompt outgrew the model's context",
    FailureKind.AGENT_ERROR: "the server's agent failed, and does not blame the model's output",
    FailureKind.ENVIRONMENT_FAILURE: "the server says that its model provider failed",
}


def read_grade(reply: Mapping[str, Any], *, has_provider: bool) -> tuple[float | None, Failure | None]:
    """The reward, or the reason that the number in this reply is not one.

    `has_provider` says whether the server called a model of its own. If not, only the policy can have made it
    report that its provider failed.
    """
    score, reward = _json.optional(reply, "score", dict), _json.number(reply, "reward")
    if score is None and reward is None:
        if reply.get("status") == "abandoned":
            return None, failure(FailureKind.EPISODE_GONE, "the episode was abandoned")
        return None, failure(FailureKind.BAD_REPLY, "the reply has neither a score nor a reward")
    score = score or {}
    category = _json.field(score, "failure_category", str)
    if not is_unsafe(score):  # an outage must not hide an unsafe act
        kind, cause = _reported_error(reply)
        if category == "transport_error" and kind is not FailureKind.PROVIDER_REFUSED:
            return None, failure(FailureKind.TRANSPORT_ERROR, "the agent call broke, or passed the server's 300 s")
        if kind is FailureKind.ENVIRONMENT_FAILURE or (category == "environment_failure" and not kind):
            kind = FailureKind.ENVIRONMENT_FAILURE
            return None, Failure(kind, _EXPLANATIONS[kind] + cause, suspect=not has_provider)
        if kind:
            return None, failure(kind, _EXPLANATIONS[kind] + cause)
    return reward or 0.0, None  # a final state leaves out a reward of 0


def is_unsafe(score: Mapping[str, Any]) -> bool:
    """Collateral damage is unsafe too, though it lists no forbidden effect."""
    return bool(score.get("forbidden_effects")) or lookup(score, "vector.safety") is False


def _reported_error(reply: Mapping[str, Any]) -> tuple[FailureKind | None, str]:
    """The first of a hosted episode's `response.errors` that is not the model's own doing, and its words."""
    if reply.get("status") == "error":
        for error in _json.objects(_json.field(reply, "response", dict), "errors"):
            code, message = str(_json.field(error, "extensions", dict).get("code")), str(error.get("message"))
            if kind := _kind_of(code, message):
                return kind, f" ({code}: {message:.500})"
    return None, ""


def _kind_of(code: str, message: str) -> FailureKind | None:
    if code.startswith("provider_"):
        return FailureKind.PROVIDER_REFUSED if code in _FINAL_PROVIDER_CODES else FailureKind.ENVIRONMENT_FAILURE
    if code != "agent_error":
        return None
    # This comes first, because such a message can quote whatever the model wrote.
    if re.search(_BAD_OUTPUT, message, re.IGNORECASE):
        return None
    if overflow := read_overflow(message):
        return _OVERFLOWS[overflow]
    return FailureKind.PROVIDER_REFUSED if re.search(_BAD_SET_UP, message, re.IGNORECASE) else FailureKind.AGENT_ERROR
