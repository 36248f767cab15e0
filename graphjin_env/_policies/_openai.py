"""A policy behind an OpenAI-compatible chat endpoint."""

from __future__ import annotations

import hashlib
import itertools
import os
import secrets
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import urlsplit

from .._model import _json
from .._model._checks import require_count, require_seconds
from .._model._completion import Completion, was_withheld
from .._model._episode import StepState
from .._net._address import Address
from .._net._http import Transport
from ..errors import InvalidRequest, PolicyError
from ._chat import ChatEndpoint
from ._reply import ChatReply
from ._training import TRAINING_OPTIONS, LoadedWeights, current_call, require_ids

_RANDOM_SEED = -1  # It means no seed to llama.cpp and vLLM. To SGLang it is an ordinary one.


class OpenAIPolicy:
    """A policy served by vLLM, SGLang, llama.cpp or a provider.

        OpenAIPolicy("http://127.0.0.1:8000", "my-model", temperature=1.0, max_tokens=512, seed=42)

    The key is `api_key`, or else the variable that `api_key_env` names. `response_format=False` leaves the
    server's JSON schema out; with it, the schema constrains sampling. `timeout` is for one request, and a fault
    is asked again `retries` times. A rate limit is waited for, up to two minutes, unless `retries` is 0.

    Every other keyword goes into the request: `temperature`, `max_tokens`, `logprobs`, `return_token_ids`.
    From `seed`, each request gets a seed of its own, so that attempts differ and a rerun repeats them.

    `train=True` sets each request up for training on vLLM or SGLang: plain sampling with no schema, token ids,
    logprobs, and a cache for each weights version. Options that you give still win.
    """

    _train = False  # Earlier releases pickled a policy without it.

    def __init__(
        self,
        base_url: str,
        model: str,
        *,
        api_key: str | None = None,
        api_key_env: str = "OPENAI_API_KEY",
        headers: Mapping[str, str] | None = None,
        response_format: bool | None = None,
        timeout: float = 300.0,
        retries: int = 3,
        train: bool = False,
        **options: Any,
    ) -> None:
        self._timeout = require_seconds("timeout", timeout)
        self._retries = require_count("retries", retries, least=0)
        self._model, self._train = model, bool(train)
        self._response_format = not train if response_format is None else _plain(response_format)
        if not isinstance(self._response_format, bool):
            raise InvalidRequest("response_format is a switch: the schema comes from each observation")
        # OpenAI's client takes headers under these names. They must stay out of the options, which are logged.
        for name in "default_headers", "extra_headers":
            headers = {**(headers or {}), **(options.pop(name, None) or {})}
        self._options = (TRAINING_OPTIONS if train else {}) | _checked_options(options)
        key = (os.environ.get(api_key_env, "") if api_key is None else api_key).strip()
        address = Address(base_url, {**({"Authorization": f"Bearer {key}"} if key else {}), **(headers or {})})
        prefix = urlsplit(address.url).path
        self._path = "" if prefix.endswith("/chat/completions") else f"{'' if prefix else '/v1'}/chat/completions"
        self._transport = Transport(address)
        self._start()

    def __call__(self, state: StepState) -> Completion:
        fields: dict[str, Any] = {"messages": state.messages}
        if self._response_format and (wanted := (state.observation or {}).get("response_format")):
            fields["response_format"] = _translated(wanted)
        return send_chat(self, fields, task_id=state.task_id, repeat=state.repeat).completion

    def describe(self) -> dict[str, Any]:
        """What a run log records. It holds no credential."""
        sampling = {"response_format": self._response_format, **self._options}
        return {"name": "OpenAIPolicy", "url": self._transport.address.url, "model": self._model, "options": sampling}

    def __repr__(self) -> str:
        return f"OpenAIPolicy({self._transport.address.url!r}, {self._model!r})"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_endpoint", "_calls", "_loaded")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start()

    def _start(self) -> None:
        """Set up what changes as the policy is used. A pickled copy begins afresh."""
        self._endpoint = ChatEndpoint(self._transport, self._path, timeout=self._timeout, retries=self._retries)
        self._calls: dict[tuple[str, int], Iterator[int]] = {}
        self._loaded = LoadedWeights()


def send_chat(policy: OpenAIPolicy, fields: Mapping[str, Any], *, task_id: str = "", repeat: int = 0) -> ChatReply:
    """Ask the policy's model, with its options and these `fields`, such as `messages` and `tools`.

    `task_id` and `repeat` name the attempt, which decides the request's seed.
    """
    request = {"model": policy._model, **policy._options, **fields}
    if (seed := request.get("seed", _RANDOM_SEED)) != _RANDOM_SEED:
        named = current_call.get()
        call = (
            [named[0], next(named[1])]
            if named
            else next(policy._calls.setdefault((task_id, repeat), itertools.count()))
        )
        digest = hashlib.sha256(_json.dumps([seed, task_id, repeat, call])).digest()
        request["seed"] = int.from_bytes(digest[:4], "big") >> 1  # Every server takes 31 bits.
    elif policy._train and "seed" in request:
        request["seed"] = secrets.randbits(31)
    if policy._train:
        request.setdefault("cache_salt", policy._loaded.cache_salt())
    loads, url = policy._loaded.completed, policy._transport.address.url

    def check(completion: Completion) -> None:
        policy._loaded.require_current(completion, loads, url)
        if policy._train and request["return_token_ids"] and not was_withheld(completion):
            require_ids(completion, url)

    try:
        reply = policy._endpoint.send(request)
    except PolicyError as error:
        if error.completion:
            check(error.completion)
        raise
    check(reply.completion)
    return reply


def address_of(policy: OpenAIPolicy) -> Address:
    return policy._transport.address


def loaded_weights(policy: OpenAIPolicy) -> LoadedWeights:
    return policy._loaded


def _checked_options(options: dict[str, Any]) -> dict[str, Any]:
    options |= options.pop("extra_body", None) or {}  # as the official client spells it
    options = {name: _plain(value) for name, value in options.items() if value is not None}
    if options.get("stream") or options.get("n", 1) != 1 or "messages" in options:
        raise InvalidRequest("a policy gives one whole completion for each prompt: drop stream, n and messages")
    for name, value in options.items():
        try:
            _json.dumps(value)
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
