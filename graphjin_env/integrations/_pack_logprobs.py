"""One forward pass of a `transformers` model over a pack.

Tokens meet in attention, which gets the tree's mask, and in recurrent or convolutional mixers, which walk the tree.
The tree reaches a module among its arguments, so it is still there when checkpointing computes a layer again.
What is wrapped here stays wrapped, and does nothing in a call without a tree, such as another thread's `generate`.
"""

from __future__ import annotations

import copy
import functools
import inspect
import random
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from transformers import DynamicCache, PreTrainedModel, integrations, masking_utils

from .. import InvalidRequest
from ..training import pack as pack_rows

_LOGITS_AT_ONCE = 2**25  # 128 MiB in float32.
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
    return _Tree(inner, pack, temperature, slices).logprobs(model)


class _Tree:
    def __init__(self, inner: PreTrainedModel, pack: Mapping[str, Any], temperature: float | None, slices: int) -> None:
        self.inner, self.config, self.slices = inner, inner.config.get_text_config(), slices
        self.ids, self.positions, self.ends, self.sources, self.targets = (
            torch.tensor(pack[key], dtype=torch.long, device=inner.device)
            for key in ("input_ids", "position_ids", "ends", "sources", "targets")
        )
        sampled_at = pack.get("temperatures", 1.0) if temperature is None else temperature
        self.temperatures = torch.as_tensor(sampled_at, device=inner.device).float().expand(len(self.targets))
        self.run_ends, self.run_lengths = (one.tolist() for one in self.ends.unique_consecutive(return_counts=True))

    def logprobs(self, model: torch.nn.Module) -> torch.Tensor:
        with torch.inference_mode(False):  # Every view of this tensor leads back to it, and so `_mask` finds the tree.
            ones: Any = torch.ones_like(self.ids, dtype=torch.bool)
        ones.prefix_tree, mask = self, ones[None]
        builders, attention = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS, self.config._attn_implementation
        builders[attention] = _wrapped(builders[attention], _mask)
        for module in self.inner.modules():
            if isinstance(module, PreTrainedModel):
                module.forward = _wrapped(module.forward, _head_in_slices if module is self.inner else _body_once)
        for mixer in (mixers := _mixers(self.inner)):
            mixer.forward = _wrapped(mixer.forward, _walk)
        if mixers:  # They get the tree in place of their mask.
            inputs = self.config, ones.new_empty(1, len(ones), 0, dtype=self.inner.dtype), mask, None
            mask = {"full_attention": masking_utils.create_causal_mask(*inputs), "linear_attention": self, "conv": self}
            if getattr(self.config, "sliding_window", None):
                mask["sliding_attention"] = masking_utils.create_sliding_window_causal_mask(*inputs)
        return model(input_ids=self.ids[None], attention_mask=mask, use_cache=False, prefix_tree=self)


def _mixers(model: PreTrainedModel) -> list[torch.nn.Module]:
    """The modules with a convolution and a cache. The recurrent mixers of transformers begin with a convolution too."""
    found = [one for one in model.modules() if any(isinstance(child, torch.nn.Conv1d) for child in one.children())]
    return [one for one in found if any("cache" in name for name in inspect.signature(one.forward).parameters)]


def _wrapped(function: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    is_wrapped = getattr(function, "func", None) is wrapper
    return function if is_wrapped else functools.update_wrapper(functools.partial(wrapper, function), function)


def _head_in_slices(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call the model for one slice of the targets at a time. So it scales or caps its logits in its own way."""
    if (tree := kwargs.pop("prefix_tree", None)) is None:
        return forward(*args, **kwargs)
    kwargs |= {"position_ids": tree.positions[None], "output_router_logits": False, "body_output": []}

    def logprobs(sources: torch.Tensor, targets: torch.Tensor, temperatures: torch.Tensor) -> torch.Tensor:
        logits = forward(*args, **kwargs, logits_to_keep=sources).logits[0].to(targets.device)
        return -torch.nn.functional.cross_entropy(logits.float() / temperatures[:, None], targets, reduction="none")

    columns = (column.tensor_split(tree.slices) for column in (tree.sources, tree.targets, tree.temperatures))
    first, *others = zip(*columns, strict=True)  # The others' logits are dropped, and computed again for the gradient.
    return torch.cat([logprobs(*first), *(checkpoint(logprobs, *one, use_reentrant=False) for one in others)])


def _body_once(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The layers under the head run for the first slice. The others get that output."""
    if not (output := kwargs.pop("body_output", [])):
        output.append(forward(*args, **kwargs))
    return output[0]


def _mask(build: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The model's own rule, such as a sliding window, applied to positions, and among a token's ancestors only."""
    ones = getattr(kwargs.get("attention_mask"), "_base", None)
    if (tree := getattr(ones, "prefix_tree", None)) is None:
        return build(*args, **kwargs)
    size, device = len(tree.ids), tree.ids.device
    index = torch.arange(size, device=device)
    attends = (index <= index[:, None]) & (index[:, None] < tree.ends)
    attends &= kwargs["mask_function"](0, 0, tree.positions[:, None], tree.positions)
    # In another dtype, or with rows that are not a multiple of 8 apart on CUDA, every layer would keep a copy.
    dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else kwargs["dtype"]
    mask = torch.full((1, 1, size, size + -size % 8), -torch.inf, dtype=dtype, device=device)
    return mask[..., :size].masked_fill_(attends, 0)


def _walk(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Give a mixer each unbranched run of tokens in turn, with a copy of the state that the run's parent left."""
    if not isinstance(tree := kwargs.get("attention_mask"), _Tree):
        return forward(*args, **kwargs)
    hidden, empty = args[0] if args else kwargs.pop("hidden_states"), DynamicCache(config=tree.config)
    empty.layers = [next(layer for layer in empty.layers if hasattr(layer, "conv_states"))] * len(empty.layers)
    path, outputs, start = [(len(tree.ids), empty, hidden[:, :0])], [], 0  # An end, a state, and tokens not yet in it.
    for end, run in zip(tree.run_ends, hidden.split(tree.run_lengths, dim=1), strict=True):
        path = [ancestor for ancestor in path if start < ancestor[0]]
        _, before, waiting = path[-1]
        states = *before.layers[0].conv_states.values(), *before.layers[0].recurrent_states.values()
        cache = copy.deepcopy(before, {id(state): state.clone() for state in states if state is not None})
        layer = cache.layers[0]  # It must not overwrite the recurrent state, which the gradient needs.
        layer.is_recurrent_states_initialized = dict.fromkeys(layer.recurrent_states, False)
        # One token would go to the kernels for decoding, which have no gradient. It is doubled, and its state dropped.
        tokens = torch.cat([waiting, run], dim=1)
        is_single = tokens.shape[1] == 1
        output = forward(tokens.repeat(1, 1 + is_single, 1), **kwargs | {"cache": cache, "attention_mask": None})
        outputs.append(output[:, waiting.shape[1] : tokens.shape[1]])
        path.append((end, before, tokens) if is_single else (end, cache, tokens[:, :0]))
        start += run.shape[1]
    return torch.cat(outputs, dim=1)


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
    if any(hasattr(mixer, "use_associative_scan") or not hasattr(mixer, "layer_idx") for mixer in _mixers(model)):
        return f"its recurrent layers cannot start a run of tokens from a cached state. {_USE_ROWS}"
    if any(getattr(adapter, "alora_invocation_tokens", None) for adapter in getattr(model, "peft_config", {}).values()):
        return f"its activated LoRA starts at one place in a sequence. {_USE_ROWS}"
    if not any("position_ids" in inspect.signature(part.forward).parameters for part in (model, model.get_decoder())):
        return f"it takes no position_ids. {_USE_ROWS}"
    for path, module in model.named_modules():
        for name, rate in vars(module).items() if module.training else ():
            if isinstance(rate, float) and rate > 0 and re.search(r"^p$|dropout|jitter|layerdrop", name):
                return f"{path}.{name} is {rate}, and the sampler had no such noise. Set it to 0, or call model.eval()"
    lengths = [pack["position_ids"][source] + 1 for source in pack["sources"]] or [1]
    if rope_changes(model, min(lengths), max(lengths) + 1):
        return f"with longrope or dynamic rope, a row of {max(lengths) + 1} tokens rescales what is shorter"
    return None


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
            gap = (_Tree(inner, trial, None, 2).logprobs(local).view(-1, 2)[1:] - expected).abs().mean()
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
