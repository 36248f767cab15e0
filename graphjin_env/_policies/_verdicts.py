"""Whose doing a reply was: the model's, the infrastructure's, possibly the model's, or the set-up's.

To cover another server, add a row to `_ENDINGS` or `_ERRORS`.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Container
from enum import Enum, auto
from typing import NamedTuple

from .._model._completion import MALFORMED_CALL
from .._model._overflow import Overflow, read_overflow
from ..errors import FailureKind, PolicyError


class Verdict(Enum):
    OUTPUT = auto()  # The model wrote it, so it is graded.
    BROKEN_CALL = auto()  # The same, but the endpoint could not parse it as a tool call.
    FAULT = auto()
    RATE_LIMIT = auto()
    OVERFLOW = auto()
    FILTERED = auto()
    UNFINISHED = auto()
    SETUP = auto()


_KINDS = {
    Verdict.FAULT: FailureKind.POLICY_UNAVAILABLE,
    Verdict.RATE_LIMIT: FailureKind.POLICY_UNAVAILABLE,
    Verdict.OVERFLOW: FailureKind.CONTEXT_OVERFLOW,
    Verdict.FILTERED: FailureKind.CONTENT_FILTER,
    Verdict.UNFINISHED: FailureKind.UNFINISHED_COMPLETION,
    Verdict.SETUP: FailureKind.POLICY_REFUSED,
}


class Ruling(NamedTuple):
    verdict: Verdict
    note: str = ""  # Explains the verdict, or says what to change.

    def error(self, what_happened: str, *, url: str | None = None, status: int | None = None) -> PolicyError:
        message = f"{what_happened}; {self.note}" if self.note else what_happened
        return PolicyError(message, url=url, status=status, kind=_KINDS[self.verdict])


class Ending(NamedTuple):
    """How a completion ended. Of a policy that is not an endpoint, only the reason is known."""

    reason: str | None
    matched_stop: object = None
    null_with_zero_usage: bool = False
    short_of_limit: bool = False  # It has fewer tokens than the request allowed.


class ErrorReply(NamedTuple):
    status: int
    words: str  # The error's code, type and message.
    has_retry_after: bool = False
    has_answered: bool = False  # The endpoint has answered another prompt.
    param: str = ""  # The field of the request that the error blames.
    token_limit: int = 0  # What the request allowed for the completion, if it said.


LIMIT_FIELDS = ("max_tokens", "max_completion_tokens")
_OWN_ENDINGS = ("stop", "length", "tool_calls", "function_call", "repetition", MALFORMED_CALL)
# What other engines and providers call `stop` and `length`. A function that wraps one passes these on.
_OTHER_NAMES = ("eos", "eos_token", "end_turn", "stop_sequence", "tool_use", "max_tokens", "malformed_function_call")

# The first row that applies decides.
_ENDINGS: list[tuple[Callable[[Ending], object], Verdict, str]] = [
    # SGLang
    (lambda end: end.matched_stop == "NaN happened", Verdict.FAULT, "the engine computed NaN"),
    # Ollama
    (lambda end: end.null_with_zero_usage, Verdict.UNFINISHED, "its backend died, or the model repeated itself"),
    # vLLM and llama.cpp shrink the limit to the room that is left.
    (lambda end: end.reason == "length" and end.short_of_limit, Verdict.OVERFLOW, "the context ran out first"),
    # OpenAI and Azure
    (lambda end: end.reason == "content_filter", Verdict.FILTERED, "the provider withheld the output"),
    # Small servers and plain functions often give no reason.
    (lambda end: not end.reason or str(end.reason).lower() in _OWN_ENDINGS + _OTHER_NAMES, Verdict.OUTPUT, ""),
    # This takes abort, error, server_interrupted, insufficient_system_resource, and whatever comes next.
    (lambda end: True, Verdict.FAULT, f"a model's own endings are {', '.join(_OWN_ENDINGS)}"),
]

_ANY_STATUS = range(1000)
_NAMES_A_LIMIT = "exceed|maximum|max_model_len|too long|at most"
_LOWER_THE_LIMIT = "lower the token limit: it leaves no room for a prompt"


def _overflow_of(what: Overflow) -> Callable[[ErrorReply], bool]:
    def applies(error: ErrorReply) -> bool:
        blames_limit = error.param in LIMIT_FIELDS
        return read_overflow(error.words, token_limit=error.token_limit, blames_limit=blames_limit) is what

    return applies


_CALL = r"(tool|function)[ _-]?(call|use)"
_BROKEN = r"(malformed|incomplete|invalid|pars(e|ing)|fail|decod)"
_BLAMES_THE_REQUEST = r"messages\b|history|tool_call_id|tool.call.parser|tool.choice|support|enable"


def _reports_a_broken_call(error: ErrorReply) -> bool:
    """Only the error's opening is read, because the rest can quote whatever the model wrote."""
    opening = re.split(r"raw=|[{<]", error.words)[0][:200]
    says_broken = re.search(rf"{_BROKEN}.{{0,40}}{_CALL}|{_CALL}.{{0,40}}{_BROKEN}", opening, re.I)
    return bool(says_broken) and not re.search(_BLAMES_THE_REQUEST, opening, re.I)


class _Row(NamedTuple):
    statuses: Container[int]
    words: str
    verdict: Verdict
    note: str = ""
    only_if: Callable[[ErrorReply], bool] = lambda error: True


# The first row that applies decides. Empty words match every error.
_ERRORS = [
    # Groq refuses to return output that breaks the schema. Asking again would hide the model's mistake.
    _Row({400}, "json_validate_failed", Verdict.OUTPUT),
    # SGLang, Ollama and Groq
    _Row({400}, "tool_use_failed", Verdict.BROKEN_CALL),
    _Row({400, 422, 500, 502}, "", Verdict.BROKEN_CALL, only_if=_reports_a_broken_call),
    # OpenAI
    _Row(_ANY_STATUS, "insufficient_quota", Verdict.SETUP, "the account's quota is used up"),
    _Row({400}, "(unsupported|not supported).*max_completion_tokens", Verdict.SETUP, "set that token limit instead"),
    # OpenRouter
    _Row({402}, "", Verdict.RATE_LIMIT, only_if=lambda error: error.has_retry_after),
    _Row({402}, "", Verdict.SETUP, "the account has no credit"),
    # Groq, for a request that is larger than a whole minute's allowance. Waiting would not help.
    _Row({413}, "rate_limit", Verdict.FAULT),
    _Row({429}, "", Verdict.RATE_LIMIT),
    # llama.cpp
    _Row(_ANY_STATUS, "", Verdict.FAULT, "the cache that its slots share is full", _overflow_of(Overflow.SHARED_CACHE)),
    # vLLM, SGLang, llama.cpp, TGI, Gemini and Anthropic
    _Row({400, 422}, "", Verdict.SETUP, _LOWER_THE_LIMIT, _overflow_of(Overflow.TOKEN_LIMIT)),
    _Row({400, 422}, "", Verdict.OVERFLOW, only_if=_overflow_of(Overflow.PROMPT)),
    # Some proxies pass an overflow on as a 500. A crash can mention the context too, so a limit must be named.
    _Row({500}, _NAMES_A_LIMIT, Verdict.SETUP, _LOWER_THE_LIMIT, _overflow_of(Overflow.TOKEN_LIMIT)),
    _Row({500}, _NAMES_A_LIMIT, Verdict.OVERFLOW, only_if=_overflow_of(Overflow.PROMPT)),
    _Row({413}, "", Verdict.OVERFLOW),
    # Azure
    _Row({400}, r"\bcontent_filter\b", Verdict.FILTERED),
    # Every server
    _Row({401}, "", Verdict.SETUP, "check the API key"),
    _Row({404}, "", Verdict.SETUP, "check the URL and the model's name"),
    _Row({408, 409, *range(500, 1000)}, "", Verdict.FAULT),
    # A set-up that has worked is not wrong, so the refusal concerns this prompt alone.
    _Row(_ANY_STATUS, "", Verdict.FAULT, only_if=lambda error: error.has_answered),
    _Row(_ANY_STATUS, "", Verdict.SETUP),
]


def judge_ending(ending: Ending) -> Ruling:
    return next(Ruling(verdict, note) for applies, verdict, note in _ENDINGS if applies(ending))


def judge_error(error: ErrorReply) -> Ruling:
    return next(
        Ruling(row.verdict, row.note)
        for row in _ERRORS
        if error.status in row.statuses and re.search(row.words, error.words, re.I | re.S) and row.only_if(error)
    )
