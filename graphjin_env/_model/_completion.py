"""What a policy answered, and to which prompt."""

from __future__ import annotations

import operator
from dataclasses import dataclass

from ._values import Message


@dataclass(frozen=True)
class Completion:
    """A policy's answer. Token counts default to the lengths of the ids. Arrays and tensors become lists."""

    text: str
    prompt_tokens: int = 0
    completion_tokens: int = 0
    prompt_token_ids: list[int] | None = None
    token_ids: list[int] | None = None
    logprobs: list[float] | None = None
    finish_reason: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.text, str):
            raise TypeError(f"a completion's text must be a str, not {type(self.text).__name__}")
        for name, convert in ("prompt_token_ids", operator.index), ("token_ids", operator.index), ("logprobs", float):
            if (values := getattr(self, name)) is not None:
                plain = values.tolist() if hasattr(values, "tolist") else list(map(convert, values))
                object.__setattr__(self, name, plain)
        for name, ids in ("prompt_tokens", self.prompt_token_ids), ("completion_tokens", self.token_ids):
            object.__setattr__(self, name, operator.index(getattr(self, name) or len(ids or ())))


@dataclass(frozen=True)
class Turn:
    """One model call of a step episode: the prompt that the policy saw, and what it answered."""

    stage: str
    messages: list[Message]
    completion: Completion
