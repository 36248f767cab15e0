"""A client for GraphJin's graded agent environment, with no dependencies.

`graphjin_env.evaluation`, `.sft`, `.stats`, `.sandbox` and `.integrations` are imported explicitly.
"""

import logging

from ._model._completion import Completion
from ._model._episode import Episode, StepState
from ._model._group import Group, group_advantages, training_rows
from ._model._values import Task
from ._policies._openai import OpenAIPolicy
from ._policies._policy import Completer, batched, by_stage
from ._version import __version__ as __version__
from .client import Environment
from .errors import (
    EnvironmentError_,
    EpisodeGone,
    EpisodeTimeout,
    GraphJinError,
    IncompleteGroup,
    NothingAwaiting,
    PolicyError,
    RunAborted,
    StepError,
)
from .external import ExternalEnvironment, Lease
from .runner import Runner
from .step import StepEnvironment, group_rollout, run_episode

__all__ = [
    "Completer",
    "Completion",
    "Environment",
    "EnvironmentError_",
    "Episode",
    "EpisodeGone",
    "EpisodeTimeout",
    "ExternalEnvironment",
    "GraphJinError",
    "Group",
    "IncompleteGroup",
    "Lease",
    "NothingAwaiting",
    "OpenAIPolicy",
    "PolicyError",
    "RunAborted",
    "Runner",
    "StepEnvironment",
    "StepError",
    "StepState",
    "Task",
    "batched",
    "by_stage",
    "group_advantages",
    "group_rollout",
    "run_episode",
    "training_rows",
]

logging.getLogger(__name__).addHandler(logging.NullHandler())
