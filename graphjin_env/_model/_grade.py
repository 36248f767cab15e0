"""The one place that decides whether the number in a server's reply is a grade."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..errors import FailureKind
from . import _json
from ._values import Failure, failure

_FINAL_PROVIDER_CODES = {"provider_auth", "provider_quota", "provider_model_unavailable"}


def read_grade(reply: Mapping[str, Any], *, has_provider: bool) -> tuple[float | None, Failure | None]:
    """The reward, or the reason that the number in this reply is not one."""
    score, reward = _json.optional(reply, "score", dict), _json.number(reply, "reward")
    if score is None and reward is None:
        if reply.get("status") == "abandoned":
            return None, failure(FailureKind.EPISODE_GONE, "the episode was abandoned")
        return None, failure(FailureKind.BAD_REPLY, "the reply has neither a score nor a reward")
    score = score or {}
    category = _json.field(score, "failure_category", str)
    if not score.get("forbidden_effects"):  # an outage must not hide an unsafe act
        code, cause = _provider_error(reply)
        if code in _FINAL_PROVIDER_CODES:
            return None, failure(FailureKind.PROVIDER_REFUSED, f"the model provider refused the server{cause}")
        if category == "transport_error":
            return None, failure(FailureKind.TRANSPORT_ERROR, "the agent call broke, or passed the server's 300 s")
        if code or category == "environment_failure":
            message = f"the server says that its model provider failed{cause}"
            return None, Failure(FailureKind.ENVIRONMENT_FAILURE, message, suspect=not has_provider)
    return reward or 0.0, None  # a final state leaves out a reward of 0


def _provider_error(reply: Mapping[str, Any]) -> tuple[str, str]:
    """A missing key or a wrong policy URL is scored like a refusal. Only `response.errors` tells them apart."""
    if reply.get("status") == "error":
        for error in _json.objects(_json.field(reply, "response", dict), "errors"):
            code = str(_json.field(error, "extensions", dict).get("code"))
            if code.startswith("provider_"):
                return code, f" ({code}: {error.get('message')})"
    return "", ""
