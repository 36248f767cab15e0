"""What a policy needs to sample for training: plain sampling, a cache for each set of weights, and proof of both."""

from __future__ import annotations

import secrets
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from typing import TypeVar

from ...errors import FailureKind, PolicyError
from ..types.values import Completion

T = TypeVar("T")

# vLLM and SGLang take each option that is unset from the checkpoint's own config, which makes the samples off-policy.
TRAINING_OPTIONS = {
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": -1,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "logprobs": True,
    "return_token_ids": True,
    "return_weight_versions": True,
}
NO_IDS_REMEDY = (
    "sglang-router drops `return_token_ids`, so talk to an SGLang worker itself, or go through vllm-router. "
    "On vLLM, leave `include_reasoning` on. Other servers do not return the ids"
)
NOT_TRAINING = "To use this endpoint all the same, with no ids or logprobs, pass `train=False`"


@dataclass
class Call:
    """What a policy can know about the call that it is answering."""

    weights: str = ""  # Names its run and its weights version. It is empty outside any run.
    is_for_training: bool = False
    name: str = ""  # In a named group, a name that is the same after a resume.
    requests: int = 0  # How many the policy has made in it.


current_call: ContextVar[Call | None] = ContextVar("graphjin_env.call", default=None)


def answering(call: Call, work: Callable[[], T]) -> T:
    """Do the work with this as the current call. It runs in a copy of the context, so Ctrl-C leaves nothing to undo."""
    context = copy_context()
    context.run(current_call.set, call)
    return context.run(work)


class LoadedWeights:
    """The labels that `load_weights` has given to one policy's servers."""

    def __init__(self) -> None:
        self._name = secrets.token_hex(8)
        self._labels: list[str] = []
        self.completed = 0  # How many loads had begun when the latest one was completed.

    def begin(self, label: str) -> None:
        self._labels.append(label)

    def complete(self) -> None:
        self.completed = len(self._labels)

    @property
    def label(self) -> str | None:
        """That of the latest load that was completed."""
        return self._labels[self.completed - 1] if self.completed else None

    def cache_salt(self, call: Call) -> str:
        """It changes whenever the weights may have: with each load, each run, and each version of a collector."""
        return f"{call.weights or self._name}-{len(self._labels)}"

    def require_current(self, completion: Completion, completed: int, url: str) -> None:
        """Refuse a completion from weights that were not loaded, or had been replaced.

        `completed` is from when its call began.
        """
        if not completed:
            return
        allowed = self._labels[completed - 1 :]
        for span in completion.weight_versions or ():
            label = span["version"]
            if label not in allowed:
                message = (
                    f"{url} answered with the weights {label!r:.40} after {allowed[0]!r:.40} were loaded: a replica "
                    "missed its update, or has restarted. Give `load_weights` every worker's URL as `servers=`"
                )
                raise PolicyError(message, url=url, kind=FailureKind.POLICY_REFUSED)


def require_ids(completion: Completion, url: str) -> None:
    if completion.prompt_token_ids is None or completion.token_ids is None:
        message = f"{url} answered without whole token ids, which training needs. {NO_IDS_REMEDY}. {NOT_TRAINING}"
        raise PolicyError(message, url=url, kind=FailureKind.POLICY_REFUSED)
