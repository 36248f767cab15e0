"""What can go wrong, as exceptions and as the reason that an episode has no grade.

GraphJinError               also named EnvironmentError_ and StepError
├── InvalidRequest          refused before anything was sent; also a ValueError
├── NothingAwaiting         409
├── EpisodeGone             410
├── EpisodeTimeout          504
├── PolicyError             the model behind a policy gave no completion
├── IncompleteGroup         group_rollout: a fault outlasted its retries
└── RunAborted              Runner: nothing can be graded any more
"""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._model._completion import AskedAgain, Completion
    from ._model._group import Group

__all__ = [
    "EnvironmentError_",
    "EpisodeGone",
    "EpisodeTimeout",
    "FailureKind",
    "GraphJinError",
    "IncompleteGroup",
    "InvalidRequest",
    "NothingAwaiting",
    "PolicyError",
    "RunAborted",
    "StepError",
]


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


EnvironmentError_ = GraphJinError
StepError = GraphJinError


class InvalidRequest(GraphJinError, ValueError):
    """An argument that the server would misread or refuse. Nothing was sent."""


class NothingAwaiting(GraphJinError):
    """The episode was not waiting for a completion."""

    _default_kind = FailureKind.SERVER_ERROR


class EpisodeGone(GraphJinError):
    """The episode has ended, or the server has reclaimed it."""

    _default_kind = FailureKind.EPISODE_GONE


class EpisodeTimeout(GraphJinError):
    """The server gave up waiting for the episode's next state."""

    _default_kind = FailureKind.SERVER_ERROR


class PolicyError(GraphJinError):
    """Raised by a policy or an agent to say that its model failed, and not its code.

    `kind` decides what follows: "policy_unavailable" (the default) is retried as a new episode,
    "context_overflow" and "content_filter" are suspects, and "policy_refused" stops the run.
    `completion` is what the model had sampled by then, if anything. It becomes the episode's last turn.
    `asked_again` has the requests that the policy had repeated, as a Completion's does.
    """

    _default_kind = FailureKind.POLICY_UNAVAILABLE
    completion: Completion | None = None
    asked_again: AskedAgain = ()

    def __init__(self, message: str, *, completion: Completion | None = None, **details: Any) -> None:
        super().__init__(message, **details)
        self.completion = completion


class IncompleteGroup(GraphJinError):
    """A fault outlasted its retries. `group` holds every attempt, graded or not."""

    def __init__(self, message: str, group: Group, **details: Any) -> None:
        super().__init__(message, **details)
        self.group = group


class RunAborted(GraphJinError):
    """A run stopped early. `groups` had finished. `unfinished` had begun; their missing attempts are `cancelled`."""

    def __init__(self, cause: GraphJinError, groups: Sequence[Group] = (), unfinished: Sequence[Group] = ()) -> None:
        super().__init__(str(cause), url=cause.url, status=cause.status, code=cause.code, kind=cause.kind)
        self.groups = list(groups)
        self.unfinished = list(unfinished)
