"""Having vLLM or SGLang load new weights, while it keeps the calls that are in flight."""

from __future__ import annotations

import contextlib
import fnmatch
import json
import os
import pathlib
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from .._core.policies.openai import OpenAIPolicy, address_for, address_of, loaded_weights
from .._core.policies.reply import decoded
from .._core.storage.jsonl import Path
from .._core.transport.address import Address
from .._core.transport.http import Transport
from .._core.types import strict_json
from .._core.types.server_info import lookup
from ..errors import FailureKind, GraphJinError, InvalidRequest, PolicyError

_TIMEOUT_SECONDS = 1800.0  # A large model can take many minutes to load from a network disk.
_SHARD = re.compile(r"(?P<stem>.+)-\d{5}-of-(?P<count>\d{5})\.(?P<suffix>safetensors|bin)")
_ROUTER = "If this is a router, give its workers' URLs as `servers=`"
_VLLM_SETUP = "start vLLM with VLLM_SERVER_DEV_MODE=1"
_SGLANG_SETUP = "start SGLang with --admin-api-key KEY, and give the policy that `api_key`"


class _Weights(NamedTuple):
    folder: str
    label: str


_last_loaded: WeakKeyDictionary[OpenAIPolicy, _Weights] = WeakKeyDictionary()


def load_weights(policy: OpenAIPolicy, folder: Path, version: object, *, servers: Sequence[str] | None = None) -> None:
    """Have the policy's vLLM or SGLang server load the model that is saved in `folder`, labelled `str(version)`.

    Calls in flight are paused, and go on under the new weights. Nothing that the old ones cached is left.
    `servers` are the workers' own URLs, if the policy talks to a router. Each must see `folder` at the same path.
    A load that fails raises a PolicyError, and leaves no server paused. Keep the last folder until the next load
    has returned: it is what a server goes back to.
    """
    if not isinstance(policy, OpenAIPolicy):
        raise InvalidRequest(f"load_weights takes an OpenAIPolicy, not {type(policy).__name__}")
    address, weights = address_of(policy), _Weights(os.path.abspath(folder), str(version))
    urls = [address.url] if servers is None else [servers] if isinstance(servers, str) else list(servers)
    if not urls:
        raise InvalidRequest("servers is empty: give each worker's URL, or leave it out")
    _require_every_shard(weights.folder)
    roots = [re.sub(r"(/v1)?(/chat/completions)?/*$", "", url) for url in urls]
    workers = [_Worker(address_for(policy, root)) for root in roots]
    loaders = [worker.loader(_last_loaded.get(policy)) for worker in workers]  # All are recognised before any changes.
    loaded = loaded_weights(policy)
    loaded.begin(weights.label)
    with ThreadPoolExecutor(len(workers)) as threads:  # It waits on Ctrl-C too, so that each worker is resumed.
        for load in [threads.submit(loader, weights) for loader in loaders]:
            load.result()
    loaded.complete()
    _last_loaded[policy] = weights


def _require_every_shard(folder: str) -> None:
    """Neither server checks that a folder is whole. One that only the server can see cannot be checked here either."""
    names = set(os.listdir(folder)) if os.path.isdir(folder) else set()
    needed = set()
    for shard in filter(None, map(_SHARD.fullmatch, names)):
        stem, count, suffix = shard.group("stem", "count", "suffix")
        needed |= {f"{stem}-{number:05}-of-{count}.{suffix}" for number in range(1, int(count) + 1)}
        needed.add(f"{stem}.{suffix}.index.json")  # It is written last.
    for index in fnmatch.filter(names, "*.safetensors.index.json"):
        try:
            needed |= set(json.loads(pathlib.Path(folder, index).read_bytes()).get("weight_map", {}).values())
        except ValueError:
            needed.add(f"the end of {index}")
    if missing := sorted(needed - names):
        message = (
            f"cannot load weights from {folder}: it lacks {', '.join(missing[:3])}. Wait until it is saved in full"
        )
        raise PolicyError(message, kind=FailureKind.POLICY_REFUSED)


class _Worker:
    def __init__(self, address: Address) -> None:
        self._address, self._url = address, address.url

    def loader(self, last_loaded: _Weights | None) -> Callable[[_Weights], None]:
        setup = f"{_VLLM_SETUP}, or {_SGLANG_SETUP}"
        models = self._request("GET", "/v1/models", None, setup).get("data")
        for model in models if isinstance(models, list) else ():
            if lookup(model, "owned_by") == "vllm":
                started_with = _Weights(model["root"], "default") if model.get("root") else None
                return partial(self._load_into_vllm, earlier=[one for one in (last_loaded, started_with) if one])
            if lookup(model, "owned_by") == "sglang":
                return self._load_into_sglang
        raise self._error(f"it is neither vLLM nor SGLang; {setup}. {_ROUTER}")

    def _load_into_vllm(self, weights: _Weights, earlier: list[_Weights]) -> None:
        with self._paused("/pause?mode=keep", {}, "/resume", _VLLM_SETUP):
            try:
                self._reload_vllm(weights.folder)
            except PolicyError as error:
                if error.status != 500:  # It has not tried the folder, or is still at it.
                    raise
                outcome = self._restore_vllm([one for one in earlier if one.folder != weights.folder])
                raise PolicyError(f"{error}. {outcome}", url=self._url, status=500, kind=error.kind) from None
            self._label_vllm(weights.label)

    def _restore_vllm(self, earlier: list[_Weights]) -> str:
        """vLLM drops its weights before it opens the folder, and would die at its next token. SGLang rolls back."""
        for weights in earlier:
            with contextlib.suppress(PolicyError):
                self._reload_vllm(weights.folder)
                self._label_vllm(weights.label)
                return f"It has gone back to the weights {weights.label!r}"
        return "No earlier weights could be loaded either, so vLLM has none: restart it"

    def _reload_vllm(self, folder: str) -> None:
        self._post("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": folder}}, _VLLM_SETUP)

    def _label_vllm(self, label: str) -> None:
        """Name the weights that it has just loaded, and drop what others have cached."""
        self._post("/update_weight_version", {"new_version": label}, _VLLM_SETUP)
        self._post("/reset_prefix_cache?reset_running_requests=true", {}, _VLLM_SETUP)

    def _load_into_sglang(self, weights: _Weights) -> None:
        request = {"model_path": weights.folder, "weight_version": weights.label}
        with self._paused("/pause_generation", {"mode": "retract"}, "/continue_generation", _SGLANG_SETUP):
            self._post("/update_weights_from_disk", request, _SGLANG_SETUP)

    @contextlib.contextmanager
    def _paused(self, pause: str, options: dict[str, Any], resume: str, setup: str) -> Iterator[None]:
        try:
            self._post(pause, options, setup)  # If only its reply is lost, the server has paused all the same.
            yield
        except BaseException:
            with contextlib.suppress(GraphJinError):
                self._post(resume, {}, setup)
            raise
        self._post(resume, {}, setup)

    def _post(self, path: str, body: dict[str, Any], setup: str) -> None:
        self._request("POST", path, strict_json.dumps(body), setup)

    def _request(self, method: str, path: str, body: bytes | None, setup: str) -> dict[str, Any]:
        """`setup` says what the server must be started with to take this request."""
        # Each request has a new connection, because vLLM closes one unannounced after it has answered with a 500.
        transport = Transport(self._address)
        try:
            reply = transport.request(method, path, body, timeout=_TIMEOUT_SECONDS)
        except GraphJinError as error:
            raise self._error(str(error), kind=FailureKind.POLICY_UNAVAILABLE) from None
        answer = answer if isinstance(answer := decoded(reply), dict) else {}
        said = f"it answered {method} {path} with {reply.status} {transport.excerpt(reply.body)}"
        if reply.status in (401, 403, 404, 405):
            raise self._error(f"{said}; {setup}. {_ROUTER}", reply.status)
        if reply.status != 200 or answer.get("success") is False:
            raise self._error(said, reply.status)
        return answer

    def _error(
        self, cause: str, status: int | None = None, kind: FailureKind = FailureKind.POLICY_REFUSED
    ) -> PolicyError:
        return PolicyError(f"cannot load weights into {self._url}: {cause}", url=self._url, status=status, kind=kind)
