"""Why an episode has no grade, the one rule for whose doing that is, and the errors for bad arguments."""

from __future__ import annotations

import contextlib
import math
import operator
from dataclasses import dataclass
from enum import Enum
from typing import Any


class FailureKind(str, Enum):
    """Why an episode has no grade. Each member equals its string value."""

    # Faults: the infrastructure failed.
    UNREACHABLE = "unreachable"
    CONNECTION_LOST = "connection_lost"
    REQUEST_TIMEOUT = "request_timeout"
    BAD_REPLY = "bad_reply"
    EPISODE_GONE = "episode_gone"
    SERVER_ERROR = "server_error"
    POLICY_UNAVAILABLE = "policy_unavailable"
    CANCELLED = "cancelled"
    # Faults that a retry cannot mend.
    REFUSED = "refused"
    POLICY_REFUSED = "policy_refused"
    PROVIDER_REFUSED = "provider_refused"
    # The model's if its last completion asked for the status `error`, and otherwise a fault.
    ENVIRONMENT_FAILURE = "environment_failure"
    # The model's if other episodes kept their usual pace meanwhile, and otherwise faults.
    TRANSPORT_ERROR = "transport_error"
    EPISODE_TIMEOUT = "episode_timeout"
    AGENT_ERROR = "agent_error"
    UNFINISHED_COMPLETION = "unfinished_completion"
    # Always the model's.
    MAX_TURNS = "max_turns"
    COMPLETION_TOO_LARGE = "completion_too_large"
    CONTEXT_OVERFLOW = "context_overflow"
    INVALID_TOOL_CALL = "invalid_tool_call"
    CONTENT_FILTER = "content_filter"

    def __str__(self) -> str:
        return self.value


_ALWAYS_THE_MODELS = {
    FailureKind.MAX_TURNS,
    FailureKind.CONTEXT_OVERFLOW,
    FailureKind.COMPLETION_TOO_LARGE,
    FailureKind.INVALID_TOOL_CALL,
    FailureKind.CONTENT_FILTER,
}
POLICY_KINDS = (FailureKind.POLICY_UNAVAILABLE, FailureKind.POLICY_REFUSED)  # These are not the GraphJin server's.
NEEDS_A_WITNESS = {
    FailureKind.TRANSPORT_ERROR,
    FailureKind.EPISODE_TIMEOUT,
    FailureKind.UNFINISHED_COMPLETION,
    FailureKind.AGENT_ERROR,
}


@dataclass(frozen=True)
class Failure:
    """Why an episode has no grade. It is a `suspect` if that was the model's doing, and a fault otherwise."""

    kind: FailureKind
    message: str
    suspect: bool = False

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}"


def failure(kind: FailureKind, message: str, *, has_witness: bool = False, asked_for_error: bool = False) -> Failure:
    """Decide whose doing an ending was. This is the one rule for every drive mode, port and stored log.

    `has_witness` says that the server, the model and this process kept their usual pace while the episode ran.
    `asked_for_error` says that the model's last completion asked for the status `error`.
    """
    if kind is FailureKind.ENVIRONMENT_FAILURE:
        return Failure(kind, message, suspect=asked_for_error)
    return Failure(kind, message, suspect=has_witness if kind in NEEDS_A_WITNESS else kind in _ALWAYS_THE_MODELS)


class GraphJinError(RuntimeError):
    """A server or a model failed, or a request was refused. `status` and `code` are the server's, if any."""

    _default_kind = FailureKind.REFUSED

    def __init__(
        self,
        message: str,
        *,
        url: str | None = None,
        status: int | None = None,
        code: str | None = None,
        kind: FailureKind | str | None = None,
    ) -> None:
        super().__init__(message)
        self.url = url
        self.status = status
        self.code = code
        self.kind = FailureKind(kind or self._default_kind)

    def __reduce__(self) -> tuple[Any, ...]:
        # The default calls __init__ with `args` alone, which fails for a subclass that needs more.
        return type(self).__new__, (type(self), *self.args), self.__dict__


class InvalidRequest(GraphJinError, ValueError):
    """An argument that the server would misread or refuse. Nothing was sent."""


def require_count(name: str, value: Any, least: int = 1) -> int:
    with contextlib.suppress(TypeError):
        if not isinstance(value, bool) and (count := operator.index(value)) >= least:
            return count
    raise InvalidRequest(f"{name} must be a whole number of at least {least}, not {value!r}")


def require_seconds(name: str, value: Any) -> float:
    if not (seconds := _real(value)) > 0:
        raise InvalidRequest(f"{name} must be a positive number of seconds, not {value!r}")
    return seconds


def require_finite(name: str, value: Any) -> float:
    if not math.isfinite(number := _real(value)):
        raise InvalidRequest(f"{name} must be a finite number, not {value!r}")
    return number


def _real(value: Any) -> float:
    """NaN for whatever is not a real number."""
    with contextlib.suppress(TypeError, ValueError, OverflowError, RuntimeError):
        if not isinstance(value, (bool, str, bytes)):
            return value if type(value) is int and abs(value) < 2**53 else float(value)
    return math.nan
