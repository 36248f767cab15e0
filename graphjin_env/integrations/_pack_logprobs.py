"""The logprobs of a pack from a `transformers` model, or the reason why they would not be those of its rows."""

from __future__ import annotations

import functools
import inspect
import random
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from transformers import PreTrainedModel, integrations

from .. import InvalidRequest
from ..training import pack as pack_rows
from ._pack_forward import Tree, mixers_of

_LOGITS_AT_ONCE = 25_000_000  # 100 MB in float32. A model that caps its logits holds about eight such tensors.
_KNOWN_LAYER = re.compile(r"(full|sliding|linear)_attention|conv|hybrid(_sliding)?|mlp|moe")
_USE_ROWS = "Train it on `token_arrays(rows)`"


def pack_logprobs(model: torch.nn.Module, pack: Mapping[str, Any], *, temperature: float | None = None) -> torch.Tensor:
    """The logprob of each of the pack's targets, in float32 and with its gradient, as the separate rows would give it.

    `model` is a causal language model, which may be wrapped, as by PEFT or `DistributedDataParallel`. One for which a
    tree would give other numbers is refused. `temperature` takes the place of those that the rows were sampled at.
    """
    if temperature is not None and not temperature > 0:
        raise InvalidRequest(f"temperature must be positive, not {temperature!r}")
    inner = next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)
    if inner is None:
        raise InvalidRequest(f"pack_logprobs takes a transformers model, and this {type(model).__name__} holds none")
    sizes = torch.tensor([len(pack["input_ids"]), len(pack["targets"])], device=inner.device)
    if integrations.is_deepspeed_zero3_enabled() or any(map(integrations.is_fsdp_managed_module, model.modules())):
        torch.distributed.all_reduce(sizes, torch.distributed.ReduceOp.MAX)  # Shards need equal calls on all ranks.
    tokens, targets = sizes.tolist()
    if reason := _why_it_is_wrong(inner, pack) or _why_a_trial_fails(model, inner, tokens):
        raise InvalidRequest(f"{type(inner).__name__} cannot train on packs: {reason}")
    slices = 1 + targets * inner.config.get_text_config().vocab_size // _LOGITS_AT_ONCE
    return Tree(inner, pack, temperature, slices).logprobs(model)


def rope_changes(model: PreTrainedModel, shortest: int, longest: int) -> bool:
    """Whether calls of these lengths turn one position differently. Longrope changes once, and dynamic rope goes on."""
    config = model.config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    return any(
        (one.get("rope_type") == "longrope" and shortest <= one["original_max_position_embeddings"] < longest)
        or (one.get("rope_type") == "dynamic" and longest > config.max_position_embeddings)
        for one in (rope, *(of_a_layer for of_a_layer in rope.values() if isinstance(of_a_layer, dict)))
    )


def _why_it_is_wrong(model: PreTrainedModel, pack: Mapping[str, Any]) -> str | None:
    """What a trial could miss, because it shows only in long rows, or is as small as the rounding in 16 bits."""
    config = model.config.get_text_config()
    if config._attn_implementation not in ("sdpa", "eager"):
        return f'{config._attn_implementation} does not take the tree\'s mask. Load it with attn_implementation="sdpa"'
    if others := {kind for kind in getattr(config, "layer_types", None) or () if not _KNOWN_LAYER.fullmatch(kind)}:
        return f"it has {' and '.join(sorted(others))} layers. {_USE_ROWS}"
    for mixer in mixers_of(model):
        if hasattr(mixer, "use_associative_scan") or not hasattr(mixer, "layer_idx"):  # As in the first Mamba.
            return f"its {type(mixer).__name__} cannot start a run of tokens from a cached state. {_USE_ROWS}"
        if not _takes(mixer, "attention_mask"):
            return f"its {type(mixer).__name__} takes no attention_mask, and so no tree. {_USE_ROWS}"
    if any(getattr(adapter, "alora_invocation_tokens", None) for adapter in getattr(model, "peft_config", {}).values()):
        return f"its activated LoRA starts at one place in a sequence. {_USE_ROWS}"
    if not _takes(model, "position_ids") and not _takes(model.get_decoder(), "position_ids"):
        return f"it takes no position_ids. {_USE_ROWS}"
    for path, module in model.named_modules():
        for name, rate in vars(module).items() if module.training else ():
            if isinstance(rate, float) and rate > 0 and re.search(r"^p$|dropout|jitter|layerdrop", name):
                return f"{path}.{name} is {rate}, and the sampler had no such noise. Set it to 0, or call model.eval()"
    lengths = [pack["position_ids"][source] + 1 for source in pack["sources"]] or [1]
    if rope_changes(model, min(lengths), max(lengths) + 1):
        return f"a row of {max(lengths) + 1} tokens makes its longrope or dynamic rope rescale. Keep rows shorter"
    return None


def _takes(module: torch.nn.Module, argument: str) -> bool:
    return argument in inspect.signature(module.forward).parameters


def _why_a_trial_fails(model: torch.nn.Module, inner: PreTrainedModel, size: int) -> str | None:
    """Compare short rows with their tree, in which a branch of `size` tokens parts them from their shared start."""
    tried = vars(inner).setdefault("largest_tree_tried", {})
    if size <= tried.get(inner.training, 0):
        return None
    draw = functools.partial(random.Random(0).choices, range(1, min(inner.config.get_text_config().vocab_size, 1000)))
    start, last, targets = draw(k=4), draw(k=1), draw(k=2)
    prompts = [start + [0] * max(size, 64), *sorted(start + draw(k=4) + last for _ in range(8))]
    rows = [{"prompt_token_ids": prompt, "token_ids": targets, "logprobs": None, "advantage": 0} for prompt in prompts]
    [trial] = pack_rows(rows, max_tokens=size + 200)
    trial["position_ids"] = [min(position, 10) for position in trial["position_ids"]]  # A model may have few.
    ids, device = torch.tensor([prompt + targets for prompt in prompts[1:]], device=inner.device), inner.device.type
    local = next((module.module for module in model.modules() if isinstance(module, DistributedDataParallel)), model)
    with torch.no_grad(), torch.autocast(device, enabled=torch.is_autocast_enabled(device), cache_enabled=False):
        logits = local(input_ids=ids, use_cache=False).logits.to(ids.device)
        expected = logits.float().log_softmax(-1)[:, [-3, -2], targets]
        try:
            gap = (Tree(inner, trial, None, 2).logprobs(local).view(-1, 2)[1:] - expected).abs().mean()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return f"a trial on a tree failed with {error!r:.200}. {_USE_ROWS}"
    is_coarse = torch.is_autocast_enabled(device) or any(one.element_size() < 4 for one in inner.parameters())
    share = 0.25 if is_coarse else 0.001 if device == "cpu" else 0.1  # A GPU may round float32 to 10 bits.
    if gap > share * (expected - expected.roll(1, 0)).abs().mean() + 1e-5:  # Of what another prompt would change.
        return f"its layers do not go by the tree's mask and positions: a trial was off by {gap:.2g}. {_USE_ROWS}"
    tried[inner.training] = size
    return None
