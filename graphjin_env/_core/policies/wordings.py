"""What an endpoint's error means, whatever its wording. Gateways reword errors, so each test matches an idea."""

from __future__ import annotations

import re

from ..types.overflow import read_overflow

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
