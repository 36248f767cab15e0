"""What a policy answered, and to which prompt."""

from __future__ import annotations

import functools
import logging
import math
import operator
from dataclasses import dataclass

from ._values import Message

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Completion:
    """A policy's answer. The environment gets `text`, and `reasoning` is the thought that came before it.

    `token_ids` and `logprobs` cover all that was sampled, the thought too. Token counts default to the lengths
    of the ids. Arrays and tensors become lists. If a logprob is NaN or infinite, `logprobs` becomes None.
    """

    text: str
    prompt_tokens: int = 0
    completion_tokens: int = 0
    prompt_token_ids: list[int] | None = None
    token_ids: list[int] | None = None
    logprobs: list[float] | None = None
    finish_reason: str | None = None
    reasoning: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.text, str):
            raise TypeError(f"a completion's text must be a str, not {type(self.text).__name__}")
        if not isinstance(self.reasoning, str | None):
            raise TypeError(f"a completion's reasoning must be a str or None, not {type(self.reasoning).__name__}")
        for name, convert in ("prompt_token_ids", operator.index), ("token_ids", operator.index), ("logprobs", float):
            if (values := getattr(self, name)) is not None:
                plain = values.tolist() if hasattr(values, "tolist") else values
                object.__setattr__(self, name, list(map(convert, plain)))
        if self.logprobs and not all(map(math.isfinite, self.logprobs)):
            object.__setattr__(self, "logprobs", None)
            _warn_once_of_dropped_logprobs()
        for name, ids in ("prompt_tokens", self.prompt_token_ids), ("completion_tokens", self.token_ids):
            object.__setattr__(self, name, operator.index(getattr(self, name) or len(ids or ())))


@dataclass(frozen=True)
class Turn:
    """One model call: the prompt that the policy saw, and what it answered.

    `version` is the version of the weights that answered, if a Collector was counting them.
    """

    stage: str
    messages: list[Message]
    completion: Completion
    version: int | None = None


@functools.cache
def _warn_once_of_dropped_logprobs() -> None:
    log.warning("a completion had a logprob that is NaN or infinite; every such completion's logprobs are None")
