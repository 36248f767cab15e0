"""Having vLLM or SGLang load new weights, while it keeps the calls that are in flight."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from .._model import _json
from .._net._address import Address
from .._net._http import Transport
from .._policies._openai import OpenAIPolicy, address_of, loaded_weights
from .._policies._reply import decoded
from .._storage._jsonl import Path
from ..errors import FailureKind, GraphJinError, InvalidRequest, PolicyError

_TIMEOUT_SECONDS = 1800.0  # A large model can take many minutes to load from a network disk.
_ROUTER = "If this is a router, give its workers' URLs as `servers=`"
_VLLM_SETUP = "start vLLM with VLLM_SERVER_DEV_MODE=1"
_SGLANG_SETUP = "start SGLang with --admin-api-key KEY, and give the policy that `api_key`"


def load_weights(policy: OpenAIPolicy, folder: Path, version: object, *, servers: Sequence[str] | None = None) -> None:
    """Have the policy's vLLM or SGLang server load the model that is saved in `folder`, labelled `str(version)`.

    Calls in flight are paused, and go on under the new weights. Nothing that the old ones cached is left.
    `servers` are the workers' own URLs, if the policy talks to a router. Each must see `folder` at the same path.
    A load that fails raises a PolicyError, and leaves no server paused.
    """
    if not isinstance(policy, OpenAIPolicy):
        raise InvalidRequest(f"load_weights takes an OpenAIPolicy, not {type(policy).__name__}")
    address, path, label = address_of(policy), os.path.abspath(folder), str(version)
    urls = [address.url] if servers is None else [servers] if isinstance(servers, str) else list(servers)
    if not urls:
        raise InvalidRequest("servers is empty: give each worker's URL, or leave it out")
    workers = [_Worker(address.moved_to(re.sub(r"(/v1)?(/chat/completions)?/*$", "", url))) for url in urls]
    loaders = [worker.loader() for worker in workers]  # All are recognised before any is changed.
    loaded = loaded_weights(policy)
    loaded.begin(label)
    with ThreadPoolExecutor(len(workers)) as threads:  # It waits on Ctrl-C too, so that each worker is resumed.
        for load in [threads.submit(loader, path, label) for loader in loaders]:
            load.result()
    loaded.complete()


class _Worker:
    def __init__(self, address: Address) -> None:
        self._transport, self._url = Transport(address), address.url

    def loader(self) -> Callable[[str, str], None]:
        setup = f"{_VLLM_SETUP}, or {_SGLANG_SETUP}"
        models = self._request("GET", "/v1/models", None, setup).get("data")
        owners = {model.get("owned_by") for model in models or () if isinstance(model, dict)}
        if "vllm" in owners:
            return self._load_into_vllm
        if "sglang" in owners:
            return self._load_into_sglang
        raise self._error(f"it is neither vLLM nor SGLang; {setup}. {_ROUTER}")

    def _load_into_vllm(self, folder: str, label: str) -> None:
        with self._paused("/pause?mode=keep", {}, "/resume", _VLLM_SETUP):
            self._post("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": folder}}, _VLLM_SETUP)
            self._post("/update_weight_version", {"new_version": label}, _VLLM_SETUP)
            self._post("/reset_prefix_cache?reset_running_requests=true", {}, _VLLM_SETUP)

    def _load_into_sglang(self, folder: str, label: str) -> None:
        with self._paused("/pause_generation", {"mode": "retract"}, "/continue_generation", _SGLANG_SETUP):
            self._post("/update_weights_from_disk", {"model_path": folder, "weight_version": label}, _SGLANG_SETUP)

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
        self._request("POST", path, _json.dumps(body), setup)

    def _request(self, method: str, path: str, body: bytes | None, setup: str) -> dict[str, Any]:
        """`setup` says what the server must be started with to take this request."""
        try:
            reply = self._transport.request(method, path, body, timeout=_TIMEOUT_SECONDS)
        except GraphJinError as error:
            raise self._error(str(error), kind=FailureKind.POLICY_UNAVAILABLE) from None
        answer = answer if isinstance(answer := decoded(reply), dict) else {}
        said = f"it answered {method} {path} with {reply.status} {self._transport.excerpt(reply.body)}"
        if reply.status in (401, 403, 404, 405):
            raise self._error(f"{said}; {setup}. {_ROUTER}", reply.status)
        if reply.status != 200 or answer.get("success") is False:
            raise self._error(said, reply.status)
        return answer

    def _error(
        self, cause: str, status: int | None = None, kind: FailureKind = FailureKind.POLICY_REFUSED
    ) -> PolicyError:
        return PolicyError(f"cannot load weights into {self._url}: {cause}", url=self._url, status=status, kind=kind)
