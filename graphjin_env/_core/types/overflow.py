"""What an inference server's error says about the model's context, whether a policy or the GraphJin server got it."""

from __future__ import annotations

import re
from enum import Enum, auto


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
