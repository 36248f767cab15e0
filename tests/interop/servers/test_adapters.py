"""LoRA adapters on a real server. The suites `vllm` and `sglang` both run these tests, on a server with two slots."""

import itertools
import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import eventually, fetch

from graphjin_env import OpenAIPolicy, PolicyError, Runner
from graphjin_env.evaluation import load_run, measure
from graphjin_env.sandbox import Sandbox
from graphjin_env.training import Collector, load_weights

from . import launch, tiny_model
from .test_training import STALENESS, TOLERANCE, largest_gap, rows_of, sample

PLAIN_SAMPLING = {"temperature": 1, "top_p": 1, "top_k": -1, "repetition_penalty": 1}
PLAIN_SAMPLING |= {"logprobs": True, "return_token_ids": True}


def adapted(version, base=0):
    return tiny_model.with_adapter(tiny_model.random_model(seed=base), seed=version)


def saved(model, folder):
    model.save_pretrained(folder)
    return folder


def ask(server, method, path, body=None):
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {server.admin_key}"}
    status, answer, _ = fetch(server.url, method, path, body, headers)
    assert status == 200, answer
    return answer


def adapters(server):
    return [model["id"] for model in ask(server, "GET", "/v1/models")["data"] if model["parent"]]


@pytest.fixture
def policy(server, make_policy, random_folder):
    """One for a server that has its first weights and no adapter, whatever an earlier test has loaded."""
    for name in adapters(server):
        ask(server, "POST", f"{server.routes}/unload_lora_adapter", {"lora_name": name})
    load_weights(make_policy(), random_folder, version="default")
    return make_policy(train=True, max_tokens=32)


def train_adapters(server, policy, folders, *, wait=False, until):
    """Collect at least six batches, with a new adapter after each. Returns them, the models, and what was loaded."""
    models, batches, loaded = {"default": tiny_model.random_model(seed=0)}, [], []
    with (
        Sandbox(3, step=True, support_model=True) as box,
        Runner(box.url, policy) as runner,
        Collector(runner, runner.tasks(), n=2, groups=1, staleness=STALENESS) as collector,
    ):
        for folder in itertools.cycle(folders):
            batches.append(next(collector))
            if len(batches) >= 6 and until(batches, loaded):
                return batches, models, loaded
            assert len(batches) < 50, "the condition never held"
            models[str(collector.step)] = adapted(collector.step)
            saved(models[str(collector.step)], folder)
            with collector.updating(wait=wait):
                load_weights(policy, folder, version=collector.step, servers=[server.url])
            loaded.append(len(adapters(server)))
    raise AssertionError("there are no folders")


def retried(batches):
    return [fault for batch in batches for group in batch.groups for episode in group for fault in episode.retried]


def test_every_token_has_the_logprob_of_the_adapter_that_its_row_names(server, policy, tmp_path):
    def calls_have_outlived_their_adapters(_, loaded):
        return sum(count > 1 for count in loaded) >= 4

    folders = [tmp_path / str(number) for number in range(STALENESS + 1)]
    batches, models, loaded = train_adapters(server, policy, folders, until=calls_have_outlived_their_adapters)
    assert largest_gap(rows_of(batches), models) < TOLERANCE
    assert largest_gap(rows_of(batches), dict.fromkeys(models, models["default"])) > 100 * TOLERANCE
    assert retried(batches) == []
    for batch in batches:
        for row in batch.rows():
            [span] = row["weight_versions"]
            assert (
                batch.step - STALENESS <= row["version"] <= int(span["version"].replace("default", "0")) <= batch.step
            )
    assert max(loaded) <= STALENESS + 2  # One may be on its way out.
    eventually(lambda: len(adapters(server)) == 1)


def test_behind_a_router_too(server, policy, tmp_path):
    with launch.router(server.url) as url:
        policy = OpenAIPolicy(url, launch.MODEL, api_key=server.admin_key, train=True, max_tokens=32)
        folders = [tmp_path / str(number) for number in range(STALENESS + 1)]
        batches, models, loaded = train_adapters(server, policy, folders, until=lambda *_: True)
        assert largest_gap(rows_of(batches), models) < TOLERANCE
        assert max(loaded) <= STALENESS + 2

        eventually(lambda: len(adapters(server)) == 1)
        ask(server, "POST", f"{server.routes}/unload_lora_adapter", {"lora_name": adapters(server)[0]})
        newest = str(batches[-1].step)
        assert largest_gap([sample(policy)], {newest: models[newest]}) < TOLERANCE


def test_with_one_folder_a_call_that_crosses_an_update_is_made_again(server, policy, tmp_path):
    batches, models, _ = train_adapters(server, policy, [tmp_path], until=lambda batches, _: retried(batches))
    assert largest_gap(rows_of(batches), models) < TOLERANCE
    assert all("was overwritten" in fault.message for fault in retried(batches))


def test_with_one_folder_and_updates_that_wait_no_call_is_lost(server, policy, tmp_path):
    batches, models, _ = train_adapters(server, policy, [tmp_path], wait=True, until=lambda *_: True)
    assert largest_gap(rows_of(batches), models) < TOLERANCE
    assert retried(batches) == []


def test_measure_measures_the_newest_adapter(policy, make_policy, box, tasks, tmp_path):
    policy = make_policy(max_tokens=4, response_format=False, **PLAIN_SAMPLING)
    for version in 1, 2:
        load_weights(policy, saved(adapted(version), tmp_path / str(version)), version)
    with Runner(box.url, policy) as runner:
        run = measure(runner, tasks=tasks[:2], repeats=1, out=tmp_path / "run.jsonl")
    rows = [vars(turn.completion) for episode in load_run(tmp_path / "run.jsonl").episodes() for turn in episode.turns]
    assert largest_gap(rows, {"2": adapted(2)}) < TOLERANCE
    assert "answered it" not in str(run.summary)


@pytest.mark.parametrize("damage", ["cut short", "too large a rank"])
def test_after_a_failed_load_the_last_adapter_answers(server, policy, tmp_path, damage):
    load_weights(policy, saved(adapted(1), tmp_path / "good"), version=1)
    bad = saved(adapted(2), tmp_path / "bad")
    if damage == "cut short":
        os.truncate(bad / "adapter_model.safetensors", 10_000)
    else:
        config = json.loads((bad / "adapter_config.json").read_text())
        (bad / "adapter_config.json").write_text(json.dumps(config | {"r": 64}))
    with pytest.raises(PolicyError, match="cannot load weights"):
        load_weights(policy, bad, version=2)
    assert largest_gap([sample(policy)], {"1": adapted(1)}) < TOLERANCE
    assert len(adapters(server)) == 1


def test_whole_models_and_adapters_can_follow_each_other(server, policy, tmp_path):
    models = {"1": adapted(1), "2": tiny_model.random_model(seed=2), "3": adapted(3, base=2)}
    for version, model in models.items():
        load_weights(policy, saved(model, tmp_path / version), version)
        assert largest_gap([sample(policy)], {version: model}) < TOLERANCE
        assert len(adapters(server)) == (version != "2")


def test_a_call_to_an_adapter_does_not_go_on_over_another_whole_model(policy, make_policy, tmp_path):
    policy, whole = make_policy(train=True, max_tokens=400, ignore_eos=True), tiny_model.random_model(seed=2)
    saved(whole, tmp_path / "2")
    load_weights(policy, saved(adapted(1), tmp_path / "1"), version=1)
    with ThreadPoolExecutor() as threads:
        calls = [threads.submit(sample, policy) for _ in range(2)]
        sample(make_policy(max_tokens=2))  # By now the server is at work on the others.
        load_weights(policy, tmp_path / "2", version=2)
    assert largest_gap([call.result() for call in calls], {"1": adapted(1), "2": whole}) < TOLERANCE


def test_an_adapter_that_the_user_loaded_is_measured_by_its_name(server, policy, box, cli, tmp_path):
    folder = str(saved(adapted(1), tmp_path / "mine"))
    ask(server, "POST", f"{server.routes}/load_lora_adapter", {"lora_name": "my-adapter", "lora_path": folder})
    flags = "--policy", server.url, "--max-tokens", 4, "--no-response-format"
    flags += "--extra-body", json.dumps(PLAIN_SAMPLING | {"return_weight_versions": True}), "--limit", 2, "--repeats", 1
    assert cli("measure", "--sandbox", "--model", "my-adapter", *flags, "--out", tmp_path / "run.jsonl").code == 0
    rows = [vars(turn.completion) for episode in load_run(tmp_path / "run.jsonl").episodes() for turn in episode.turns]
    assert largest_gap(rows, {"default": adapted(1)}) < TOLERANCE

    misspelt = cli("measure", "--sandbox", "--model", "my-adaptor", *flags, "--out", tmp_path / "other.jsonl")
    assert misspelt.code != 0
    assert "my-adaptor" in misspelt.err


def test_after_a_restart_an_adapter_is_given_back_only_if_it_would_be_the_same(server, policy, make_policy, tmp_path):
    overwritten, on_a_whole_model = make_policy(train=True, max_tokens=4), make_policy(train=True, max_tokens=4)
    load_weights(policy, saved(adapted(1), tmp_path / "kept"), version=1)
    load_weights(overwritten, saved(adapted(2), tmp_path / "reused"), version=2)
    saved(adapted(3), tmp_path / "reused")
    load_weights(on_a_whole_model, saved(tiny_model.random_model(seed=4), tmp_path / "whole"), version=4)
    load_weights(on_a_whole_model, tmp_path / "kept", version=5)
    server.restart()

    with ThreadPoolExecutor() as threads:
        rows = list(threads.map(sample, [policy] * 4))
    assert largest_gap(rows, {"1": adapted(1)}) < TOLERANCE
    with pytest.raises(PolicyError, match=r"lost the adapter '2'.*the folder has changed"):
        sample(overwritten)
    with pytest.raises(PolicyError, match="'default' where '4' were due"):
        sample(on_a_whole_model)
