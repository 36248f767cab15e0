"""A policy behind an OpenAI-compatible chat endpoint."""

from __future__ import annotations

import contextlib
import email.utils
import logging
import os
import re
import time
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from .._model import _json
from .._model._checks import require_count, require_seconds
from .._model._completion import Completion
from .._model._episode import StepState
from .._net._address import Address
from .._net._cancel import backoff, note_blameless_wait, sleep
from .._net._http import Reply, Transport
from .._protocol._endpoint import parsed
from ..errors import FailureKind, GraphJinError, InvalidRequest, PolicyError

log = logging.getLogger(__name__)

_MAX_RETRY_AFTER_SECONDS = 60.0
_CONTEXT_OVERFLOW = re.compile(
    r"context[ _](length|size|window)|maximum (model|context) length|max_model_len|prompt is too long", re.IGNORECASE
)


class OpenAIPolicy:
    """A policy served by vLLM, SGLang, llama.cpp or a provider.

    Every other keyword goes into the request as it is: `temperature`, `max_tokens`, `logprobs`, vLLM's
    `return_token_ids`. The key is `api_key`, or else the variable that `api_key_env` names.
    `response_format=False` leaves the server's JSON schema out; with it, the schema constrains sampling.
    """

    def __init__(
        self,
        base_url: str,
        model: str,
        *,
        api_key: str | None = None,
        api_key_env: str = "OPENAI_API_KEY",
        headers: Mapping[str, str] | None = None,
        response_format: bool = True,
        timeout: float = 300.0,
        retries: int = 3,
        **options: Any,
    ) -> None:
        timeout = require_seconds("timeout", timeout)
        retries = require_count("retries", retries, least=0)
        if not isinstance(response_format, bool):
            raise InvalidRequest("response_format is a switch: the schema comes from each observation")
        if options.get("stream") or options.get("n", 1) != 1 or "messages" in options:
            raise InvalidRequest("a policy gives one whole completion for each prompt: drop stream, n and messages")
        for name in "default_headers", "extra_headers":  # the official client's names; options end up in run logs
            headers = {**(headers or {}), **(options.pop(name, None) or {})}
        key = (os.environ.get(api_key_env, "") if api_key is None else api_key).strip()
        address = Address(base_url, {**({"Authorization": f"Bearer {key}"} if key else {}), **(headers or {})})
        prefix = urlsplit(address.url).path
        self._path = "" if prefix.endswith("/chat/completions") else f"{'' if prefix else '/v1'}/chat/completions"
        self._transport = Transport(address)
        self._has_answered = False
        self._model, self._response_format, self._timeout, self._retries = model, response_format, timeout, retries
        options |= options.pop("extra_body", None) or {}  # as the official client spells it
        self._options = {name: value for name, value in options.items() if value is not None}

    def __call__(self, state: StepState) -> Completion:
        request = {"model": self._model, "messages": state.messages, **self._options}
        if self._response_format and (wanted := (state.observation or {}).get("response_format")):
            request["response_format"] = _translated(wanted)
        body = _json.dumps(request)
        failures = 0
        while True:
            reply = None
            try:
                reply = self._transport.request("POST", self._path, body, timeout=self._timeout)
                if reply.status == 200:
                    completion = parsed(self._transport, "POST", self._path, reply, _completion)
                    self._has_answered = True
                    note_blameless_wait(None)
                    return completion
                error = self._status_error(reply)
            except GraphJinError as fault:
                error = PolicyError(f"the policy's endpoint failed: {fault}", url=fault.url, status=fault.status)
            failures += 1
            if error.kind is not FailureKind.POLICY_UNAVAILABLE or failures > self._retries:
                raise error
            note_blameless_wait(f"the policy was being asked again: {error}")
            log.info("asking the policy again: %s", error)
            sleep(max(backoff(failures), _retry_after(reply)))

    def describe(self) -> dict[str, Any]:
        """What a run log records. It holds no credential."""
        sampling = {"response_format": self._response_format, **self._options}
        return {"name": "OpenAIPolicy", "url": self._transport.address.url, "model": self._model, "options": sampling}

    def __repr__(self) -> str:
        return f"OpenAIPolicy({self._transport.address.url!r}, {self._model!r})"

    def _status_error(self, reply: Reply) -> PolicyError:
        url, detail = self._transport.address.url + self._path, self._transport.excerpt(reply.body)
        passing = reply.status >= 500 or reply.status in (408, 409, 429)
        only_this_prompt = self._has_answered and reply.status not in (401, 404)  # as with a content filter
        hint = ""
        if reply.status in (400, 413, 422, 500) and (reply.status == 413 or _CONTEXT_OVERFLOW.search(detail)):
            kind = FailureKind.CONTEXT_OVERFLOW
        elif passing or only_this_prompt:
            kind = FailureKind.POLICY_UNAVAILABLE
        else:
            kind = FailureKind.POLICY_REFUSED
            hint = {401: "; check the API key", 404: "; check the URL and the model's name"}.get(reply.status, "")
        message = f"the policy's endpoint answered POST {url} with {reply.status} {detail}{hint}"
        return PolicyError(message, url=url, status=reply.status, kind=kind)


def _translated(wanted: dict[str, Any]) -> dict[str, Any]:
    """The server says `schema` where OpenAI's API says `json_schema`."""
    if wanted.get("type") == "json_schema" and "schema" in wanted:
        return {"type": "json_schema", "json_schema": wanted["schema"]}
    return wanted


def _completion(reply: dict[str, Any]) -> Completion:
    choice = next(iter(_json.objects(reply, "choices")), {})
    message = _json.optional(choice, "message", dict)
    if message is None or choice.get("finish_reason") in ("error", "abort"):  # the engine gave up, not the model
        raise ValueError(f"it has no finished message: {reply.get('error') or choice.get('finish_reason')}")
    usage = _json.field(reply, "usage", dict)
    tokens = _json.objects(_json.field(choice, "logprobs", dict), "content")

    def column(key: str) -> list[Any] | None:
        values = [token.get(key) for token in tokens]
        return values if values and None not in values else None

    try:
        return Completion(
            text=_text(message),
            prompt_tokens=_json.field(usage, "prompt_tokens", int),
            completion_tokens=_json.field(usage, "completion_tokens", int),
            prompt_token_ids=reply.get("prompt_token_ids") or choice.get("prompt_token_ids"),
            token_ids=choice.get("token_ids") or column("id"),  # vLLM; llama.cpp
            logprobs=column("logprob"),
            finish_reason=_json.optional(choice, "finish_reason", str),
        )
    except TypeError as error:
        raise ValueError(error) from None


def _text(message: dict[str, Any]) -> str:
    """What the model wrote. Nothing at all is an answer too, and is graded."""
    for call in _json.objects(message, "tool_calls"):
        if arguments := _json.field(call, "function", dict).get("arguments"):
            return arguments if isinstance(arguments, str) else _json.dumps(arguments).decode()
    if isinstance(message.get("content"), list):
        return "".join(_json.field(part, "text", str) for part in _json.objects(message, "content"))
    return _json.field(message, "content", str)


def _retry_after(reply: Reply | None) -> float:
    value = reply.headers.get("retry-after", "") if reply else ""
    seconds = 0.0
    with contextlib.suppress(ValueError, OverflowError):
        is_number = re.fullmatch(r"[\d.]+", value.strip())
        seconds = float(value) if is_number else email.utils.parsedate_to_datetime(value).timestamp() - time.time()
    return min(seconds, _MAX_RETRY_AFTER_SECONDS)
