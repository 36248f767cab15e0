"""A pack gives what its separate rows give, or the model is refused."""

import random

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from graphjin_env import InvalidRequest
from graphjin_env.integrations.transformers import pack_logprobs
from graphjin_env.training import pack

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [2.0] * 8}


def tiny(kind="llama", attention=None, **options):
    torch.manual_seed(0)
    common = {"vocab_size": 100, "pad_token_id": 0, "num_key_value_heads": 2, "initializer_range": 0.2}
    config = AutoConfig.for_model(kind, **SIZES | common | options)
    return AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()


def rows():
    """Three groups under one system prompt. Some completions begin alike, and the last row is another's next turn."""
    rng = random.Random(0)

    def tokens(count):
        return rng.choices(range(100), k=count)

    system, opening = tokens(30), tokens(2)
    prompts = [system + tokens(5) for _ in range(3)]
    pairs = [(prompt, opening[:shared] + tokens(rng.randint(1, 6))) for prompt in prompts for shared in (0, 1, 2, 2)]
    pairs.append(([*pairs[0][0], *pairs[0][1], *tokens(3)], tokens(4)))
    return [
        {"prompt_token_ids": prompt, "token_ids": sampled, "logprobs": None, "advantage": rng.gauss(0, 1)}
        for prompt, sampled in pairs
    ]


def row_logprobs(model, row, temperature=1.0):
    ids, count = torch.tensor(row["prompt_token_ids"] + row["token_ids"]), len(row["token_ids"])
    logits = model(ids[None], use_cache=False).logits[0, -count - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(count), ids[-count:]]


def take_gradient(model):
    gradient = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    model.zero_grad()
    return gradient


def gradient_error(model, **options):
    """How far the packs' gradient is from the rows', as a share of its length."""
    for row in rows():
        (row["advantage"] * row_logprobs(model, row)).sum().backward()
    expected = take_gradient(model)
    for tree in pack(rows(), **options):
        (torch.tensor(tree["advantages"]) * pack_logprobs(model, tree)).sum().backward()
    return ((take_gradient(model) - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("options", [{}, {"max_tokens": 64, "ranks": 4}])
def test_smollm_gets_the_gradient_of_the_separate_rows(options):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = AutoModelForCausalLM.from_pretrained(name, num_hidden_layers=4, dtype=torch.float32)
    assert gradient_error(model, **options) < 1e-5


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3", "phi3", "gpt2", "gpt_neox"])
def test_other_models_get_it_too(kind, attention):
    assert gradient_error(tiny(kind, attention)) < 1e-5


def test_it_holds_with_activation_checkpointing():
    model = tiny().train()
    model.activation_checkpointing_enable()
    assert gradient_error(model) < 1e-5


def test_a_window_as_long_as_the_context_is_no_window():
    assert gradient_error(tiny("mistral", sliding_window=512, max_position_embeddings=512)) < 1e-5


@pytest.mark.parametrize(("autocast", "tolerance"), [(False, 1e-4), (True, 0.3)])
def test_logprobs_come_in_the_order_of_the_targets_at_the_given_temperature(autocast, tolerance):
    model, [tree] = tiny(), pack(rows())
    expected = torch.cat([row_logprobs(model, rows()[number], 0.7) for number in dict.fromkeys(tree["rows"])])
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        logprobs = pack_logprobs(model, tree, temperature=0.7)
    torch.testing.assert_close(logprobs, expected, atol=tolerance, rtol=0)


def test_a_pack_that_fills_up_the_count_gives_every_parameter_a_gradient_of_zero():
    model = tiny()
    pack_logprobs(model, pack([])[0]).sum().backward()
    assert not take_gradient(model).any()


@pytest.mark.parametrize(
    ("kind", "options", "reason"),
    [
        ("mistral", {"sliding_window": 8}, "a sliding window of 8 tokens"),
        ("gemma2", {}, "sliding_attention layers"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "conv layers"),
        ("mamba", {}, "layers"),
        ("rwkv", {}, "may not go by the tree's mask"),
        ("bloom", {}, "may not go by the tree's mask"),
        ("roberta", {"is_decoder": True}, "may not go by the tree's mask"),
        ("phi3", {"rope_parameters": LONGROPE}, "longrope"),
        ("llama", {"attention": "flex_attention"}, "flex_attention does not take the tree's mask"),
    ],
)
def test_a_model_for_which_a_tree_is_wrong_is_refused(kind, options, reason):
    with pytest.raises(InvalidRequest, match=f"cannot train on packs: .*{reason}"):
        pack_logprobs(tiny(kind, **options), pack(rows())[0])


def test_a_module_that_is_not_of_transformers_is_refused():
    with pytest.raises(InvalidRequest, match="takes a transformers model"):
        pack_logprobs(torch.nn.Linear(1, 1), pack(rows())[0])


def test_a_temperature_of_zero_is_refused():
    with pytest.raises(InvalidRequest, match="temperature must be positive"):
        pack_logprobs(tiny(), pack(rows())[0], temperature=0)
