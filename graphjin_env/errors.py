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
from typing import Any

from ._core.types.failures import FailureKind, GraphJinError, InvalidRequest
from ._core.types.group import Group
from ._core.types.values import AskedAgain, Completion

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


EnvironmentError_ = GraphJinError
StepError = GraphJinError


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
