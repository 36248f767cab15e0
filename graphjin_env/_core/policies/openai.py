"""A policy behind an OpenAI-compatible chat endpoint."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
import re
import secrets
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import urlsplit

from ...errors import FailureKind, InvalidRequest, PolicyError
from ..transport.address import Address, is_loopback
from ..transport.http import Transport
from ..types import strict_json
from ..types.credentials import secrets_in, without_secrets
from ..types.episode import StepState
from ..types.failures import POLICY_KINDS, require_count, require_seconds
from ..types.values import Completion, was_withheld
from .chat_endpoint import ChatEndpoint
from .reply import ChatReply
from .training import NOT_TRAINING, TRAINING_OPTIONS, Call, LoadedWeights, answering, current_call, require_ids
from .verdicts import LIMIT_FIELDS

_RANDOM_SEED = -1  # It means no seed to llama.cpp and vLLM. To SGLang it is an ordinary one.


class OpenAIPolicy:
    """A policy served by vLLM, SGLang, llama.cpp or a provider.

        OpenAIPolicy("http://127.0.0.1:8000", "my-model", temperature=1.0, max_tokens=512, seed=42)

    The key is `api_key`, or else the variable that `api_key_env` names. By default, OPENAI_API_KEY goes only to
    OpenAI, to the host of OPENAI_BASE_URL and to this machine. `response_format=False` leaves the server's JSON schema
    out; with it, the schema constrains sampling. `timeout` is for one request, and a fault is asked again `retries`
    times. A rate limit is waited for, up to two minutes, unless `retries` is 0.

    Every other keyword goes into the request: `temperature`, `max_tokens`, `logprobs`, `return_token_ids`.
    From `seed`, each request gets a seed of its own, so that attempts differ and a rerun repeats them.

    A collector's calls are set up for training on vLLM or SGLang: plain sampling with no schema, token ids, logprobs,
    and a cache for each weights version. Options that you give still win. `train` decides that for every call.
    """

    def __init__(
        self,
        base_url: str,
        model: str,
        *,
        api_key: str | None = None,
        api_key_env: str | None = None,
        headers: Mapping[str, str] | None = None,
        response_format: bool | None = None,
        timeout: float = 300.0,
        retries: int = 3,
        train: bool | None = None,
        **options: Any,
    ) -> None:
        self._timeout = require_seconds("timeout", timeout)
        self._retries = require_count("retries", retries, least=0)
        self._model, self._train = model, None if train is None else bool(train)
        self._response_format = _plain(response_format)
        if not isinstance(self._response_format, bool | None):
            raise InvalidRequest("response_format is a switch: the schema comes from each observation")
        # OpenAI's client takes headers under these names. They must stay out of the options, which are logged.
        for name in "default_headers", "extra_headers":
            headers = {**(headers or {}), **(options.pop(name, None) or {})}
        self._options = _checked_options(options)
        self._key = os.environ.get(api_key_env, "") if api_key is None and api_key_env else api_key
        self._headers = {**({} if self._key else Address(base_url).credentials), **(headers or {})}
        address = _address_for(self, base_url)
        prefix = urlsplit(address.url).path
        self._path = "" if prefix.endswith("/chat/completions") else f"{'' if prefix else '/v1'}/chat/completions"
        self._transport, self._root = Transport(address), root_address(self, address.url)
        self._start()

    def __call__(self, state: StepState) -> Completion:
        call = current_call.get() or Call(is_for_training=state.is_for_training)  # The user's own threads have none.
        fields: dict[str, Any] = {"messages": state.messages}
        if self._sends_schema(call) and (wanted := (state.observation or {}).get("response_format")):
            fields["response_format"] = _translated(wanted)
        return answering(call, lambda: send_chat(self, fields, task_id=state.task_id, repeat=state.repeat)).completion

    def describe(self) -> dict[str, Any]:
        """What a run log records. It holds no credential."""
        call = current_call.get() or Call()
        sampling = {"response_format": self._sends_schema(call), **without_secrets(self._options_for(call))}
        return {"name": "OpenAIPolicy", "url": self._transport.address.url, "model": self._model, "options": sampling}

    def __repr__(self) -> str:
        return f"OpenAIPolicy({self._transport.address.url!r}, {self._model!r})"

    def __setattr__(self, name: str, value: object) -> None:
        if name in ("model", "base_url", "seed", *LIMIT_FIELDS, *TRAINING_OPTIONS):
            raise AttributeError(f"a policy's {name} cannot be changed: make a new OpenAIPolicy")
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        self._endpoint.loaded.note_copy()
        return {name: value for name, value in vars(self).items() if name not in ("_endpoint", "_calls")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start()

    def _trains(self, call: Call) -> bool:
        return call.is_for_training if self._train is None else self._train

    def _sends_schema(self, call: Call) -> bool:
        return not self._trains(call) if self._response_format is None else bool(self._response_format)

    def _options_for(self, call: Call) -> dict[str, Any]:
        return (TRAINING_OPTIONS if self._trains(call) else {}) | self._options

    def _start(self) -> None:
        """Set up what changes as the policy is used. A pickled copy begins afresh."""
        self._endpoint = ChatEndpoint(self._transport, self._path, self._root, self._timeout, self._retries)
        self._calls: dict[tuple[str, int], Iterator[int]] = {}
        self._has_trained = False  # Whether a request for training has been answered.


def send_chat(policy: OpenAIPolicy, fields: Mapping[str, Any], *, task_id: str = "", repeat: int = 0) -> ChatReply:
    """Ask the policy's model, with its options and these `fields`, such as `messages` and `tools`.

    `task_id` and `repeat` name the attempt, which decides the request's seed.
    """
    call = current_call.get() or Call()
    trains, request = policy._trains(call), {"model": policy._model, **policy._options_for(call), **fields}
    if (seed := request.get("seed", _RANDOM_SEED)) != _RANDOM_SEED:
        counter = None if call.name else policy._calls.setdefault((task_id, repeat), itertools.count())
        position = next(counter) if counter else [call.name, call.requests]
        call.requests += 1
        digest = hashlib.sha256(strict_json.dumps([seed, task_id, repeat, position])).digest()
        request["seed"] = int.from_bytes(digest[:4], "big") >> 1  # Every server takes 31 bits.
    elif trains and "seed" in request:
        request["seed"] = secrets.randbits(31)
    if trains:
        request.setdefault("cache_salt", loaded_weights(policy).cache_salt(call))
    url = policy._transport.address.url

    def check(completion: Completion) -> None:
        if trains and request["return_token_ids"] and not was_withheld(completion):
            require_ids(completion, url)
        policy._has_trained = policy._has_trained or trains

    try:
        reply = policy._endpoint.send(request)
    except PolicyError as error:
        if error.completion:
            check(error.completion)
        if trains and not policy._has_trained and error.status in (400, 422) and error.kind in POLICY_KINDS:
            message = f"{error}. It may not take the options for training. {NOT_TRAINING}"
            raise PolicyError(message, url=url, status=error.status, kind=FailureKind.POLICY_REFUSED) from None
        raise
    check(reply.completion)
    return reply


def _address_for(policy: OpenAIPolicy, url: str) -> Address:
    """The URL with the policy's headers, and with its key if that may go there."""
    key = os.environ.get("OPENAI_API_KEY", "") if policy._key is None and _may_get_openais_key(url) else policy._key
    bearer = {"Authorization": f"Bearer {key.strip()}"} if key and key.strip() else {}
    return Address(url, {**bearer, **policy._headers}, secrets=secrets_in(policy._options))


def root_address(policy: OpenAIPolicy, url: str | None) -> Address:
    """Where the server at this URL, or else the policy's, has its own routes."""
    return policy._root if url is None else _address_for(policy, re.sub(r"(/v1)?(/chat/completions)?/*$", "", url))


def _may_get_openais_key(url: str) -> bool:
    address = Address(url)
    if address.credentials:  # The URL has its own password.
        return False
    with contextlib.suppress(InvalidRequest):
        chosen = Address(os.environ.get("OPENAI_BASE_URL", ""))
        if address.host == chosen.host and (address.tls or not chosen.tls):
            return True
    return is_loopback(address.host) or (address.tls and f".{address.host}".endswith(".api.openai.com"))


def loaded_weights(policy: OpenAIPolicy) -> LoadedWeights:
    return policy._endpoint.loaded


def _checked_options(options: dict[str, Any]) -> dict[str, Any]:
    options |= options.pop("extra_body", None) or {}  # as the official client spells it
    options = {name: _plain(value) for name, value in options.items() if value is not None}
    if options.get("stream") or options.get("n", 1) != 1 or "messages" in options:
        raise InvalidRequest("a policy gives one whole completion for each prompt: drop stream, n and messages")
    if not isinstance(options.get("temperature", 1), int | float):
        raise InvalidRequest(f"temperature must be a number, not {options['temperature']!r}")
    for name, value in options.items():
        try:
            strict_json.dumps(value)
        except (TypeError, ValueError) as error:
            raise InvalidRequest(f"{name} cannot be sent as JSON: {error}") from None
    return options


def _plain(value: Any) -> Any:
    """The value with numpy's and torch's numbers and arrays as Python's."""
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def _translated(wanted: dict[str, Any]) -> dict[str, Any]:
    """The server says `schema` where OpenAI's API says `json_schema`."""
    if wanted.get("type") == "json_schema" and "schema" in wanted:
        return {"type": "json_schema", "json_schema": wanted["schema"]}
    return wanted
