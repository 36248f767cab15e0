"""The small values that an episode is made of: its task, its completions and its tool calls."""

from __future__ import annotations

import dataclasses
import functools
import json
import logging
import math
import operator
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from . import strict_json
from .strict_json import what_it_is

log = logging.getLogger(__name__)

STEP_STAGES = ("distiller", "executor", "responder", "finalize", "unknown")
AGENT_STAGE = "agent"  # The stage of every turn in an external episode.
INVALID_CALL = "Invalid tool call: "  # It opens the text that tells a model about a bad call.
INVALID_REPLY = "Invalid reply: "  # It opens the text about a reply that had neither a readable call nor an answer.

Message = dict[str, Any]

MALFORMED_CALL = "malformed_tool_call"  # Our finish reason for output that the endpoint reported as an error.
FILTERED = "content_filter"  # Our finish reason for output that a provider withheld, whatever it calls that.

FAULT, RATE_LIMIT = "fault", "rate_limit"
AskedAgain = tuple[tuple[str, str], ...]  # One of those causes, and a message, for each request that was repeated.

_OPENING, _CLOSING = "<think>", "</think>"


def tally(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in Counter(counts).most_common())


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


@dataclass(frozen=True)
class Task:
    """One task. Only `task_id` names it: several tasks can share a slug."""

    task_id: str
    slug: str = ""
    prompt: str = ""
    category: str = ""
    difficulty: str = ""
    writes: bool = False
    family: str = ""

    @classmethod
    def from_json(cls, payload: Mapping[str, Any]) -> Task:
        """Read one task of a server's /tasks, or of a suite file, which has `id`, `mutation` and `provenance`."""
        text = {
            name: strict_json.field(payload, name, str)
            for name in ("slug", "prompt", "category", "difficulty", "family")
        }
        text["family"] = text["family"] or strict_json.field(
            strict_json.field(payload, "provenance", dict), "source", str
        )
        task_id = strict_json.field(payload, "task_id", str) or strict_json.field(payload, "id", str)
        if not task_id and (other := what_it_is(payload)):
            raise ValueError(f"expected one task, but {other}")
        writes = (
            strict_json.field(payload, "writes", bool) if "writes" in payload else payload.get("mutation") is not None
        )
        return cls(task_id, writes=writes, **text)


@dataclass(frozen=True)
class ToolCall:
    """A call that went through a lease. `result` is the tool's text, or else why the call failed.

    `arguments` is a dict, or the text that was given if that was not a JSON object.
    """

    name: str
    arguments: dict[str, Any] | str
    result: str
    is_error: bool = False


@dataclass(frozen=True)
class Completion:
    """A policy's answer. The environment gets `text`, and `reasoning` is the thought that came before it.

    `token_ids` and `logprobs` cover all that was sampled, the thought too. Token counts default to the lengths
    of the ids. Arrays and tensors become lists. If a logprob is NaN or infinite, `logprobs` becomes None.

    `weight_versions` is the inference server's word on which weights sampled which tokens, as a list of
    `{"version", "start", "end"}`. `model` is its word on which model answered. `temperature` is what it was sampled
    at, if the policy knows.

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
    temperature: float | None = field(default=None, compare=False, kw_only=True)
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
        if self.temperature is not None:
            if not math.isfinite(self.temperature):
                raise ValueError(f"a completion's temperature must be finite, not {self.temperature}")
            object.__setattr__(self, "temperature", float(self.temperature))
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


def with_thought_apart(completion: Completion) -> Completion:
    """The completion with a leading thought moved to `reasoning`. One that has `reasoning` is left as it is."""
    if _OPENING not in completion.text and _CLOSING not in completion.text:
        return completion
    text = completion.text.lstrip()
    thought, closed, answer = text.removeprefix(_OPENING).partition(_CLOSING)
    # Some chat templates put the opening tag in the prompt. But a closing tag can also be part of an answer.
    is_answer = closed and text.startswith(("{", "[", '"', "```")) and (_is_json(text) or not _is_json(answer))
    if completion.reasoning is None and (text.startswith(_OPENING) or (closed and not is_answer)):
        return dataclasses.replace(completion, text=answer.lstrip(), reasoning=thought.strip())
    return completion


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True
