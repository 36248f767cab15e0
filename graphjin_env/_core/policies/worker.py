"""vLLM's and SGLang's own routes: loading a whole model or a LoRA adapter, and finding out what a server has."""

from __future__ import annotations

import contextlib
import dataclasses
import pathlib
import re
import secrets
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, NoReturn

from ...errors import FailureKind, GraphJinError, PolicyError
from ..transport.address import Address
from ..transport.http import Transport
from ..types import strict_json
from ..types.server_info import lookup
from ..types.values import Completion
from .reply import decoded

_TIMEOUT_SECONDS = 1800.0  # A large model can take many minutes to load from a network disk.
_REFUSED = FailureKind.POLICY_REFUSED
_ROUTER = "If this is a router, give its workers' URLs as `servers=`"
_VLLM_SETUP = "start vLLM with VLLM_SERVER_DEV_MODE=1"
_SGLANG_SETUP = "start SGLang with --admin-api-key KEY, and give the policy that `api_key`"
_ANY_SETUP = f"{_VLLM_SETUP}, or {_SGLANG_SETUP}"
_VLLM_LORA = "start vLLM with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 and --enable-lora --max-loras 3 --max-lora-rank RANK"
_SGLANG_LORA = "start SGLang with --enable-lora --max-lora-rank RANK --lora-target-modules all --admin-api-key KEY"
_KEEP_FOLDERS = "Give each version its own folder, or take turns with more folders than the staleness"

UNLABELLED = "default"  # What both call the weights that they were started with.


class Weights(NamedTuple):
    folder: str
    label: str


class Worker:
    """One server. `job` is what its errors say could not be done."""

    def __init__(self, address: Address, job: str = "load weights into", timeout: float = _TIMEOUT_SECONDS) -> None:
        self._address, self._url, self._job, self._timeout = address, address.url, job, timeout

    def recognised(self) -> Worker:
        """It must be called before anything is loaded."""
        if not (models := self._models(_ANY_SETUP)):
            raise self._error(f"it is neither vLLM nor SGLang; {_ANY_SETUP}. {_ROUTER}")
        self.base, self.is_vllm = models[0], models[0]["owned_by"] == "vllm"
        return self

    def _models(self, setup: str = "") -> list[dict[str, Any]]:
        """Its base model, and then its adapters. Any other kind of server has none."""
        listed = self._request("/v1/models", None, setup).get("data")
        return [one for one in listed if lookup(one, "owned_by") in ("vllm", "sglang")] if type(listed) is list else []

    def adapters(self) -> list[str]:
        return [model["id"] for model in self._models() if model.get("parent")]

    def name_on_sglang(self, name: str) -> str:
        """What a request must say to get this model. SGLang has its base model answer to any name without a colon."""
        parents = {str(model.get("id")): model.get("parent") for model in self._models()}
        if name in parents or not parents:  # A gateway has names of its own.
            return f"{parents[name]}:{name}" if parents.get(name) else name
        started = self._request("/server_info", None)  # After a load, it lists only that folder's name.
        paths = f"{UNLABELLED}/{next(iter(parents))}/{started.get('served_model_name')}/{started.get('model_path')}"
        if pathlib.PurePath(name.lower()).name in ("", *re.split("/|--", paths.lower())):
            return name
        raise self._error(f"it has no model {name!r}, and its base model would answer. It has {', '.join(parents)}")

    def load_adapter(self, name: str, folder: str) -> None:
        path, setup = ("/v1/load_lora_adapter", _VLLM_LORA) if self.is_vllm else ("/load_lora_adapter", _SGLANG_LORA)
        try:
            self._request(path, {"lora_name": name, "lora_path": folder})
        except PolicyError as error:
            if name not in self.adapters():  # Another call may have given it back first.
                message = f"{error}. Check the folder, and {setup}. {_ROUTER}"
                raise PolicyError(message, url=self._url, status=error.status, kind=error.kind) from None

    def unload_adapter(self, name: str) -> None:
        with contextlib.suppress(PolicyError):  # It does not have the adapter, or it is down and loses it anyway.
            self._request(f"{'/v1' if self.is_vllm else ''}/unload_lora_adapter", {"lora_name": name})

    def load_model(self, weights: Weights, last_loaded: Weights | None) -> None:
        if not self.is_vllm:
            request = {"model_path": weights.folder, "weight_version": weights.label}
            with self._paused("/pause_generation", {"mode": "retract"}, "/continue_generation", _SGLANG_SETUP):
                self._request("/update_weights_from_disk", request, _SGLANG_SETUP)
            return
        with self._paused("/pause?mode=keep", {}, "/resume", _VLLM_SETUP):
            try:
                self._reload_vllm(weights.folder)
            except PolicyError as error:
                if error.status != 500:  # It has not tried the folder, or is still at it.
                    raise
                earlier = last_loaded, Weights(self.base.get("root") or weights.folder, UNLABELLED)
                outcome = self._restore_vllm([one for one in earlier if one and one.folder != weights.folder])
                raise PolicyError(f"{error}. {outcome}", url=self._url, status=500, kind=error.kind) from None
            self._label_vllm(weights.label)

    def _restore_vllm(self, earlier: list[Weights]) -> str:
        """vLLM drops its weights before it opens the folder, and would die at its next token. SGLang rolls back."""
        for weights in earlier:
            with contextlib.suppress(PolicyError):
                self._reload_vllm(weights.folder)
                self._label_vllm(weights.label)
                return f"It has gone back to the weights {weights.label!r}"
        return "No earlier weights could be loaded either, so vLLM has none: restart it"

    def _reload_vllm(self, folder: str) -> None:
        self._request("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": folder}}, _VLLM_SETUP)

    def _label_vllm(self, label: str) -> None:
        """Name the weights that it has just loaded, and drop what others have cached."""
        self._request("/update_weight_version", {"new_version": label}, _VLLM_SETUP)
        self._request("/reset_prefix_cache?reset_running_requests=true", {}, _VLLM_SETUP)

    @contextlib.contextmanager
    def _paused(self, pause: str, options: dict[str, Any], resume: str, setup: str) -> Iterator[None]:
        try:
            self._request(pause, options, setup)  # If only its reply is lost, the server has paused all the same.
            yield
        except BaseException:
            with contextlib.suppress(GraphJinError):
                self._request(resume, {}, setup)
            raise
        self._request(resume, {}, setup)

    def _request(self, path: str, body: dict[str, Any] | None, setup: str = "") -> dict[str, Any]:
        """POST the body, or GET without one. `setup` says what the server must be started with to take the request."""
        # Each request has a new connection, because vLLM closes one unannounced after it has answered with a 500.
        transport, method = Transport(self._address), "GET" if body is None else "POST"
        try:
            sent = None if body is None else strict_json.dumps(body)
            reply = transport.request(method, path, sent, timeout=self._timeout)
        except GraphJinError as error:
            raise self._error(str(error), kind=FailureKind.POLICY_UNAVAILABLE) from None
        answer = answer if isinstance(answer := decoded(reply), dict) else {}
        said = f"it answered {method} {path} with {reply.status} {transport.excerpt(reply.body)}"
        if setup and reply.status in (401, 403, 404, 405):
            raise self._error(f"{said}; {setup}. {_ROUTER}", reply.status)
        if method == "GET" and reply.status >= 429:  # Below that, a proxy hides the route, and the answer is empty.
            raise self._error(said, reply.status, FailureKind.POLICY_UNAVAILABLE)
        if method == "POST" and (reply.status != 200 or answer.get("success") is False):
            raise self._error(said, reply.status)
        return answer

    def _error(self, cause: str, status: int | None = None, kind: FailureKind = _REFUSED) -> PolicyError:
        return PolicyError(f"cannot {self._job} {self._url}: {cause}", url=self._url, status=status, kind=kind)


def on_each(workers: Sequence[Worker], action: Callable[[Worker], None]) -> None:
    with ThreadPoolExecutor(len(workers)) as threads:  # It waits on Ctrl-C too, so that each worker is resumed.
        for done in [threads.submit(action, worker) for worker in workers]:
            done.result()


class Adapter:
    """One version of a LoRA adapter, under a name of its own.

    A server that has evicted it to make room for another reads its folder again, whatever that holds by then.
    """

    def __init__(self, weights: Weights, workers: Sequence[Worker]) -> None:
        self._folder, self._label = weights
        self._workers, self._files = workers, self._files_now()
        self.name = f"graphjin-{secrets.token_hex(8)}"
        self.model = self.name if workers[0].is_vllm else f"{workers[0].base.get('id')}:{self.name}"  # For requests.
        self.may_be_evicted = False  # It has shared a server with another of our adapters.

    def load(self) -> None:
        on_each(self._workers, lambda worker: worker.load_adapter(self.name, self._folder))
        if self._files_now() != self._files:
            raise refusal(self._folder, "it is still being written")

    def unload(self) -> None:
        for worker in self._workers:
            worker.unload_adapter(self.name)

    def give_back(self) -> NoReturn:
        """Load it where it was lost, and raise the fault that has the call made again."""
        lost = f"the model's server had lost the adapter {self._label!r:.40}, probably in a restart"
        if self._files_now() != self._files:
            raise refusal(self._folder, f"{lost}, and the folder has changed since. Call `load_weights` again")
        self.may_be_evicted = True
        self.load()
        raise PolicyError(f"{lost}, and has been given it back")

    def labelled(self, completion: Completion, model: str) -> Completion:
        """The completion under this version's label. It is a fault if other weights may have sampled it."""
        if completion.model and self.name not in completion.model:  # vLLM can be set to answer to any name.
            self.give_back()
        is_overwritten = self._files_now() - self._files  # A file that is gone cannot be mistaken for another.
        if is_overwritten and (self.may_be_evicted or any(one.adapters() != [self.name] for one in self._workers)):
            raise PolicyError(f"{self._folder} was overwritten while {self._label!r:.40} was in use. {_KEEP_FOLDERS}")
        spans = [{"version": self._label, "start": 0, "end": completion.completion_tokens}]
        return dataclasses.replace(completion, weight_versions=spans, model=model)

    def _files_now(self) -> set[tuple[str, int, int]]:
        files = set()
        with contextlib.suppress(FileNotFoundError):
            for file in pathlib.Path(self._folder).glob("adapter_*"):
                files.add((file.name, (status := file.stat()).st_size, status.st_mtime_ns))
        return files


def refusal(folder: str, cause: str) -> PolicyError:
    return PolicyError(f"cannot load weights from {folder}: {cause}", kind=_REFUSED)
