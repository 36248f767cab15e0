"""Every causal architecture of transformers, built tiny: its packs give the gradient of its rows, or it is refused.

pip install -r examples/requirements-train.txt
python -m benchmarks.architectures [MODEL_TYPE ...]
"""

from __future__ import annotations

import contextlib
import dataclasses
import random
import re
import sys
import warnings
from collections import defaultdict
from typing import Any

import huggingface_hub  # type: ignore[import-not-found]
import torch
import transformers
from transformers import CONFIG_MAPPING, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from graphjin_env import InvalidRequest
from graphjin_env.integrations.transformers import pack_logprobs
from graphjin_env.training import pack

from . import show

Rows = list[dict[str, Any]]

# A setting whose whole name matches gets the first such value, if its default is a whole number.
SIZES = {
    r".*vocab_size.*": 128,
    r"(pad|bos|eos|sep|decoder_start)_token_id": 0,
    r"num_(hidden_)?layers|n_layers?|(en|de)coder_layers": 4,
    r"hidden_size(_global)?|d_model|n_embd|dim|emb_dim|((in|out)put_)?embedding_size|word_embed_proj_dim": 32,
    r".*(intermediate|ffn|mlp|inner|dff).*(size|dim).*|dff|d_inner": 32,
    r"mamba_(n|num)_heads|n_mamba_heads": 4,
    r".*heads|n_head": 2,
    r"qk_(no|ro)pe_head_dim|rotary_dim": 8,
    r".*head_?dim|mamba_d_head|d_head|kv_channels|.*_rank|.*state_size|.*d_state|hidden_size_per_layer_input": 16,
    r"(mamba_)?chunk_size": 16,
    r".*n_groups?|topk_group|first_k_dense_replace|num_dense_layers|.*shared_experts": 1,
    r".*per_tok(en)?|moe_topk|moe_k|top_k_experts": 2,
    r".*experts|zero_expert_num": 4,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
}
LENGTHS = r".*window(_size)?|local_attention|attention_chunk_size|floor_scale|index_topk"
NEEDED = r"head_dim|num_key_value_heads|.*experts.*|n_group|topk_group"  # These get one although the default is None.
# What those rules get wrong. It only serves to build the models.
ROPE = {"rope_type": "default", "rope_theta": 10000.0}
INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 16}
SETTINGS: dict[str, dict[str, Any]] = {
    "blt": {"encoder_hash_byte_group_vocab": 128},
    "cohere_compass_text": {
        "rope_parameters": dict.fromkeys(["full_attention", "sliding_attention"], ROPE | {"mrope_section": [3, 3, 2]})
    },
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 10000.0, "clip_qkv": 8.0}},
    "dots3_note_audio_encoder": {"adapter_input_size": 32, "adapter_out_dim": 32},
    "dots3_note_text": {"per_layer_config": {}},
    "dots3_note_vision_encoder": {"per_layer_config": {}, "adapter_in_dim": 32, "adapter_out_dim": 32},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gemma4_text": {"global_head_dim": 16},
    "gemma4_unified_text": {"global_head_dim": 16},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "bamba": {"attn_layer_indices": [1, 3]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"head_dim": 24, "num_key_value_heads": 1},
    "qwen4_exp_text": INDEXER | {"indexer_compress_ratio": 4},
    "qwen4_moe_text": INDEXER,
    "qwen4_text": INDEXER,
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2, "local_attn_chunk_length": 128},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": ["linear_attention", "hybrid"] * 2},
    "zamba2": {"layers_block_type": ["linear_attention", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
}


def tiny_settings(kind: Any, window: int) -> dict[str, Any]:
    default, settings = kind(), dict[str, Any]()
    for field in dataclasses.fields(default):
        name, value = field.name, vars(default).get(field.name)
        size = next((size for names, size in SIZES.items() if re.fullmatch(names, name)), None)
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = {"model_type": value.model_type} | tiny_settings(type(value), window)
        elif re.fullmatch(LENGTHS, name) and (type(value) is int or name == "sliding_window"):
            settings[name] = window
        elif size is not None and (type(value) is int or (value is None and re.fullmatch(NEEDED, name))):
            settings[name] = size
        elif name in ("is_decoder", "use_sliding_window"):
            settings[name] = True
        elif name in ("initializer_range", "init_std"):
            settings[name] = 0.1
        elif name == "layer_types" and value:
            settings[name] = (list(dict.fromkeys(value)) * 4)[:4]
    return settings | SETTINGS.get(kind.model_type, {})


def tiny(
    model_type: str, window: int = 8, attention: str | None = None, dtype: Any = torch.float32, **settings: Any
) -> Any:
    """A model of four layers, among which is each kind that the architecture has by default."""
    kind = CONFIG_MAPPING[model_type]
    config = kind(**tiny_settings(kind, window) | settings)
    with torch.device("meta"):
        if (count := AutoModelForCausalLM.from_config(config).num_parameters()) > 50e6:
            raise ValueError(f"it still has {count:,} parameters")
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, attn_implementation=attention, dtype=dtype)
    for parameter in model.parameters():  # A weight of 0 would hide what its layer does.
        if not parameter.any():
            torch.nn.init.normal_(parameter, std=0.1)
    return model.eval()


def rows() -> Rows:
    """Three groups under one system prompt. Some completions begin alike, and the last row is another's next turn."""
    rng = random.Random(0)

    def tokens(count: int) -> list[int]:
        return rng.choices(range(1, 100), k=count)

    system, opening = tokens(60), tokens(2)
    prompts = [system + tokens(5) for _ in range(3)]
    pairs = [(prompt, opening[:shared] + tokens(rng.randint(1, 6))) for prompt in prompts for shared in (0, 1, 2, 2)]
    pairs.append(([*pairs[0][0], *pairs[0][1], *tokens(3)], tokens(4)))
    return [
        {"prompt_token_ids": prompt, "token_ids": sampled, "logprobs": None, "advantage": rng.gauss(0, 1)}
        for prompt, sampled in pairs
    ]


def row_logprobs(model: Any, row: dict[str, Any]) -> Any:
    ids, count = torch.tensor(row["prompt_token_ids"] + row["token_ids"]), len(row["token_ids"])
    logits = model(input_ids=ids[None], use_cache=False).logits[0, -count - 1 : -1]
    return (logits / (row.get("temperature") or 1)).log_softmax(-1)[range(count), ids[-count:]]


def take_gradient(model: Any) -> Any:
    gradients = [torch.zeros_like(one) if one.grad is None else one.grad for one in model.parameters()]
    model.zero_grad()
    return torch.cat([gradient.flatten() for gradient in gradients])


def gradient_of_rows(model: Any, rows: Rows) -> Any:
    for row in rows:
        (row["advantage"] * row_logprobs(model, row)).sum().backward()
    return take_gradient(model)


def gradient_of_packs(model: Any, packs: Rows) -> Any:
    for tree in packs:
        (torch.tensor(tree["advantages"]) * pack_logprobs(model, tree)).sum().backward()
    return take_gradient(model)


def distance(found: Any, expected: Any) -> float:
    return float((found - expected).norm() / expected.norm())


def verdict(model_type: str, window: int) -> tuple[str, str]:
    """What became of it, and why."""
    try:
        model = tiny(model_type, window)
        expected = gradient_of_rows(model, rows())
    except Exception as error:
        return "not built", repr(error)
    try:
        gap = distance(gradient_of_packs(model, pack(rows())), expected)
    except InvalidRequest as refusal:
        if is_accepted_in_bfloat16(model_type, window):
            return "wrong", f"it is refused in float32 alone: {refusal}"
        return "refused", str(refusal).partition(": ")[2]
    if not gap < 1e-5:
        return "wrong", f"its gradient is off by {gap:.1e}"
    if not is_accepted_in_bfloat16(model_type, window):
        return "wrong", "it is refused in bfloat16 alone"
    if model.supports_gradient_checkpointing:
        model.gradient_checkpointing_enable()
    with contextlib.suppress(InvalidRequest):  # It has dropout.
        if not (gap := distance(gradient_of_packs(model.train(), pack(rows())), expected)) < 1e-5:
            return "wrong", f"in training mode, its gradient is off by {gap:.1e}"
    return "right", f"{gap:.1e}"


def is_accepted_in_bfloat16(model_type: str, window: int) -> bool:
    try:
        with torch.no_grad():
            pack_logprobs(tiny(model_type, window, dtype=torch.bfloat16), pack(rows())[0])
    except (InvalidRequest, RuntimeError):  # Some models cannot run in it at all.
        return False
    return True


def main() -> bool:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    huggingface_hub.constants.HF_HUB_OFFLINE = True  # Some models look for kernels on the hub.
    torch.set_num_threads(1)
    found = defaultdict(list)
    for model_type in sys.argv[1:] or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        verdicts = [verdict(model_type, window) for window in (8, 48)]  # Only the second is longer than a trial's rows.
        name, why = max(verdicts, key=lambda one: ["right", "refused", "not built", "wrong"].index(one[0]))
        found[name].append(model_type)
        print(f"{model_type:28}{name:11}{why:.260}", flush=True)
    for name in "right", "refused", "not built":
        show(name, len(found[name]))
    return show("wrong", len(found["wrong"]), at_most=0)


if __name__ == "__main__":
    sys.exit(not main())
