"""The tests that both servers take, and those of vLLM's own traps."""

from collections import Counter
from types import SimpleNamespace

import pytest
from interop.servers import launch, tiny_model
from interop.servers.fixtures import *  # noqa: F403
from interop.servers.test_measuring import *  # noqa: F403
from interop.servers.test_measuring import doctor
from interop.servers.test_training import *  # noqa: F403
from interop.servers.test_training import TOLERANCE, largest_gap, rows_of, sample, train
from support import fetch

from graphjin_env import OpenAIPolicy, PolicyError, Runner, StepState, training_rows
from graphjin_env.training import Collector, load_weights, pack

# Where a schema allows any whitespace, a random model can write nothing else.
FLAGS = "--dtype", "float32", "--structured-outputs-config", '{"backend": "xgrammar", "disable_any_whitespace": true}'
SHORT_CONTEXT = 205


@pytest.fixture(scope="module")
def server(random_folder):
    tools = "--enable-auto-tool-choice", "--tool-call-parser", "hermes"
    with launch.vllm(random_folder, *FLAGS, "--logprobs-mode", "processed_logprobs", *tools) as url:
        yield SimpleNamespace(url=url, admin_key="")


@pytest.fixture(scope="module")
def default_server(random_folder):
    """The URL of a vLLM that was started with no thought of training."""
    with launch.vllm(random_folder, *FLAGS, dev_mode=False) as url:
        yield url


def loader_that_keeps_the_cache(url):
    def load(folder, version):
        for path, body in [
            ("/pause?mode=keep&clear_cache=false", {}),
            ("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}),
            ("/update_weight_version", {"new_version": str(version)}),
            ("/resume", {}),
        ]:
            assert fetch(url, "POST", path, body, {"Content-Type": "application/json"})[0] == 200

    return load


def test_with_the_old_cache_and_no_salt_the_logprobs_are_wrong(url, make_policy, tmp_path):
    """The control. Even a row that one version sampled alone is wrong, because older ones computed its prompt."""
    sampling = {"temperature": 1, "top_p": 1, "top_k": -1, "repetition_penalty": 1, "response_format": False}
    details = {"logprobs": True, "return_token_ids": True, "return_weight_versions": True}
    policy = make_policy(train=False, max_tokens=32, **sampling, **details)  # For training, it would send a salt.
    batches, models = train(policy, loader_that_keeps_the_cache(url), tmp_path, wait=True)
    rows = rows_of(batches)
    assert largest_gap([row for row in rows if row["weight_versions"][0]["version"] == "0"], models) < TOLERANCE
    assert largest_gap(rows, models) > 100 * TOLERANCE


def test_the_salt_alone_keeps_new_calls_off_the_old_cache(url, make_policy, tmp_path):
    policy = make_policy(train=True, max_tokens=8)
    batches, models = train(policy, loader_that_keeps_the_cache(url), tmp_path, wait=True)
    assert largest_gap(rows_of(batches), models) < TOLERANCE


def test_if_a_policys_first_load_fails_the_server_has_the_weights_that_it_started_with(make_policy, tmp_path):
    load_weights(make_policy(), tiny_model.save(tiny_model.random_model(seed=1), tmp_path / "good"), version=1)
    policy = make_policy(train=True, max_tokens=8, retries=0)
    with pytest.raises(PolicyError, match="'default'"):
        load_weights(policy, tmp_path / "missing", version=2)
    assert largest_gap([sample(policy)], {"default": tiny_model.random_model(seed=0)}) < TOLERANCE


def test_the_readmes_loop_has_rows_for_its_overflows_and_none_for_its_faults(random_folder, sandbox):
    """A random model is asked twice, and the context leaves room for its second completion only after short tasks."""
    box, batches = sandbox(8, step=True, fault_rate=0.05, seed=1), []
    with launch.vllm(random_folder, *FLAGS, "--max-model-len", SHORT_CONTEXT) as url:
        policy = OpenAIPolicy(url, launch.MODEL, max_tokens=16)
        with Runner(box.url, policy, retries=0) as runner:  # noqa: SIM117  Without retries, the faults stay in their groups.
            with Collector(runner, runner.tasks(), n=8, groups=4, staleness=1) as collector:
                while collector.step < 3:
                    batches.append(next(collector))
                    with collector.updating():
                        load_weights(policy, random_folder, version=collector.step)
    endings = Counter()
    for batch in batches:
        rows = Counter((row["group"], row["repeat"]) for row in batch.rows())
        assert pack(batch.rows())
        for number, group in enumerate(batch.groups):
            for episode in group:
                ending = "grade" if episode.graded else episode.error.kind if episode.error.suspect else "fault"
                endings[ending, rows[number, episode.repeat] > 0] += 1
    assert endings.keys() == {("grade", True), ("context_overflow", True), ("fault", False)}


def test_a_completion_that_runs_into_the_end_of_the_context_has_its_row(url, make_policy, box, tasks):
    def padded(words):
        return StepState("step-1", observation={"messages": [{"role": "user", "content": "a" + " a" * words}]})

    nearly_full = padded(launch.CONTEXT - make_policy(max_tokens=1)(padded(0)).prompt_tokens - 20)
    policy = make_policy(train=True, max_tokens=100, ignore_eos=True)
    with Runner(box.url, lambda _: policy(nearly_full)) as runner:
        [group] = runner.run(tasks[:1])
    assert group[0].error.kind == "context_overflow"
    assert group[0].completion_tokens == 20
    rows = training_rows([group], stage="all")
    assert largest_gap(rows, {"0": tiny_model.random_model(seed=0)}) < TOLERANCE


def test_without_dev_mode_load_weights_says_what_to_start_it_with(default_server, random_folder):
    with pytest.raises(PolicyError, match="start vLLM with VLLM_SERVER_DEV_MODE=1"):
        load_weights(OpenAIPolicy(default_server, launch.MODEL), random_folder, version=1)


def test_without_adapters_at_run_time_load_weights_says_what_to_start_it_with(default_server, tmp_path):
    tiny_model.with_adapter(tiny_model.random_model(seed=0), seed=1).save_pretrained(tmp_path)
    with pytest.raises(PolicyError, match="VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"):
        load_weights(OpenAIPolicy(default_server, launch.MODEL), tmp_path, version=1)


def test_doctor_names_the_flag_that_makes_logprobs_follow_the_temperature(default_server, cli):
    found = doctor(cli, default_server)
    [finding] = found["findings"]
    assert "--logprobs-mode processed_logprobs" in finding["remedy"]
    assert found["checks"]["logprobs"] == "ignore the temperature"
    assert found["checks"]["training"] != "fit"
