"""One forward pass of a `transformers` model over a pack."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from transformers import MODEL_FOR_MASKED_LM_MAPPING, PreTrainedModel

from .. import InvalidRequest


def pack_logprobs(model: torch.nn.Module, pack: Mapping[str, Any], *, temperature: float = 1.0) -> torch.Tensor:
    """The logprob of each of the pack's targets, in float32 and with its gradient, as the separate rows would give it.

    `model` is a causal language model, which may be wrapped, as by `DistributedDataParallel`. One for which a tree
    would give other numbers is refused. `temperature` is the one that the rows were sampled at.
    """
    if not temperature > 0:
        raise InvalidRequest(f"temperature must be positive, not {temperature!r}")
    inner = next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)
    if inner is None:
        raise InvalidRequest(f"pack_logprobs takes a transformers model, and this {type(model).__name__} holds none")
    if reason := _why_a_tree_is_wrong(inner):
        raise InvalidRequest(f"{type(inner).__name__} cannot train on packs: {reason}")

    ids, positions, ends, sources, targets = (
        torch.tensor(pack[key], dtype=torch.long, device=inner.device)
        for key in ("input_ids", "position_ids", "ends", "sources", "targets")
    )
    kept, source_in_kept = sources.unique(return_inverse=True)
    logits = model(
        input_ids=ids[None],
        position_ids=positions[None],
        attention_mask=_mask(ends, inner.dtype)[None, None],
        logits_to_keep=kept,
        use_cache=False,
    ).logits[0]
    logprobs: torch.Tensor = (logits.float() / temperature).log_softmax(dim=-1)
    return logprobs[source_in_kept, targets]


def _mask(ends: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """What is added to the attention scores. Eager attention would add a boolean mask too, and so hide nothing."""
    if torch.is_autocast_enabled(ends.device.type):  # Otherwise every layer would keep a converted copy.
        dtype = torch.get_autocast_dtype(ends.device.type)
    index = torch.arange(len(ends), device=ends.device)
    attends = (index <= index[:, None]) & (index[:, None] < ends)
    return torch.full_like(attends, -math.inf, dtype=dtype).masked_fill_(attends, 0)


def _why_a_tree_is_wrong(model: PreTrainedModel) -> str | None:
    """A tree is right if tokens meet only in attention, and attention goes by our mask and positions alone."""
    config = model.config.get_text_config()
    use_rows = "Train it on `token_arrays(rows)`"
    if other_layers := set(getattr(config, "layer_types", None) or ()) - {"full_attention"}:
        return f"it has {' and '.join(sorted(other_layers))} layers. {use_rows}"
    window = getattr(config, "sliding_window", None)
    if window and window < getattr(config, "max_position_embeddings", math.inf):
        return f"it has a sliding window of {window} tokens. {use_rows}"
    if (getattr(config, "rope_parameters", None) or {}).get("rope_type") == "longrope":
        return f"with longrope, the longest row would change the positions of the others. {use_rows}"
    if not model.is_backend_compatible() or type(config) in MODEL_FOR_MASKED_LM_MAPPING:
        return f"its layers are of a kind that may not go by the tree's mask and positions. {use_rows}"
    if config._attn_implementation not in ("sdpa", "eager"):
        return f'{config._attn_implementation} does not take the tree\'s mask. Load it with attn_implementation="sdpa"'
    return None
