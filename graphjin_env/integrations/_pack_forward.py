"""One forward pass of a `transformers` model over a pack.

Tokens meet in attention, which gets the tree's mask, and in recurrent or convolutional mixers, which walk the tree.
The tree reaches a mixer among its arguments, so it is still there when checkpointing computes a layer again.
What is wrapped here stays wrapped, and does nothing in a call without a tree, such as another thread's `generate`.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint
from transformers import DynamicCache, PreTrainedModel, masking_utils

_thread = threading.local()


class Tree:
    """A pack on the device of `inner`, which is the model without its wrappers. Its targets are scored in `slices`."""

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
        builders, attention = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS, self.config._attn_implementation
        builders[attention] = _wrapped(builders[attention], _mask)
        for module in self.inner.modules():
            if isinstance(module, PreTrainedModel):
                module.forward = _wrapped(module.forward, _head_in_slices if module is self.inner else _body_once)
        for mixer in (mixers := mixers_of(self.inner)):
            mixer.forward = _wrapped(mixer.forward, _walk)
        no_padding = torch.ones_like(self.ids, dtype=torch.bool)[None]  # Without it, positions would part the sequence.
        mask = self._masks_by_kind_of_layer(no_padding) if mixers else no_padding
        return model(input_ids=self.ids[None], attention_mask=mask, use_cache=False, prefix_tree=self)

    def _masks_by_kind_of_layer(self, no_padding: torch.Tensor) -> dict[str, Any]:
        """A mixer gets the tree in place of its mask."""
        inputs = self.config, no_padding.new_empty(1, len(self.ids), 0, dtype=self.inner.dtype), no_padding, None
        with self.masking():
            masks = {"full_attention": masking_utils.create_causal_mask(*inputs)}
            if getattr(self.config, "sliding_window", None):
                masks["sliding_attention"] = masking_utils.create_sliding_window_causal_mask(*inputs)
        return masks | {"linear_attention": self, "conv": self}

    @contextlib.contextmanager
    def masking(self) -> Iterator[None]:
        """The masks that transformers builds on this thread are this tree's."""
        _thread.tree = self
        try:
            yield
        finally:
            _thread.tree = None


def mixers_of(model: PreTrainedModel) -> list[torch.nn.Module]:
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
        with tree.masking():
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
    if (tree := getattr(_thread, "tree", None)) is None:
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
    if not isinstance(tree := kwargs.get("attention_mask"), Tree):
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
