"""A pack gives what its separate rows give, or the model is refused. benchmarks/architectures.py tries every one."""

import copy
import pickle
import threading

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from benchmarks.architectures import (
    distance,
    gradient_of_packs,
    gradient_of_rows,
    row_logprobs,
    rows,
    take_gradient,
    tiny,
    verdict,
)
from graphjin_env import InvalidRequest
from graphjin_env.integrations import _pack_logprobs
from graphjin_env.integrations.transformers import pack_logprobs
from graphjin_env.training import pack

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOWS = ["mistral", "gemma3_text", "gpt_oss"]
HYBRIDS = ["qwen3_5_text", "lfm2", "nemotron_h", "falcon_h1"]
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "factor": 2.0}
DYNAMIC = {"rope_type": "dynamic", "factor": 4.0}


@pytest.fixture
def small_slices(monkeypatch):
    monkeypatch.setattr(_pack_logprobs, "_LOGITS_AT_ONCE", 2000)


def gradient_error(model, batch=None, **options):
    """How far the packs' gradient is from the rows', as a share of its length."""
    batch = batch or rows()
    return distance(gradient_of_packs(model, pack(batch, **options)), gradient_of_rows(model, batch))


def logprobs_of_rows(model, batch, tree):
    return torch.cat([row_logprobs(model, batch[number]) for number in dict.fromkeys(tree["rows"])])


def with_lora(model, **options):
    return get_peft_model(model, LoraConfig(**{"target_modules": "all-linear", "init_lora_weights": False} | options))


def with_longrope(limit):
    return tiny("llama", rope_parameters=LONGROPE | {"original_max_position_embeddings": limit})


@pytest.mark.parametrize("options", [{}, {"max_tokens": 96, "ranks": 4}])
def test_smollm_gets_the_gradient_of_the_separate_rows(options):
    model = AutoModelForCausalLM.from_pretrained(SMOLLM, num_hidden_layers=4, dtype=torch.float32)
    assert gradient_error(model, **options) < 1e-5


def test_the_rounding_of_a_whole_trained_model_in_bfloat16_is_not_taken_for_a_fault():
    model, [tree] = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.bfloat16), pack(rows()[:2])
    with torch.no_grad():
        assert (pack_logprobs(model, tree) - logprobs_of_rows(model, rows(), tree)).abs().mean() < 0.3


@pytest.mark.parametrize("kind", ["llama", "qwen3", "phi3", "gpt2", "opt", "bert-generation", *WINDOWS, *HYBRIDS])
@pytest.mark.parametrize("window", [8, 48])
def test_other_models_get_it_too(kind, window, small_slices):
    name, why = verdict(kind, window)
    assert name == "right", why


@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "qwen3_5_text"])
def test_it_holds_with_eager_attention(kind):
    assert gradient_error(tiny(kind, attention="eager")) < 1e-5


@pytest.mark.parametrize("kind", ["qwen3_5_text", "lfm2"])
@pytest.mark.parametrize("seed", range(5))
def test_a_mixer_follows_trees_of_every_shape(kind, seed):
    """With two different tokens, there are runs of one token, one after another and at the root."""
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(1, 5, (12, 2), generator=generator).tolist()
    pairs = [[torch.randint(1, 3, (length,), generator=generator).tolist() for length in pair] for pair in lengths]
    batch = [{"prompt_token_ids": one, "token_ids": other, "logprobs": None, "advantage": 1.0} for one, other in pairs]
    assert gradient_error(tiny(kind), batch) < 1e-5


def test_a_mixer_never_gets_one_token_alone():
    model, lengths = tiny("qwen3_5_text"), []
    projection = model.model.layers[0].linear_attn.in_proj_qkv
    projection.register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1]))
    pack_logprobs(model, pack(rows())[0])
    assert min(lengths) == 2


@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "gpt_oss", "qwen3_5_text", "lfm2"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_it_holds_with_lora_and_checkpointing(kind, reentrant, small_slices):
    model = tiny(kind)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert gradient_error(with_lora(model, task_type="CAUSAL_LM").train()) < 1e-5


def test_checkpointing_computes_each_pack_again_with_its_own_tree(small_slices):
    model = tiny("qwen3_5_text").train()
    model.gradient_checkpointing_enable()
    packs = pack(rows(), ranks=3)
    losses = [(torch.tensor(tree["advantages"]) * pack_logprobs(model, tree)).sum() for tree in packs]
    row_logprobs(model, rows()[0])
    sum(losses).backward()
    assert distance(take_gradient(model), gradient_of_rows(model, rows())) < 1e-5


@pytest.mark.parametrize("kind", ["gemma3_text", "qwen3_5_text"])
def test_each_token_passes_the_layers_once(kind, small_slices):
    model, [tree], lengths = tiny(kind), pack(rows()), []
    pack_logprobs(model, tree)  # The trial is behind it.
    model.model.layers[0].mlp.register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1]))
    pack_logprobs(model, tree).sum().backward()
    assert lengths == [len(tree["input_ids"])]


@pytest.mark.parametrize("kind", ["gemma3_text", "qwen3_5_text"])
def test_another_threads_call_in_the_middle_of_a_pack_is_left_alone(kind):
    model, [tree], found = tiny(kind), pack(rows()), []
    options = {"input_ids": torch.tensor([[5, 6, 7] * 4]), "max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    expected = model.generate(**options).tolist()
    pack_logprobs(model, tree)

    def generate_meanwhile(*_):
        hook.remove()
        thread = threading.Thread(target=lambda: found.append(model.generate(**options).tolist()))
        thread.start()
        thread.join()

    hook = model.model.layers[1].register_forward_pre_hook(generate_meanwhile)
    torch.testing.assert_close(pack_logprobs(model, tree), logprobs_of_rows(model, rows(), tree))
    assert found == [expected]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_a_model_that_has_had_a_pack_uses_its_own_weights(duplicate):
    model = tiny("lfm2")
    pack_logprobs(model, pack(rows())[0])
    other = duplicate(model)
    model.requires_grad_(False)
    assert gradient_error(other) < 1e-5


@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_it_holds_when_a_model_is_compiled_after_its_trial(kind):
    model = tiny(kind)
    pack_logprobs(model, pack(rows())[0])
    found = gradient_of_packs(torch.compile(model, backend="aot_eager"), pack(rows()))
    assert distance(found, gradient_of_rows(model, rows())) < 1e-5


def test_a_pack_that_fails_leaves_the_next_call_alone():
    model, [tree] = tiny("llama"), pack(rows())
    expected = row_logprobs(model, rows()[0])
    with pytest.raises(IndexError):
        pack_logprobs(model, tree | {"input_ids": [999] * len(tree["input_ids"])})
    torch.testing.assert_close(row_logprobs(model, rows()[0]), expected)


def test_it_holds_in_inference_mode():
    model, [tree] = tiny("gpt2"), pack(rows())
    with torch.inference_mode():
        torch.testing.assert_close(pack_logprobs(model, tree), logprobs_of_rows(model, rows(), tree))


@pytest.mark.parametrize("kind", ["llama", "qwen3_5_text"])
def test_under_autocast_every_parameter_gets_its_gradient(kind, small_slices):
    model, [tree] = tiny(kind), pack(rows())
    with torch.autocast("cpu", torch.bfloat16):
        loss = (torch.tensor(tree["advantages"]) * pack_logprobs(model, tree)).sum()
    loss.backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    assert distance(take_gradient(model), gradient_of_rows(model, rows())) < 0.1


def test_the_rows_of_the_mask_are_a_multiple_of_8_apart():
    model, [tree], masks = tiny("llama"), pack([rows()[0] | {"token_ids": [1]}]), []
    attention = model.model.layers[0].self_attn
    attention.register_forward_pre_hook(lambda _, __, kwargs: masks.append(kwargs["attention_mask"]), with_kwargs=True)
    pack_logprobs(model, tree)
    assert masks[-1].shape[-1] % 8 != 0
    assert masks[-1].stride(-2) % 8 == 0


@pytest.mark.parametrize(
    "build",
    [
        lambda: tiny("gemma2", attention="eager", final_logit_softcapping=0.5),
        lambda: tiny("granite", logits_scaling=0.3),
        lambda: tiny("cohere", logit_scale=3.0),
        lambda: tiny("llama", tie_word_embeddings=True),
        lambda: with_lora(tiny("llama"), target_modules=["lm_head", "q_proj"]),
        lambda: with_lora(tiny("llama"), modules_to_save=["lm_head"]),
        lambda: tiny("qwen3_5_moe_text", output_router_logits=True),
    ],
    ids=["capped", "divided", "multiplied", "tied", "lora", "saved by PEFT", "router logits"],
)
def test_slices_keep_what_a_model_does_in_its_head(build, small_slices):
    assert gradient_error(build(), max_tokens=1000) < 1e-5


def test_what_is_kept_for_the_gradient_does_not_grow_with_targets_times_vocabulary():
    model, kept = tiny("llama", vocab_size=151_936, num_hidden_layers=1), []
    [tree] = pack([rows()[0] | {"token_ids": [first] * 250} for first in range(4)])
    with torch.autograd.graph.saved_tensors_hooks(
        lambda one: kept.append(one.numel()) or one.detach(), lambda one: one
    ):
        pack_logprobs(model, tree)
    assert sum(kept) < 1000 * 151_936 / 2


def test_each_row_is_scored_at_the_temperature_that_it_was_sampled_at(small_slices):
    batch = [row | {"temperature": [0.7, None, 0.0, 1.3][number % 4]} for number, row in enumerate(rows())]
    model, [tree] = tiny("llama"), pack(batch)
    torch.testing.assert_close(pack_logprobs(model, tree), logprobs_of_rows(model, batch, tree))


def test_a_given_temperature_takes_the_place_of_the_rows():
    model, [tree] = tiny("llama"), pack([row | {"temperature": 0.7} for row in rows()])
    expected = logprobs_of_rows(model, [row | {"temperature": 2} for row in rows()], tree)
    torch.testing.assert_close(pack_logprobs(model, tree, temperature=2), expected)


def test_a_pack_without_temperatures_is_scored_at_1():
    model, [tree] = tiny("llama"), pack(rows())
    del tree["temperatures"]
    torch.testing.assert_close(pack_logprobs(model, tree), logprobs_of_rows(model, rows(), tree))


@pytest.mark.parametrize("kind", ["llama", "qwen3_5_text"])
def test_a_pack_that_fills_up_the_count_gives_every_parameter_a_gradient_of_zero(kind):
    model = tiny(kind)
    pack_logprobs(model, pack([])[0]).sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    assert not take_gradient(model).any()


@pytest.mark.parametrize(
    "build",
    [
        lambda: with_longrope(100),
        lambda: with_longrope(50),
        lambda: tiny("llama", rope_parameters=DYNAMIC, max_position_embeddings=100),
    ],
    ids=["under longrope's limit", "prompts over it", "under dynamic rope's"],
)
def test_a_rope_that_scales_all_rows_alike_is_exact(build):
    assert gradient_error(build()) < 1e-5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("kind", "options", "reason"),
    [
        ("deepseek_v32", {}, "indexed_attention layers"),
        ("jamba", {}, "cannot start a run of tokens from a cached state"),
        ("recurrent_gemma", {}, "cannot start a run of tokens from a cached state"),
        ("inkling_text", {}, "takes no attention_mask"),
        ("rwkv", {}, "takes no position_ids"),
        ("bloom", {}, "takes no position_ids"),
        ("roberta", {}, "do not go by the tree's mask and positions"),
        ("minimax", {}, "do not go by the tree's mask and positions"),
        ("falcon", {"alibi": True}, "trial"),
        ("llama", {"is_causal": False}, "do not go by the tree's mask and positions"),
        ("llama", {"rope_parameters": LONGROPE | {"original_max_position_embeddings": 68}}, "longrope"),
        ("llama", {"rope_parameters": DYNAMIC, "max_position_embeddings": 68}, "dynamic rope"),
        ("llama", {"attention": "flex_attention"}, "flex_attention does not take the tree's mask"),
    ],
)
def test_a_model_for_which_a_tree_is_wrong_is_refused(kind, options, reason, dtype):
    with pytest.raises(InvalidRequest, match=f"cannot train on packs: .*{reason}"):
        pack_logprobs(tiny(kind, dtype=dtype, **options), pack(rows())[0])


def test_a_layer_that_mixes_tokens_in_a_way_of_its_own_is_refused():
    model = tiny("llama")
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output + output.cumsum(1) / 100)
    with pytest.raises(InvalidRequest, match="a trial was off"):
        pack_logprobs(model, pack(rows())[0])


def test_a_window_that_goes_by_the_index_is_refused_once_a_pack_is_large_enough_to_feel_it():
    model = tiny("gpt_neo", window=400)
    assert gradient_error(model) < 1e-5
    with pytest.raises(InvalidRequest, match="a trial was off"):
        pack_logprobs(model, pack([rows()[0] | {"token_ids": [first] * 100} for first in range(4)])[0])


def test_an_activated_lora_is_refused():
    model = with_lora(tiny("llama"), task_type="CAUSAL_LM", alora_invocation_tokens=[5, 6])
    with pytest.raises(InvalidRequest, match="activated LoRA"):
        pack_logprobs(model, pack(rows())[0])


@pytest.mark.parametrize(
    ("build", "name"),
    [
        (lambda: tiny("llama", attention_dropout=0.1), "self_attn.attention_dropout is 0.1"),
        (lambda: tiny("gpt2"), "drop.p is 0.1"),
        (lambda: tiny("mixtral", router_jitter_noise=0.1), "jitter_noise is 0.1"),
        (lambda: with_lora(tiny("llama"), lora_dropout=0.05, init_lora_weights=True), "lora_dropout.default.p is 0.05"),
    ],
)
def test_noise_is_refused_in_training_mode_only(build, name):
    model = build().eval()
    assert gradient_error(model) < 1e-5
    with pytest.raises(InvalidRequest, match=name):
        pack_logprobs(model.train(), pack(rows())[0])


def test_a_module_that_is_not_of_transformers_is_refused():
    with pytest.raises(InvalidRequest, match="takes a transformers model"):
        pack_logprobs(torch.nn.Linear(1, 1), pack(rows())[0])


def test_a_temperature_of_zero_is_refused():
    with pytest.raises(InvalidRequest, match="temperature must be positive"):
        pack_logprobs(tiny("llama"), pack(rows())[0], temperature=0)
