"""A summary says so when its rate is not that of one model, on whole prompts, on the suite."""

import itertools
import json
import re

import pytest
from support import SAMPLES, chat, jsonl

from graphjin_env import Completion, OpenAIPolicy, Runner, by_stage, chat_agent
from graphjin_env.evaluation import compare, load_run, measure, rank
from graphjin_env.sandbox import Solver
from graphjin_env.sandbox._policy_server import fixed_completion


@pytest.fixture
def gateway(peer):
    """A policy whose endpoint names each of these models in turn."""

    def start(*models):
        names = itertools.cycle(models)
        return OpenAIPolicy(peer(lambda _: chat(fixed_completion(None)) | {"model": next(names)}).url, "asked")

    return start


@pytest.fixture
def answered_by(sandbox, gateway, tasks, tmp_path):
    box, names = sandbox(1, step=True, support_model=True), itertools.count()

    def write(*models):
        measure(Runner(box.url, gateway(*models)), tasks=tasks[:2], out=(log := tmp_path / str(next(names))))
        return log

    return write


def test_the_log_keeps_who_answered_each_call(answered_by):
    episodes = load_run(answered_by("weak", "strong")).episodes()
    assert [turn.completion.model for episode in episodes for turn in episode.turns] == ["weak", "strong"] * 3


def test_the_summary_leads_with_the_mix_and_says_it_once(answered_by):
    summary = load_run(answered_by("weak", "strong", "strong")).summary
    mix = "2 models answered it (executor: 'strong' 4 calls, 'weak' 2 calls)"
    assert str(summary).startswith(mix)
    assert str(summary).count(mix) == 1
    assert summary.warnings[0].startswith(mix)


def test_compare_and_rank_lead_with_the_mix(answered_by, cli):
    pure, mixed = answered_by("weak"), answered_by("weak", "strong")
    assert cli("compare", pure, mixed).out.startswith("the run after is a mix: 2 models answered it")
    assert compare(mixed, pure).warnings[0].startswith("the run before is a mix")
    assert rank([pure, pure, mixed]).warnings[0].startswith("the run 1 is a mix")


def test_a_mix_in_a_chat_is_seen(box, gateway, tasks):
    run = measure(Runner(box.url, agent=chat_agent(gateway("weak", "strong"))), tasks=tasks[:2])
    assert str(run.summary).startswith("2 models answered it (agent:")


@pytest.mark.parametrize(
    "names",
    [
        ["gpt-4o-2024-08-06"],
        ["gpt-4o", "gpt-4o-2024-08-06", "openai/gpt-4o"],
        ["claude-sonnet-4", "claude-sonnet-4@20250514"],
        ["gpt-4", "gpt-4-0613"],
        ["Qwen/Qwen3-8B", "/models/qwen3-8b/", "/models/Qwen3-8B.gguf", "qwen3-8b:latest"],
        ["m", "", None, 7],
    ],
    ids=str,
)
def test_spellings_of_one_model_are_no_mix(answered_by, names):
    assert load_run(answered_by(*names)).summary.mixes == []


@pytest.mark.parametrize(
    "names",
    [("gpt-4o", "gpt-4o-mini"), ("gpt-4o-2024-05-13", "gpt-4o-2024-08-06"), ("m", "m-1000"), ("m:8b", "m:32b")],
    ids=str,
)
def test_models_with_like_names_are_a_mix(answered_by, names):
    assert str(load_run(answered_by(*names)).summary).startswith("2 models")


def test_two_stages_may_have_two_models(box, gateway, tasks):
    run = measure(Runner(box.url, by_stage(gateway("helper"), executor=gateway("trained"))), tasks=tasks[:2])
    assert len(run.summary.completions) > 1
    assert run.summary.mixes == []


def test_several_sets_of_weights_lead_too(box, tasks):
    def policy(state):
        return Completion(Solver()(state), weight_versions=[{"version": state.repeat, "start": 0, "end": 1}])

    assert str(measure(Runner(box.url, policy), tasks=tasks[:1]).summary).startswith("3 sets of weights answered it")


PROSE = "Read the catalog before you write a query, and then answer from its rows alone. " * 425  # 8,500 tokens


@pytest.fixture
def diagnosis(sandbox, tampered, peer, tasks):
    """Of a model that fails every task. Each prompt starts with `text`, and the endpoint counts it with `count`."""

    def run(text, count):
        def lengthen(request, body):
            if observation := body.get("observation"):
                observation["messages"].insert(0, {"role": "system", "content": text})

        def respond(request):
            prompt = " ".join(message["content"] for message in request.json["messages"])
            return chat("prose") | {"usage": {"prompt_tokens": count(prompt), "completion_tokens": 1}}

        server = tampered(sandbox(1, step=True, support_model=True), lengthen)
        runner = Runner(server.url, OpenAIPolicy(peer(respond).url, "m"))
        return " ".join(measure(runner, tasks=tasks[:5], repeats=2).summary.diagnosis)

    return run


@pytest.mark.parametrize("kept", [2050, 4096])
def test_a_prompt_that_the_endpoint_cuts_is_named_with_its_remedy(diagnosis, kept):
    said = diagnosis(PROSE, lambda prompt: min(kept, len(prompt) // 4))
    assert said.startswith(f"10 of 10 failures ended after the endpoint had cut a prompt to {kept:,} tokens")
    assert "OLLAMA_CONTEXT_LENGTH" in said


def without_a_cached(prefix):
    return lambda prompt: (len(prompt) - prefix) // 4


@pytest.mark.parametrize(
    ("text", "count"),
    [
        pytest.param(PROSE, lambda prompt: len(prompt) // 4, id="whole"),
        pytest.param(PROSE, lambda _: 0, id="no count"),
        pytest.param(PROSE, lambda _: 1, id="all cached"),
        pytest.param(PROSE, without_a_cached(len(PROSE)), id="a short rest"),
        pytest.param(PROSE, without_a_cached(len(PROSE) - 8000), id="a long rest"),
        pytest.param("internationalization " * 2000, lambda _: 2100, id="long words"),
        pytest.param(("-" * 80 + " " * 80) * 200, lambda _: 2050, id="rules and indents"),
        pytest.param("顧客 1 2 3 " * 2000, lambda prompt: len(prompt), id="many tokens"),
    ],
)
def test_a_prompt_that_is_kept_whole_raises_no_alarm(diagnosis, text, count):
    assert diagnosis(text, count).startswith("10 of 10 failures ended on a completion that did not parse")


@pytest.fixture
def pilot(cli, tmp_path):
    def run(name, *flags):
        return cli("measure", "--sandbox", "--repeats", 2, "--out", tmp_path / name, *flags)

    return run


def test_a_sample_has_no_interval_and_says_why(pilot, tasks):
    result = pilot("log", "--limit", 5)
    assert "(of a sample, so no interval)" in result.out
    assert not re.search(r"% to \d", result.out)
    assert f"its 5 of {len(tasks)} tasks were taken from each category in turn, which is no fair sample" in result.err


def test_its_log_gives_none_either(pilot, tmp_path):
    pilot("log", "--limit", 5)
    summary = load_run(tmp_path / "log").summary
    assert set(re.findall(r'"interval": (.)', json.dumps(summary.to_json()))) == {"n"}
    assert "interval/low" not in summary.metrics


def test_a_ranking_on_its_tasks_has_none(pilot, tmp_path):
    pilot("sample", "--limit", 5)
    pilot("whole", "--repeats", 1)
    sample, whole = tmp_path / "sample", tmp_path / "whole"
    assert [bool(run["interval"]) for run in rank([whole, sample]).runs] == [True, False]
    assert [run["interval"] for run in rank([whole, sample, sample]).runs] == [None] * 3
    assert "no fair sample" in str(rank([whole, sample]))
    assert "the run after is no fair sample" in str(compare(whole, sample))


@pytest.mark.parametrize("flags", [[], ["--limit", 5]], ids=str)
def test_a_whole_category_has_its_interval(pilot, flags):
    assert "(95% interval" in pilot("log", "--category", "refusal", *flags).out


def test_a_log_that_has_all_of_the_tasks_that_it_sampled_from_has_its_interval(tmp_path):
    assert load_run(SAMPLES / "run-v1-sample.jsonl").summary.interval is None
    plan, *episodes = jsonl((SAMPLES / "run-v1-sample.jsonl").read_text())
    plan["tasks"] += [{"task_id": str(number)} for number in range(plan["sampled_from"] - len(plan["tasks"]))]
    (tmp_path / "log").write_text("\n".join(map(json.dumps, [plan, *episodes])))
    assert load_run(tmp_path / "log").summary.interval


def test_a_sample_that_an_earlier_release_began_has_none_when_it_is_resumed(pilot, tmp_path):
    pilot("log", "--limit", 2)
    (tmp_path / "log").write_text(re.sub(r', ?"sampled_from": ?\d+', "", (tmp_path / "log").read_text()))
    assert load_run(tmp_path / "log").summary.interval
    assert "no interval" in pilot("log", "--limit", 2, "--resume").out
