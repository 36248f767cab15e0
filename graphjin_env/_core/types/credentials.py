"""Keeping credentials out of whatever is stored or printed. They are known by their names, or by their shapes."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

HIDDEN = "***"

_NAME = (
    r"(?:api|access|private|secret|auth|subscription)[_-]?key\w*|secrets?|passw(?:or)?d|passphrase|credentials?"
    r"|authorization|auth|bearer|cookies?|signature|headers|key|token"
)
_SECRET_NAME = re.compile(rf"(?:.*[_.\s-])?(?:{_NAME})|.*(?:secret|password|credential).*", re.IGNORECASE)
_PUBLIC_NAME = re.compile(r"(?:.*_)?(?:bos|eos|pad|unk|sep|cls|mask|stop|start|end)_token|prompt_cache_key")
# Each pattern's one group is the secret.
_SHAPES = [
    re.compile(r"\b(sk-[\w-]{8,}|(?:hf|gsk|ghp|xai|pplx)[_-]\w{24,}|AIza[\w-]{20,}|A[KS]IA[A-Z0-9]{16})"),
    re.compile(r"\b(eyJ[\w-]{8,}\.[\w-]+\.[\w-]+)"),  # A JSON web token.
    re.compile(r"\b(?:Bearer |Basic (?=\S*[\d=]))([\w.~+/=-]{12,})"),
    re.compile(r"://([^/\s@:]*:[^/\s@]*)@"),  # A URL's user and password.
    re.compile(rf"[?&](?:\w+[_-])?(?:{_NAME}|sig)=([^&\s\"']+)", re.IGNORECASE),  # A URL's query.
    re.compile(r"""(?:api[_-]?key|secret|password)\w*\\?["']: ?\\?["']([^"'\\]+)""", re.IGNORECASE),  # Quoted JSON.
]


def is_secret_name(name: object) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", str(name)).lower()
    return bool(_SECRET_NAME.fullmatch(words)) and not _PUBLIC_NAME.fullmatch(words)


def without_secrets(value: Any, *, is_secret: bool = False) -> Any:
    """A copy of some settings or a message, in which every credential is hidden, however deep it lies."""
    if isinstance(value, Mapping):
        return {key: without_secrets(item, is_secret=is_secret or is_secret_name(key)) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [without_secrets(item, is_secret=is_secret) for item in value]
    if not isinstance(value, str):
        return value
    for shape in _SHAPES:
        value = shape.sub(lambda match: match[0].replace(match[1], HIDDEN), value)
    return HIDDEN if is_secret else value


def secrets_in(value: Any, *, is_secret: bool = False) -> Iterator[str]:
    """Each text that `without_secrets` hides."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from secrets_in(item, is_secret=is_secret or is_secret_name(key))
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from secrets_in(item, is_secret=is_secret)
    elif isinstance(value, str):
        yield from [value] if is_secret else (secret for shape in _SHAPES for secret in shape.findall(value))


def without_echoes(message: str, secrets: Collection[str]) -> str:
    """A stored message, in which an endpoint may have repeated one of the `secrets` that its requests carried."""
    for secret in sorted(secrets, key=len, reverse=True):
        message = message.replace(secret, HIDDEN) if len(secret) >= 4 else message
    return str(without_secrets(message))
