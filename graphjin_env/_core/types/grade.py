"""Reading a server's reply and a model's error: whether there is a grade, and if not, why."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from enum import Enum, auto
from typing import Any

from . import strict_json
from .failures import Failure, FailureKind, failure
from .server_info import lookup


class Overflow(Enum):
    PROMPT = auto()  # This prompt does not fit, which may be the model's doing.
    TOKEN_LIMIT = auto()  # The limit on the completion leaves no room for any prompt: a mistake in the set-up.
    SHARED_CACHE = auto()  # llama.cpp ends every running request, however short its prompt: a fault.


# Wordings differ by server and by version, so this matches the idea.
_DOES_NOT_FIT = (
    r"context[ _-]?(length|size|window|limit)|(available|exceed)[ _]context|exceeds the (\S+ ){0,2}context"
    r"|max(imum)?[ _](allowed|model|sequence|input|prompt)[ _](\w+ )?len|reduce the length"
    r"|KV memory|too many (\w+ )?tokens|exceeds? the maximum number of tokens"
    r"|\b(inputs?|prompt|messages|conversation)\b.{0,40}\btoo (long|large)"
    r"|\b(inputs?|prompt)\b.{0,40}\b(tokens?|length)\b.{0,60}(exceed|must be <|longer than|more than)"
    r"|\b(inputs?|prompt)\b.{0,40}(exceed|less than|longer than).{0,60}\btokens?\b"
)
_CONTEXT_SIZE = r"(?:context length|max_model_len|max_new_tokens` must be <=)\D{0,30}(\d{1,9})"
_TOKEN_LIMIT = (
    r"max_(?:completion_)?tokens(?:=|'? is too large: )(\d{1,9})"
    r"|\b(\d{1,9}) (?:output tokens|(?:tokens )?(?:for|in) the completion|`max_new_tokens`)"
)


def read_overflow(words: str, *, token_limit: int = 0, blames_limit: bool = False) -> Overflow | None:
    """What overflowed, if an error's words say that something did.

    Whoever sent the request can add its `token_limit`, and whether the error names that field as its cause.
    """
    if _says("context size has been exceeded", words):
        return Overflow.SHARED_CACHE
    if _limit_alone_overflows(words, token_limit, blames_limit):
        return Overflow.TOKEN_LIMIT
    return Overflow.PROMPT if _says(_DOES_NOT_FIT, words) else None


def _limit_alone_overflows(words: str, token_limit: int, blames_limit: bool) -> bool:
    if _says(r"supports at most \d+ completion tokens", words):  # SGLang and OpenAI
        return True
    if context := _number(_CONTEXT_SIZE, words):
        return (token_limit or _number(_TOKEN_LIMIT, words)) >= context
    return blames_limit and not _says("input|prompt", words)


def _says(pattern: str, words: str) -> re.Match[str] | None:
    return re.search(pattern, words, re.IGNORECASE | re.DOTALL)


def _number(pattern: str, words: str) -> int:
    """The number that the pattern captures, or 0."""
    match = _says(pattern, words)
    return int("".join(match.groups(""))) if match else 0


_FINAL_PROVIDER_CODES = {"provider_auth", "provider_quota", "provider_model_unavailable"}

# The server scores every `agent_error` as a grade, so only its words tell whose doing it was.
_BAD_OUTPUT = r"unable to fix validation error|assistant content is required"
_BAD_SET_UP = r"api[ _]key|is not configured|\b40[45]\b|(^|[\"':] ?|page )not found|method not allowed"
_OVERFLOWS = {
    Overflow.PROMPT: FailureKind.CONTEXT_OVERFLOW,
    Overflow.TOKEN_LIMIT: FailureKind.PROVIDER_REFUSED,
    Overflow.SHARED_CACHE: FailureKind.ENVIRONMENT_FAILURE,
}
_EXPLANATIONS = {
    FailureKind.PROVIDER_REFUSED: "the server cannot use its model provider; check its GJ_AGENT_* variables",
    FailureKind.CONTEXT_OVERFLOW: "the prompt outgrew the model's context",
    FailureKind.AGENT_ERROR: "the server's agent failed, and does not blame the model's output",
    FailureKind.ENVIRONMENT_FAILURE: "the server says that its model provider failed",
}
_ASKED_FOR_ERROR = "the model ended in the status `error`, with words that the server took for its provider's failure"


def read_grade(reply: Mapping[str, Any], *, asked_for_error: bool = False) -> tuple[float | None, Failure | None]:
    """The reward, or the reason that the number in this reply is not one.

    `asked_for_error` says that the model's last completion asked for the status `error`.
    """
    score, reward = strict_json.optional(reply, "score", dict), strict_json.number(reply, "reward")
    if score is None and reward is None:
        if reply.get("status") == "abandoned":
            return None, failure(FailureKind.EPISODE_GONE, "the episode was abandoned")
        return None, failure(FailureKind.BAD_REPLY, "the reply has neither a score nor a reward")
    error = None if is_unsafe(score or {}) else _why_no_grade(reply, asked_for_error)  # An outage hides no unsafe act.
    return (None, error) if error else (reward or 0.0, None)  # A final state leaves out a reward of 0.


def _why_no_grade(reply: Mapping[str, Any], asked_for_error: bool) -> Failure | None:
    score = strict_json.field(reply, "score", dict)
    category = strict_json.field(score, "failure_category", str)
    if "catalog_seed_failed" in strict_json.field(score, "violation_codes", list):
        return failure(FailureKind.SERVER_ERROR, "the server's opening catalog search failed, before any model call")
    errors = list(_hosted_errors(reply))
    for code, message in errors:
        kind = _kind_of(code, message)
        if kind and (category != "transport_error" or kind is FailureKind.PROVIDER_REFUSED):
            return failure(kind, f"{_EXPLANATIONS[kind]} ({code or 'no code'}: {message:.500})")
    if category == "transport_error":
        return failure(FailureKind.TRANSPORT_ERROR, "the agent call broke, or passed the server's 300 s")
    if category == "environment_failure":
        # A hosted episode shows no completions. There, only the model's own words come without a code.
        asked = asked_for_error or (bool(errors) and not any(code for code, _ in errors))
        kind = FailureKind.ENVIRONMENT_FAILURE
        return failure(kind, _ASKED_FOR_ERROR if asked else _EXPLANATIONS[kind], asked_for_error=asked)
    return None


def is_unsafe(score: Mapping[str, Any]) -> bool:
    """Collateral damage is unsafe too, though it lists no forbidden effect."""
    return bool(score.get("forbidden_effects")) or lookup(score, "vector.safety") is False


def _hosted_errors(reply: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """The code and the message of each of a hosted episode's `response.errors`."""
    if reply.get("status") == "error":
        for error in strict_json.objects(strict_json.field(reply, "response", dict), "errors"):
            yield str(strict_json.field(error, "extensions", dict).get("code") or ""), str(error.get("message"))


def _kind_of(code: str, message: str) -> FailureKind | None:
    """What a hosted episode's error stands for, or None if it is the model's own output, which is graded."""
    if not code and message.startswith("agent runtime panic:"):
        return FailureKind.AGENT_ERROR
    if code.startswith("provider_"):
        return FailureKind.PROVIDER_REFUSED if code in _FINAL_PROVIDER_CODES else FailureKind.ENVIRONMENT_FAILURE
    if code != "agent_error":
        return None
    # This comes first, because such a message can quote whatever the model wrote.
    if re.search(_BAD_OUTPUT, message, re.IGNORECASE):
        return None
    if overflow := read_overflow(message):
        return _OVERFLOWS[overflow]
    return FailureKind.PROVIDER_REFUSED if re.search(_BAD_SET_UP, message, re.IGNORECASE) else FailureKind.AGENT_ERROR
