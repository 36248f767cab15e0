"""What a policy answered, and to which prompt."""

from __future__ import annotations

import functools
import logging
import math
import operator
from dataclasses import dataclass, field
from typing import Any

from .values import Message

log = logging.getLogger(__name__)

MALFORMED_CALL = "malformed_tool_call"  # Our finish reason for output that the endpoint reported as an error.
FILTERED = "content_filter"  # Our finish reason for output that a provider withheld, whatever it calls that.

FAULT, RATE_LIMIT = "fault", "rate_limit"
AskedAgain = tuple[tuple[str, str], ...]  # One of those causes, and a message, for each request that was repeated.


@dataclass(frozen=True)
class Completion:
    """A policy's answer. The environment gets `text`, and `reasoning` is the thought that came before it.

    `token_ids` and `logprobs` cover all that was sampled, the thought too. Token counts default to the lengths
    of the ids. Arrays and tensors become lists. If a logprob is NaN or infinite, `logprobs` becomes None.

    `weight_versions` is the inference server's word on which weights sampled which tokens, as a list of
    `{"version", "start", "end"}`. `model` is its word on which model answered.

    `asked_again` has a `(cause, message)` for each request that the policy repeated before it got this answer.
    Those with the cause "fault" move to the episode's `retried`.
    """

    text: str
    prompt_tokens: int = 0
    completion_tokens: int = 0
    prompt_token_ids: list[int] | None = None
    token_ids: list[int] | None = None
    logprobs: list[float] | None = None
    finish_reason: str | None = None
    reasoning: str | None = None
    weight_versions: list[dict[str, Any]] | None = None
    model: str | None = field(default=None, compare=False, kw_only=True)
    asked_again: AskedAgain = field(default=(), repr=False, compare=False, kw_only=True)

    def __post_init__(self) -> None:
        if not isinstance(self.text, str):
            raise TypeError(f"a completion's text must be a str, not {type(self.text).__name__}")
        for name in "reasoning", "model":
            if not isinstance(value := getattr(self, name), str | None):
                raise TypeError(f"a completion's {name} must be a str or None, not {type(value).__name__}")
        for name, convert in ("prompt_token_ids", operator.index), ("token_ids", operator.index), ("logprobs", float):
            if (values := getattr(self, name)) is not None:
                plain = values.tolist() if hasattr(values, "tolist") else values
                object.__setattr__(self, name, list(map(convert, plain)))
        object.__setattr__(self, "weight_versions", checked_spans(self.weight_versions))
        if self.logprobs and not all(map(math.isfinite, self.logprobs)):
            object.__setattr__(self, "logprobs", None)
            _warn_once_of_dropped_logprobs()
        for name, ids in ("prompt_tokens", self.prompt_token_ids), ("completion_tokens", self.token_ids):
            object.__setattr__(self, name, operator.index(getattr(self, name) or len(ids or ())))


@dataclass(frozen=True)
class Turn:
    """One model call: the prompt that the policy saw, and what it answered.

    `version` is the version of the weights when the call began, if a Collector was counting them.
    """

    stage: str
    messages: list[Message]
    completion: Completion
    version: int | None = None


def checked_spans(spans: Any) -> list[dict[str, Any]] | None:
    """A plain copy of a completion's `weight_versions`, with each version as text."""
    try:
        return [
            {
                "version": str(span["version"]),
                "start": operator.index(span["start"]),
                "end": operator.index(span["end"]),
            }
            for span in spans or ()
        ] or None
    except (LookupError, TypeError):
        raise TypeError(f"weight_versions must be a list of version, start and end, not {spans!r:.80}") from None


def is_cut_off(completion: Completion) -> bool:
    return str(completion.finish_reason).lower() in ("length", "max_tokens")


def has_sample(completion: Completion) -> bool:
    return bool(completion.text or completion.reasoning or completion.completion_tokens)


def was_withheld(completion: Completion) -> bool:
    """Whether the endpoint kept its tokens back, so that there is nothing to train on."""
    came_as_an_error = is_cut_off(completion) and not (completion.text or completion.prompt_tokens)
    return completion.token_ids is None and (completion.finish_reason in (MALFORMED_CALL, FILTERED) or came_as_an_error)


def why_no_answer(completion: Completion) -> str | None:
    """Why a reply without a tool call cannot be a model's answer, if it cannot."""
    if is_cut_off(completion):
        return "it was cut off at the token limit"
    if completion.finish_reason == MALFORMED_CALL:
        return "its tool call could not be parsed"
    if not completion.text.strip():
        return "it has only a thought" if completion.reasoning else "it is empty"
    return None


def labels_of(completion: Completion) -> set[str]:
    """The labels of the weights that sampled it, if its server gave any."""
    return {span["version"] for span in completion.weight_versions or ()}


@functools.cache
def _warn_once_of_dropped_logprobs() -> None:
    log.warning("a completion had a logprob that is NaN or infinite; every such completion's logprobs are None")
