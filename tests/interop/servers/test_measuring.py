"""The commands and the chat agent against a real server. The suites `vllm` and `sglang` both run these tests."""

import json

import pytest
import torch

from graphjin_env import RunAborted, Runner, chat_agent
from graphjin_env.evaluation import load_run
from graphjin_env.training import Collector, load_weights

from . import tiny_model
from .launch import CONTEXT, MODEL


def flags(url, max_tokens=4):
    return "--policy", url, "--model", MODEL, "--max-tokens", max_tokens


def doctor(cli, url):
    """What `doctor` says of the endpoint."""
    result = cli("doctor", "--sandbox", "--json", "--timeout", 600, *flags(url, max_tokens=48))
    return json.loads(result.out)["policy"]


def test_doctor_finds_the_server_fit_for_training(url, cli):
    found = doctor(cli, url)
    assert found["findings"] == []
    assert found["checks"]["prompt"].startswith("took all of")
    assert found["checks"]["schema"] == "followed"
    assert found["checks"]["ids"] == "prompt_token_ids, token_ids, logprobs"
    assert found["checks"]["spans"] == "yes"
    assert found["checks"]["logprobs"] == "follow the temperature"
    assert found["checks"]["training"] == "fit"


def test_measure_grades_every_episode_and_logs_which_weights_answered(url, cli, tmp_path):
    log = tmp_path / "run.jsonl"
    result = cli("measure", "--sandbox", *flags(url), "--limit", 2, "--repeats", 2, "--out", log, "--json")
    summary = json.loads(result.out)
    assert result.code == 0
    assert summary["graded"] == 4
    assert summary["retried"] == {}
    # The first reply tells the policy that vLLM can be asked for spans, so each episode's last turn has them.
    for episode in load_run(log).episodes():
        completion = episode.turns[-1].completion
        assert completion.weight_versions == [{"version": "0", "start": 0, "end": completion.completion_tokens}]


def test_debug_shows_what_the_model_wrote(url, cli, tmp_path):
    result = cli("debug", "--sandbox", *flags(url), "--out", tmp_path)
    assert result.code == 0
    assert "prompt (executor)" in result.out
    assert "cannot parse this completion: its JSON is broken or cut off" in result.out


def test_a_prompt_that_does_not_fit_is_an_overflow_at_once(url, make_policy, sandbox, tasks):
    box = sandbox(step=True, prompt_bytes=10 * CONTEXT)
    with Runner(box.url, make_policy(max_tokens=8)) as runner:
        [[episode]] = runner.run(tasks[:1])
    assert episode.error.kind == "context_overflow"
    assert episode.retried == []


def test_a_token_limit_above_the_context_stops_the_run(url, make_policy, box, tasks):
    with Runner(box.url, make_policy(max_tokens=CONTEXT + 1)) as runner, pytest.raises(RunAborted) as raised:
        next(Collector(runner, tasks, n=2, groups=1))
    assert raised.value.kind == "policy_refused"
    assert str(CONTEXT + 1) in str(raised.value)


def test_a_tool_call_goes_through_the_servers_parser_and_its_result_comes_back(make_policy, box, tasks, tmp_path):
    call = '<tool_call>\n{"name": "query_catalog", "arguments": {"search": "accounts"}}\n</tool_call>'
    policy = make_policy(train=True, temperature=0, max_tokens=48)

    def play():
        with Runner(box.url, agent=chat_agent(policy, system="Use the tools.", max_turns=2)) as runner:
            return runner.run(tasks[:1])[0][0]

    def teach_and_load(lessons):
        load_weights(policy, tiny_model.save(taught_model(lessons), tmp_path / str(len(lessons))), len(lessons))

    # A model this small can only learn by heart, so it is taught on the very ids that the server makes of each prompt.
    lessons = [(play().turns[0].completion.prompt_token_ids, call)]
    teach_and_load(lessons)
    lessons.append((play().turns[1].completion.prompt_token_ids, "I have read it."))
    teach_and_load(lessons)

    episode = play()
    assert [(made.name, made.arguments) for made in episode.calls] == [("query_catalog", {"search": "accounts"})]
    assert not episode.calls[0].is_error
    assert episode.turns[0].completion.finish_reason == "tool_calls"
    second_prompt = tiny_model.tokenizer().decode(episode.turns[1].completion.prompt_token_ids)
    assert call in second_prompt
    assert episode.chat[-2]["role"] == "tool"
    assert episode.chat[-2]["content"] in second_prompt
    assert episode.answer == "I have read it."
    assert episode.graded


def taught_model(lessons):
    """A model that answers each lesson's prompt ids with its text."""
    model, tokenizer = tiny_model.random_model(seed=0), tiny_model.tokenizer()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for _ in range(500):
        logprobs = torch.cat(
            [
                tiny_model.logprobs(model, ids, [*tokenizer.encode(text), tokenizer.eos_token_id])
                for ids, text in lessons
            ]
        )
        if logprobs.min() > -0.1:
            return model
        (-logprobs.mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
    raise AssertionError("the model did not learn its lessons")
