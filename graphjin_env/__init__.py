"""A client for GraphJin's graded agent environment, with no dependencies.

`graphjin_env.evaluation`, `.sft`, `.stats`, `.sandbox` and `.integrations` are imported explicitly.
"""

from ._core import __version__ as __version__
from ._core import pickles
from ._core.episodes.lease import Lease
from ._core.policies.openai import OpenAIPolicy
from ._core.policies.policy import Completer, batched, by_stage
from ._core.scheduling.queue import WorkQueue
from ._core.transport.mcp import ToolResult
from ._core.types.episode import Episode, StepState
from ._core.types.failures import Failure
from ._core.types.group import Group, GroupStatus, group_advantages, training_rows
from ._core.types.values import Completion, Task, ToolCall, Turn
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
from .external import chat_agent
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

pickles.pin_public_names(globals())
pickles.keep_old_pickles_loading()
