"""Whose doing a reply was: the model's, the infrastructure's, possibly the model's, or the set-up's.

To cover another server, add a row to `_ENDINGS` or `_ERRORS`, or its words to _wordings.py.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Container
from enum import Enum, auto
from typing import Any, NamedTuple

from ...errors import FailureKind, PolicyError
from ..types.grade import Overflow, read_overflow
from ..types.values import FILTERED, MALFORMED_CALL, Completion, has_sample, with_thought_apart

_QUOTATION = r"""((?:input|messages|failed_generation)\\?["']:|input_value=|raw=|Messages:).*"""

_CALL = r"(tool|function)[ _-]?(call|use)"
_BROKEN = r"(malformed|incomplete|invalid|pars(e|ing)|fail|decod)"
_BROKEN_OUTPUT_CODES = "tool_use_failed|json_validate_failed|malformed_function_call"
_BLAMES_THE_REQUEST = r"messages\b|history|tool_call_id|tool.call.parser|tool.choice|support|enable"

_NAMES_A_FILTER = (
    r"(content[ _-]?(filter|policy|management)|usage (polic|guideline)|safety|moderation|guardrail|jailbreak)"
)
_BLOCKED = r"(block|flag|violat|reject|filtered|trigger|interven)"
_SAYS_FILTERED = (
    rf"{_NAMES_A_FILTER}.{{0,60}}{_BLOCKED}|{_BLOCKED}.{{0,60}}{_NAMES_A_FILTER}|for safety reasons"
    r"|\b(inputs?|prompt|content|response|output) (was|has been) (flagged|filtered)"
    r"|(inappropriate|prohibited|unsafe|sensitive|harmful)[ _]content|content exists risk"
    r"|\bcontent_filter(ed)?\b|invalid_prompt|flagged_input|ResponsibleAIPolicy|data_?inspection_?failed"
)
_BLAMES_THE_ACCOUNT = (
    r"\b(account|organi[sz]ation|resource|subscription|project|key) (\S+ )?(has been|was|is) (\w+ )?"
    r"(suspended|deactivated|disabled|banned|blocked|flagged)|access( was |_)terminated"
)
_FILTER_IS_DOWN = r"unavailable|not available|timed? ?out|overloaded|connection (error|re|attempt)|connect to"
_FILTER_IS_SET_UP_WRONGLY = r"not found|not exist|unknown|unrecognized|(un|not )supported|invalid (value|argument)"

_LIMIT = r"(max[ _](\w+[ _])?tokens|(output|completion|length) (tokens? )?limit)"
_SAYS_SPENT = (
    rf"{_LIMIT}.{{0,40}}\b(reached|hit)\b|\b(reached|hit)\b.{{0,30}}{_LIMIT}|not (finish|complete).{{0,60}}token limit"
)
_ALLOWANCE = r"per (minute|hour|day|month)|daily|monthly|quota|rate.?limit"


def reports_broken_output(words: str) -> bool:
    """Whether the endpoint could not parse the model's tool call, or its JSON."""
    opening = re.split(r"raw=|[{<]", words)[0][:200]  # The rest can quote whatever the model wrote.
    says_broken = _says(rf"{_BROKEN}.{{0,40}}{_CALL}|{_CALL}.{{0,40}}{_BROKEN}", opening)
    return _says(_BROKEN_OUTPUT_CODES, words) or (says_broken and not _says(_BLAMES_THE_REQUEST, opening))


def reports_a_filter(words: str) -> bool:
    """Whether a filter stopped this one prompt or output. An error that would meet every prompt is no such thing."""
    meets_every_prompt = (_BLAMES_THE_ACCOUNT, _FILTER_IS_DOWN, _FILTER_IS_SET_UP_WRONGLY)
    return _says(_SAYS_FILTERED, words) and not any(_says(pattern, words) for pattern in meets_every_prompt)


def reports_a_spent_limit(words: str) -> bool:
    """Whether the model used up the request's token limit, as opposed to the account's allowance or the context."""
    return _says(_SAYS_SPENT, words) and not _says(_ALLOWANCE, words) and not read_overflow(words)


def _says(pattern: str, words: str) -> bool:
    """An error can go on to quote the request or the output, and those words must not decide anything."""
    own_words = re.sub(_QUOTATION, r"\1", words, flags=re.DOTALL)
    return bool(re.search(pattern, own_words, re.IGNORECASE | re.DOTALL))


class Verdict(Enum):
    OUTPUT = auto()  # The model wrote it, so it is graded.
    BROKEN_CALL = auto()  # The same, but the endpoint could not parse it as a tool call, or as JSON.
    CUT_OFF = auto()  # The same, but the endpoint reported its spent token limit as an error.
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
_FINISH_REASONS = {Verdict.BROKEN_CALL: MALFORMED_CALL, Verdict.CUT_OFF: "length", Verdict.FILTERED: FILTERED}


class Ruling(NamedTuple):
    verdict: Verdict
    note: str = ""  # Explains the verdict, or says what to change.

    @property
    def is_output(self) -> bool:
        """Whether the episode goes on with what the model wrote."""
        return self.verdict not in _KINDS

    @property
    def keeps_the_sample(self) -> bool:
        """Whether the episode ends in a way that can be the model's, so that what it had sampled is its last turn."""
        return self.verdict in (Verdict.OVERFLOW, Verdict.FILTERED, Verdict.UNFINISHED)

    def applied_to(self, completion: Completion) -> Completion:
        """The completion with its thought apart, and with our name for its ending."""
        if reason := _FINISH_REASONS.get(self.verdict):
            completion = dataclasses.replace(completion, finish_reason=reason)
        return with_thought_apart(completion)

    def error(self, what_happened: str, sampled: Completion | None = None, **details: Any) -> PolicyError:
        message = f"{what_happened}; {self.note}" if self.note else what_happened
        kept = self.applied_to(sampled) if sampled and self.keeps_the_sample and has_sample(sampled) else None
        return PolicyError(message, kind=_KINDS[self.verdict], completion=kept, **details)


class Ending(NamedTuple):
    """How a completion ended. Of a policy that is not an endpoint, only the reason is known."""

    reason: str | None
    providers_reason: object = None  # What a gateway was told, before it chose one of OpenAI's reasons.
    matched_stop: object = None
    null_with_zero_usage: bool = False
    short_of_limit: bool = False  # It has fewer tokens than the request allowed.


class ErrorReply(NamedTuple):
    status: int
    words: str  # The error's code, type and message.
    param: str  # The field of the request that the error blames.
    failed_generation: str  # What the model wrote, if the error quotes it.
    has_retry_after: bool
    token_limit: int  # What the request allowed for the completion, or 0.
    has_answered: bool = False  # The endpoint has answered another prompt.


LIMIT_FIELDS = ("max_tokens", "max_completion_tokens")
_OWN_ENDINGS = ("stop", "length", "tool_calls", "function_call", "repetition", MALFORMED_CALL)
# What other engines and providers call `stop` and `length`. A function that wraps one passes these on.
_OTHER_NAMES = ("eos", "eos_token", "end_turn", "stop_sequence", "tool_use", "max_tokens")
_BROKEN_CALL = "malformed|function_call_filter|(unexpected|too_many)_tool_call"
_FILTER = "content_filter|safety|recitation|blocklist|prohibited|spii|refusal|guardrail|moderation|sensitive|toxic"


def _names(pattern: str) -> Callable[[Ending], object]:
    """Gemini puts a detail after its reason, as in `content_filter: PROHIBITED_CONTENT`."""
    return lambda end: re.search(pattern, f"{end.reason} {end.providers_reason}", re.IGNORECASE)


# The first row that applies decides.
_ENDINGS: list[tuple[Callable[[Ending], object], Verdict, str]] = [
    # SGLang
    (lambda end: end.matched_stop == "NaN happened", Verdict.FAULT, "the engine computed NaN"),
    # Ollama
    (lambda end: end.null_with_zero_usage, Verdict.UNFINISHED, "its backend died, or the model repeated itself"),
    # vLLM and llama.cpp shrink the limit to the room that is left.
    (lambda end: end.reason == "length" and end.short_of_limit, Verdict.OVERFLOW, "the context ran out first"),
    # Anthropic and Mistral
    (_names("context_window|model_length"), Verdict.OVERFLOW, "the context ran out"),
    # Gemini and Bedrock
    (_names(_BROKEN_CALL), Verdict.BROKEN_CALL, ""),
    # Every provider
    (_names(rf"({_FILTER})\w*(error|timeout|unavailable)"), Verdict.FAULT, "the provider's filter failed"),
    (_names(_FILTER), Verdict.FILTERED, "the provider withheld the output"),
    (_names("^length:"), Verdict.CUT_OFF, ""),
    (_names("^(stop|tool_calls):"), Verdict.OUTPUT, ""),
    # Small servers and plain functions often give no reason.
    (lambda end: not end.reason or str(end.reason).lower() in _OWN_ENDINGS + _OTHER_NAMES, Verdict.OUTPUT, ""),
    # This takes abort, error, server_interrupted, insufficient_system_resource, and whatever comes next.
    (lambda end: True, Verdict.FAULT, f"a model's own endings are {', '.join(_OWN_ENDINGS)}"),
]

_ANY_STATUS = range(1000)
_REFUSALS = {400, 422, 500, 502}  # A gateway can pass its provider's 400 on as a 500 or a 502.
_NO_CREDIT = r"credit balance|insufficient[ _](credit|balance|funds)|budget(_| has been )exceeded|billing.hard.limit"
_NAMES_A_LIMIT = "exceed|maximum|max_model_len|too long|at most"
_NAME_A_KEY = (
    "check the API key. Give it as `api_key`, or name its variable with `api_key_env` (--api-key-env): "
    "by default, OPENAI_API_KEY goes only to OpenAI, the host of OPENAI_BASE_URL and this machine"
)
_LOWER_THE_LIMIT = "lower the token limit: it leaves no room for a prompt"


def _overflow_of(what: Overflow) -> Callable[[ErrorReply], bool]:
    def applies(error: ErrorReply) -> bool:
        blames_limit = error.param in LIMIT_FIELDS
        return read_overflow(error.words, token_limit=error.token_limit, blames_limit=blames_limit) is what

    return applies


class _Row(NamedTuple):
    statuses: Container[int]
    words: str
    verdict: Verdict
    note: str = ""
    only_if: Callable[[ErrorReply], bool] = lambda error: True


# The first row that applies decides. Empty words match every error.
_ERRORS = [
    # SGLang, Ollama and Groq. Asking again would hide the model's mistake.
    _Row(_REFUSALS, "", Verdict.BROKEN_CALL, only_if=lambda error: reports_broken_output(error.words)),
    # Azure
    _Row(_REFUSALS, "", Verdict.CUT_OFF, only_if=lambda error: reports_a_spent_limit(error.words)),
    # OpenAI
    _Row(_ANY_STATUS, "insufficient_quota", Verdict.SETUP, "the account's quota is used up"),
    _Row({400}, "(unsupported|not supported).*max_completion_tokens", Verdict.SETUP, "set that token limit instead"),
    # OpenRouter
    _Row({402}, "", Verdict.RATE_LIMIT, only_if=lambda error: error.has_retry_after),
    _Row({402}, "", Verdict.SETUP, "the account has no credit"),
    # Anthropic and LiteLLM
    _Row(_ANY_STATUS, _NO_CREDIT, Verdict.SETUP, "the account has no credit"),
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
    # Every provider
    _Row({*_REFUSALS, 403, 451}, "", Verdict.FILTERED, only_if=lambda error: reports_a_filter(error.words)),
    # Every server
    _Row({401}, "", Verdict.SETUP, _NAME_A_KEY),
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
