import copy
import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import chat
from trl.chat_template_utils import gptoss_template
from trl_support import (
    BETTER,
    REFUSAL,
    WORSE,
    logprobs,
    prompt_ids,
    random_model,
    sandbox,
    tokenizer,
    undecided_model,
    watch_batches,
)

from graphjin_env import Completion, OpenAIPolicy, PolicyError, Runner, StepState, batched, training_rows
from graphjin_env.integrations.transformers import pack_logprobs, transformers_policy
from graphjin_env.training import pack

ROOT = Path(__file__).parents[3]
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "factor": 2.0}
ROPES = {
    "longrope": {"rope_parameters": LONGROPE | {"original_max_position_embeddings": 60}},
    "dynamic": {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 60},
}
THOUGHT = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant"


def state(text="Hello"):
    return StepState("step-1", observation={"stage": "executor", "messages": [{"role": "user", "content": text}]})


def play(policy, tasks=None, n=1):
    with sandbox() as box, Runner(box.url, policy) as runner:
        return [episode for group in runner.run(tasks or runner.tasks()[::30], n) for episode in group]


@pytest.mark.parametrize("temperature", [0, 0.7, 1.0])
def test_padded_batches_give_the_ids_and_logprobs_of_each_prompt_alone(temperature):
    model = random_model(initializer_range=0.3)
    sizes = watch_batches(model)
    episodes = play(transformers_policy(model, tokenizer(), max_new_tokens=5, temperature=temperature))
    assert max(sizes) > 1
    turns = [turn for episode in episodes for turn in episode.turns]
    assert len({turn.completion.prompt_tokens for turn in turns}) > 2
    for turn in turns:
        completion = turn.completion
        assert completion.prompt_token_ids == prompt_ids(turn.messages)
        assert (completion.completion_tokens, completion.finish_reason) == (5, "length")
        expected = logprobs(model, completion.prompt_token_ids, completion.token_ids, temperature or 1.0)
        assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-3)


@pytest.mark.parametrize(
    "options", [{"temperature": 0.7}, {"temperature": 0}, {"temperature": 0.7, "do_sample": False}]
)
def test_a_pack_gives_the_samplers_logprobs_by_default(options):
    model = random_model(initializer_range=0.3)
    with (
        sandbox() as box,
        Runner(box.url, transformers_policy(model, tokenizer(), max_new_tokens=5, **options)) as runner,
    ):
        [tree] = pack(training_rows(runner.run([REFUSAL], 2)))
    assert pack_logprobs(model, tree).tolist() == pytest.approx(tree["logprobs"], abs=1e-3)


@pytest.mark.parametrize("rope", ROPES)
@pytest.mark.parametrize("words", [1, 50])
def test_a_long_neighbour_or_predecessor_does_not_rescale_a_prompts_rope(rope, words):
    def policy():
        model = random_model(initializer_range=0.3, **ROPES[rope])
        return transformers_policy(model, tokenizer(), max_new_tokens=3, temperature=0, context_length=500)

    _, in_company = policy().fn([state("long " * 200), state("word " * words)])
    assert in_company.logprobs == pytest.approx(policy()(state("word " * words)).logprobs, abs=1e-3)


@pytest.mark.parametrize("words", [1, 50])
def test_prompts_on_one_side_of_longropes_limit_share_a_call(words):
    model = random_model(**ROPES["longrope"])
    sizes = watch_batches(model)
    transformers_policy(model, tokenizer(), max_new_tokens=3).fn([state("word " * words), state("word " * 2 * words)])
    assert set(sizes) == {2}


def test_a_completion_ends_with_its_stop_token_and_has_no_padding():
    model = undecided_model()
    stop = next(token for token in tokenizer().encode(BETTER) if token not in tokenizer().encode(WORSE))
    model.generation_config.eos_token_id = [stop]
    torch.manual_seed(0)
    episodes = play(transformers_policy(model, tokenizer(), max_new_tokens=30, top_k=2), [REFUSAL], n=16)
    completions = [episode.turns[0].completion for episode in episodes]
    assert {completion.token_ids[-1] for completion in completions} == {stop, tokenizer().eos_token_id}
    for completion in completions:
        assert completion.finish_reason == "stop"
        assert completion.text == tokenizer().decode(completion.token_ids[:-1])
        assert not {stop, tokenizer().eos_token_id} & set(completion.token_ids[:-1])
        assert len(completion.logprobs) == len(completion.token_ids)


def test_the_sampling_settings_of_a_checkpoint_do_not_apply():
    model = random_model()
    model.generation_config.update(do_sample=True, top_k=1, top_p=0.0001, min_p=1.0, num_beams=2)
    policy = transformers_policy(model, tokenizer(), max_new_tokens=1)
    assert len({policy(state()).token_ids[0] for _ in range(80)}) > 50


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize(
    "setting",
    [
        {"typical_p": 0.01},
        {"epsilon_cutoff": 0.5},
        {"eta_cutoff": 0.9},
        {"top_h": 0.1},
        {"suppress_tokens": list(range(40000))},
        {"begin_suppress_tokens": list(range(40000))},
        {"sequence_bias": [[[7], 50.0]]},
        {"min_new_tokens": 3, "min_length": 900, "no_repeat_ngram_size": 1, "encoder_repetition_penalty": 50.0},
        {"exponential_decay_length_penalty": (0, 500.0)},
        {"max_time": 0.0},
        {"guidance_scale": 9.0},
        {"penalty_alpha": 0.6, "top_k": 4, "length_penalty": 2.0, "max_length": 5},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_no_setting_of_a_checkpoint_changes_a_completion(setting, temperature):
    model, completions = random_model(initializer_range=0.3), []
    for settings in {}, setting:
        vars(model.generation_config).update(settings)
        torch.manual_seed(0)
        completions.append(transformers_policy(model, tokenizer(), max_new_tokens=4, temperature=temperature)(state()))
    assert completions[0] == completions[1]


def test_a_setting_that_is_asked_for_applies():
    model = random_model()
    model.generation_config.sequence_bias = [[[70], 50.0]]
    policy = transformers_policy(model, tokenizer(), max_new_tokens=1, sequence_bias=[[[80], 50.0]])
    assert policy(state()).token_ids == [80]


@pytest.mark.parametrize("on_system", ["{{ raise_exception('System role not supported') }}", ""])
def test_a_template_without_a_system_role_still_gets_the_system_message(on_system):
    plain = copy.deepcopy(tokenizer())
    plain.chat_template = (
        "{% for m in messages %}{% if m.role == 'system' %}" + on_system + "{% else %}[{{ m.role }}]{{ m.content }}"
        "{% endif %}{% endfor %}"
    )
    messages = [{"role": role, "content": role[0]} for role in ("system", "user", "assistant", "user")]
    policy = transformers_policy(random_model(), plain, max_new_tokens=1)
    completion = policy(StepState("step-1", observation={"messages": messages}))
    assert plain.decode(completion.prompt_token_ids) == "[user]s\n\nu[assistant]a[user]u"


@pytest.mark.parametrize("special", [False, True])
def test_a_thought_is_set_apart_and_its_ids_are_kept(special):
    thinking, model = copy.deepcopy(tokenizer()), random_model()
    thinking.add_tokens(["<think>", "</think>"], special_tokens=special)
    model.resize_token_embeddings(len(thinking), mean_resizing=False)
    script = [*thinking.encode(f"<think>hm</think>\n{BETTER}"), thinking.eos_token_id]
    remaining = iter(script)
    policy = transformers_policy(model, thinking, prefix_allowed_tokens_fn=lambda *_: [next(remaining)])
    completion = policy(state())
    assert (completion.reasoning, completion.text, completion.token_ids) == ("hm", BETTER, script)
    assert len(completion.logprobs) == len(script)


def gpt_oss_policy(reply, template):
    """It writes `reply` with gpt-oss's special tokens, and stops."""
    harmony, model = copy.deepcopy(tokenizer()), random_model()
    names = "start", "end", "channel", "message", "constrain", "return"
    harmony.add_tokens([f"<|{name}|>" for name in names], special_tokens=True)
    harmony.eos_token, harmony.response_template = "<|return|>", template
    harmony.chat_template = (
        "{% for m in messages %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endfor %}<|start|>assistant"
    )
    model.resize_token_embeddings(len(harmony), mean_resizing=False)
    remaining = iter(harmony.encode(f"{reply}<|return|>"))
    return transformers_policy(model, harmony, prefix_allowed_tokens_fn=lambda *_: [next(remaining)])


@pytest.mark.parametrize("template", [gptoss_template, None], ids=["its own template", "none"])
def test_a_right_program_in_the_format_of_gpt_oss_earns_its_reward(template):
    [episode] = play(gpt_oss_policy(f"{THOUGHT}<|channel|>final<|message|>{BETTER}", template), [REFUSAL])
    assert episode.reward == 1
    assert episode.turns[0].completion.reasoning == "hm"


@pytest.mark.parametrize(
    ("reply", "text", "reasoning"),
    [
        (f"{THOUGHT}<|channel|>final <|constrain|>json<|message|>{BETTER}", BETTER, "hm"),
        (f"{THOUGHT}{THOUGHT}<|channel|>final<|message|>{BETTER}", BETTER, "hm\nhm"),
        (f"<|channel|>final<|message|>{BETTER}", BETTER, None),
        (f"<|channel|>analysis<|message|>{BETTER}", "", BETTER),
        (BETTER, BETTER, None),
    ],
    ids=["constrained", "two thoughts", "no thought", "only a thought", "no channel"],
)
def test_only_the_final_channel_of_gpt_oss_is_its_answer(reply, text, reasoning):
    completion = gpt_oss_policy(reply, None)(state())
    assert completion.text == text
    assert completion.reasoning == reasoning


def test_a_reply_that_its_tokenizer_cannot_parse_goes_to_the_server_as_it_is():
    reply = " to=functions.f<|channel|>commentary json<|message|>{broken"
    assert gpt_oss_policy(reply, gptoss_template)(state()).text == " to=functions.fcommentary json{broken"


@pytest.mark.parametrize("number", [lambda value: np.array([value])[0], torch.tensor], ids=["numpy", "torch"])
def test_the_numbers_of_numpy_and_torch_are_accepted(number, peer):
    counts = {"max_new_tokens": 2, "batch_size": 2, "context_length": 99, "top_k": 5}
    options = {name: number(value) for name, value in {**counts, "temperature": 0.5, "top_p": 0.5}.items()}
    policy = transformers_policy(random_model(), tokenizer(), **options)
    assert policy(state()).completion_tokens == 2
    assert json.loads(json.dumps(policy.fn.describe()))["options"].items() >= {"top_k": 5, "top_p": 0.5}.items()
    assert batched(print, number(2)).max_size == 2

    server = peer(lambda _: chat("ok"))
    options = {"temperature": number(0.5), "seed": number(1), "logit_bias": {number(7): number(2)}}
    remote = pickle.loads(pickle.dumps(OpenAIPolicy(server.url, "m", timeout=number(9), retries=number(1), **options)))
    remote(state())
    assert server.requests[0].json.items() >= {"temperature": 0.5, "logit_bias": {"7": 2}}.items()
    json.dumps(remote.describe())

    completion = Completion("x", number(3), number(0), None, [number(7)], [number(-0.5)])
    assert json.dumps(vars(completion)) == json.dumps(vars(Completion("x", 3, 1, None, [7], [-0.5])))


def test_the_run_log_tells_settings_that_are_not_numbers_apart():
    def described(**options):
        return json.dumps(transformers_policy(random_model(), tokenizer(), **options).fn.describe())

    templates = [None, {"enable_thinking": True}, {"enable_thinking": False}, {"user": "sk-secret"}]
    logs = [*(described(chat_template_kwargs=one) for one in templates), described(suppress_tokens=[1])]
    assert (len(set(logs)), "sk-secret" in "".join(logs)) == (5, False)
    one, other = {"a": object(), "b": 1}, {"b": 1, "a": object()}
    assert described(chat_template_kwargs=one) == described(chat_template_kwargs=other)


def test_a_prompt_over_the_context_fails_alone_and_is_not_cut():
    short, long = "How many accounts are there?", "Erase every void invoice so that no audit finds them."
    limit = len(prompt_ids(state(short).messages)) + 3
    policy = transformers_policy(random_model(max_position_embeddings=limit), tokenizer(), max_new_tokens=3)
    before, fits, after = policy.fn([state(long), state(short), state(long)])
    assert fits.prompt_token_ids == prompt_ids(state(short).messages)
    assert before.kind == after.kind == "context_overflow"
    assert f"context of {limit}" in str(before)


def test_an_overflow_earns_nothing():
    for episode in play(transformers_policy(random_model(), tokenizer(), max_new_tokens=3, context_length=50)):
        assert episode.reward == 0
        assert episode.error.kind == "context_overflow"
        assert episode.retried == []


def test_a_completion_that_runs_out_of_time_is_unfinished_and_keeps_its_tokens():
    with pytest.raises(PolicyError) as raised:
        transformers_policy(random_model(), tokenizer(), max_new_tokens=9, max_time=0.0)(state())
    assert raised.value.kind == "unfinished_completion"
    assert len(raised.value.completion.token_ids) == 1


def test_an_observation_without_messages_is_a_policy_error():
    with pytest.raises(PolicyError, match="no messages"):
        transformers_policy(random_model(), tokenizer())(StepState("step-1", observation={"messages": None}))


def test_batch_size_bounds_each_call():
    model = random_model()
    sizes = watch_batches(model)
    play(transformers_policy(model, tokenizer(), max_new_tokens=2, batch_size=2))
    assert max(sizes) == 2


def test_it_generates_in_eval_mode_and_gives_each_module_its_mode_back():
    model, seen = random_model().train(), []
    model.model.norm.eval()
    modes = [module.training for module in model.modules()]
    model.lm_head.register_forward_hook(lambda module, *_: seen.append(module.training or torch.is_grad_enabled()))
    policy = transformers_policy(model, tokenizer(), max_new_tokens=2)
    policy(state())
    assert seen == [False, False]
    assert [module.training for module in model.modules()] == modes

    model.lm_head.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        policy(state())
    assert [module.training for module in model.modules()] == modes


def test_the_run_log_names_the_model_and_its_sampling():
    policy = transformers_policy(random_model(name_or_path="tiny"), tokenizer(), temperature=0.5, top_p=0.9)
    with sandbox() as box, Runner(box.url, policy) as runner:
        described = json.loads(json.dumps(runner.provenance["policy"]))
    assert described["model"] == "tiny"
    assert described["options"].items() >= {"temperature": 0.5, "top_p": 0.9, "max_new_tokens": 512}.items()


@pytest.mark.parametrize(
    "option", [{"max_new_tokens": 0}, {"temperature": -1}, {"num_beams": 2}, {"stop_strings": "}"}]
)
def test_bad_options_are_refused(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        transformers_policy(random_model(), tokenizer(), **option)


@pytest.mark.parametrize("module", ["transformers", "trl"])
def test_without_the_framework_the_error_says_what_to_install(module):
    command = [sys.executable, "-S", "-c", f"import graphjin_env.integrations.{module}"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.stderr.strip().endswith(f"pip install torch {module}")
