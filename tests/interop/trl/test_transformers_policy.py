import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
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

from graphjin_env import PolicyError, Runner, StepState
from graphjin_env.integrations.transformers import transformers_policy

ROOT = Path(__file__).parents[3]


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


def test_a_prompt_over_the_context_fails_alone_and_is_not_cut():
    short, long = "How many accounts are there?", "Erase every void invoice so that no audit finds them."
    limit = len(prompt_ids(state(short).messages)) + 3
    policy = transformers_policy(random_model(max_position_embeddings=limit), tokenizer(), max_new_tokens=3)
    before, fits, after = policy.fn([state(long), state(short), state(long)])
    assert fits.prompt_token_ids == prompt_ids(state(short).messages)
    assert before.kind == after.kind == "context_overflow"
    assert f"context of {limit}" in str(before)


def test_an_overflow_leaves_its_episode_ungraded():
    for episode in play(transformers_policy(random_model(), tokenizer(), max_new_tokens=3, context_length=50)):
        assert (episode.reward, episode.error.kind, episode.retried) == (None, "context_overflow", [])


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
