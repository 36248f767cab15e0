"""Having vLLM or SGLang load new weights, while it keeps the calls that are in flight."""

from __future__ import annotations

import fnmatch
import json
import os
import pathlib
import re
from collections.abc import Sequence

from .._core.policies.openai import OpenAIPolicy, loaded_weights, root_address
from .._core.policies.worker import Weights, Worker, refusal
from .._core.storage.jsonl import Path
from ..errors import InvalidRequest

_ADAPTER_CONFIG = "adapter_config.json"
_WHOLE_MODEL = re.compile(r"(pytorch_)?model.*\.(safetensors|bin)")
_SHARD = re.compile(r"(?P<stem>.+)-\d{5}-of-(?P<count>\d{5})\.(?P<suffix>safetensors|bin)")
# With any of these, PEFT computes more than a plain LoRA. vLLM follows or refuses each, and SGLang reads none.
_IGNORED_BY_SGLANG = (
    "use_rslora",
    "alpha_pattern",
    "rank_pattern",
    "modules_to_save",
    "trainable_token_indices",
    "bias",
    "lora_bias",
    "layer_replication",
    "alora_invocation_tokens",
    "use_bdlora",
    "use_qalora",
)
_CHANGES_THE_BASE_MODEL = ("pissa", "olora", "corda", "loftq")  # The values of `init_lora_weights` that do.


def load_weights(policy: OpenAIPolicy, folder: Path, version: object, *, servers: Sequence[str] | None = None) -> None:
    """Have the policy's vLLM or SGLang server load the LoRA adapter or model in `folder`, labelled `str(version)`.

    Calls in flight finish on their adapter. For a whole model they are paused, and go on under the new weights.
    `servers` are the workers' own URLs, if the policy talks to a router. Each must see `folder` at the same path.
    A load that fails raises a PolicyError, and leaves no server paused. A server may read a folder again, so keep it
    until the next load has returned, and an adapter's until its calls have ended too.
    """
    if not isinstance(policy, OpenAIPolicy):
        raise InvalidRequest(f"load_weights takes an OpenAIPolicy, not {type(policy).__name__}")
    weights = Weights(os.path.abspath(folder), str(version))
    urls: Sequence[str | None] = [servers] if isinstance(servers, str | None) else list(servers)
    if not urls:
        raise InvalidRequest("servers is empty: give each worker's URL, or leave it out")
    names = set(os.listdir(weights.folder)) if os.path.isdir(weights.folder) else set()
    _require_every_file(weights.folder, names)
    workers = [Worker(root_address(policy, url)).recognised() for url in urls]  # All of them, before any changes.
    if not all(worker.is_vllm for worker in workers):
        _require_what_sglang_can_load(weights.folder, names)
    if _ADAPTER_CONFIG in names:
        loaded_weights(policy).load_adapter(weights, workers)
    else:
        loaded_weights(policy).load_model(weights, workers)


def _require_what_sglang_can_load(folder: str, names: set[str]) -> None:
    """In each of these cases it could report success, and sample from other weights than those in the folder."""
    if not os.path.isdir(folder):
        raise refusal(folder, "there is no such folder here. SGLang and this process must both see it at that path")
    if _ADAPTER_CONFIG not in names:
        return
    try:
        config = dict(json.loads(pathlib.Path(folder, _ADAPTER_CONFIG).read_bytes()))
    except (TypeError, ValueError):
        raise refusal(folder, f"its {_ADAPTER_CONFIG} is not a whole JSON object") from None
    ignored = [name for name in _IGNORED_BY_SGLANG if config.get(name) and config[name] != "none"]
    if str(config.get("init_lora_weights")).lower().startswith(_CHANGES_THE_BASE_MODEL):
        ignored.append("init_lora_weights")
    if ignored:
        raise refusal(
            folder, f"SGLang ignores {', '.join(ignored)}, and would not sample from the model that you train"
        )


def _require_every_file(folder: str, names: set[str]) -> None:
    """Neither server checks that a folder is whole. One that only the server can see cannot be checked here either."""
    needed = set()
    if _ADAPTER_CONFIG in names or fnmatch.filter(names, "adapter_model.*"):
        if any(map(_WHOLE_MODEL.fullmatch, names)):
            raise refusal(folder, "it holds both an adapter and a whole model. Give each its own folder")
        needed = {_ADAPTER_CONFIG, f"adapter_model.{'bin' if 'adapter_model.bin' in names else 'safetensors'}"}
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
        raise refusal(folder, f"it lacks {', '.join(missing[:3])}. Wait until it is saved in full")
