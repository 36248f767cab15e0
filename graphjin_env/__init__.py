"""A client for GraphJin's graded agent environment, with no dependencies.

`graphjin_env.evaluation`, `.sft`, `.stats`, `.sandbox` and `.integrations` are imported explicitly.
"""

from . import _released
from ._chat_agent import chat_agent
from ._model._completion import Completion, Turn
from ._model._episode import Episode, StepState
from ._model._failures import Failure
from ._model._group import Group, GroupStatus, group_advantages, training_rows
from ._model._values import Task, ToolCall
from ._policies._openai import OpenAIPolicy
from ._policies._policy import Completer, batched, by_stage
from ._protocol._mcp import ToolResult
from ._scheduling._queue import WorkQueue
from ._version import __version__ as __version__
from .client import Environment
from .errors import (
    EnvironmentError_,
    EpisodeGone,
    EpisodeTimeout,
    FailureKind,
    GraphJinError,
    IncompleteGroup,
    InvalidRequest,
    NothingAwaiting,
    PolicyError,
    RunAborted,
    StepError,
)
from .external import Lease
from .pool import Pool
from .runner import Runner
from .step import StepEnvironment, StepSession, group_rollout, run_episode

__all__ = [
    "Completer",
    "Completion",
    "Environment",
    "EnvironmentError_",
    "Episode",
    "EpisodeGone",
    "EpisodeTimeout",
    "Failure",
    "FailureKind",
    "GraphJinError",
    "Group",
    "GroupStatus",
    "IncompleteGroup",
    "InvalidRequest",
    "Lease",
    "NothingAwaiting",
    "OpenAIPolicy",
    "PolicyError",
    "Pool",
    "RunAborted",
    "Runner",
    "StepEnvironment",
    "StepError",
    "StepSession",
    "StepState",
    "Task",
    "ToolCall",
    "ToolResult",
    "Turn",
    "WorkQueue",
    "batched",
    "by_stage",
    "chat_agent",
    "group_advantages",
    "group_rollout",
    "run_episode",
    "training_rows",
]

_released.pin_public_names(globals())
_released.keep_old_pickles_loading(globals())
