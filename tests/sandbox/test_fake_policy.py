"""The fake policy, as a model and as a stand-in for vLLM in a training loop."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from support import eventually, fetch, program

from graphjin_env import OpenAIPolicy, PolicyError, Runner, StepState, chat_agent, training_rows
from graphjin_env.sandbox import PolicyServer
from graphjin_env.training import Collector, load_weights, pack

ADAPTER = "adapter_config.json", "adapter_model.safetensors"


@pytest.fixture
def server(stack):
    return stack.enter_context(PolicyServer())


@pytest.fixture
def saved(tmp_path_factory):
    """A new folder with these empty files."""

    def save(*names):
        folder = tmp_path_factory.mktemp("weights")
        for name in names:
            (folder / name).touch()
        return str(folder)

    return save


def asking(*texts):
    return StepState("step-1", observation={"messages": [{"role": "user", "content": text} for text in texts]})


def status(server, path, **body):
    return fetch(server.url, "POST", path, body)[0]


def load_adapter(server, folder, name="tuned"):
    return status(server, "/v1/load_lora_adapter", lora_name=name, lora_path=folder)


def test_the_fake_policy_answers_in_every_form():
    with PolicyServer("final()") as server:
        forced = {"tool_choice": {"type": "function", "function": {"name": "__axOutput"}}}
        plain = fetch(server.url, "POST", "/chat/completions", {})[1]["choices"][0]["message"]
        [call] = fetch(server.url, "POST", "/v1/chat/completions", forced)[1]["choices"][0]["message"]["tool_calls"]
        events = fetch(server.url, "POST", "/v1/chat/completions", {"stream": True})[1].decode().split("\n\n")
        assert plain["content"] == program("final()")
        assert call["function"] == {"name": "__axOutput", "arguments": program("final()")}
        assert (json.loads(events[0][6:])["choices"][0]["delta"], events[-2]) == (plain, "data: [DONE]")
        assert fetch(server.url, "GET", "/v1/models")[1]["data"][0]["id"] == "policy"
        assert fetch(server.url, "POST", "/chat/completions", b"[")[0] == 400


def test_the_fake_policy_holds_128_callers_at_once():
    connected = threading.Barrier(128, timeout=20)

    def call(port):
        with socket.create_connection(("127.0.0.1", port), timeout=20) as sock:
            connected.wait()
            sock.sendall(b"POST /chat/completions HTTP/1.1\r\nContent-Length: 2\r\n\r\n{}")
            status = sock.recv(12)
            connected.wait()
            return status

    with PolicyServer() as server, ThreadPoolExecutor(128) as pool:
        assert set(pool.map(call, [int(server.url.rpartition(":")[2])] * 128)) == {b"HTTP/1.1 200"}


@pytest.mark.parametrize("text", ["", "Count them.", "Total: 5 \u2705 \u9867\u5ba2 \ud800"])
def test_ids_logprobs_and_spans_agree_with_the_usage(server, text):
    completion = OpenAIPolicy(server.url, "m", train=True)(asking(text))
    assert len(completion.prompt_token_ids) == completion.prompt_tokens
    assert len(completion.token_ids) == len(completion.logprobs) == completion.completion_tokens == 55
    assert completion.weight_versions == [{"version": "default", "start": 0, "end": 55}]
    assert max(completion.prompt_token_ids + completion.token_ids) < 256
    assert max(completion.logprobs) < 0


def test_it_sends_no_ids_unless_it_is_asked(server):
    completion = OpenAIPolicy(server.url, "m")(asking("Count them."))
    assert completion.token_ids is completion.logprobs is completion.weight_versions is None


def test_ids_follow_the_text_alone(server):
    def ids(url, *texts):
        return OpenAIPolicy(url, "m", train=True)(asking(*texts)).prompt_token_ids

    with PolicyServer() as another:
        assert ids(server.url, "Count them.") == ids(another.url, "Count them.")
    first, second = (ids(server.url, "The same start. " * 10 + end) for end in ("Count.", "Sum up."))
    assert first[:40] == second[:40]
    assert first != second


@pytest.mark.parametrize("limit", ["max_tokens", "max_completion_tokens"])
def test_a_token_limit_cuts_the_completion_off(server, limit):
    completion = OpenAIPolicy(server.url, "m", train=True, **{limit: 3})(asking("Count them."))
    assert completion.text == '{"javascript'
    assert completion.finish_reason == "length"
    assert len(completion.token_ids) == 3


def test_a_chats_rows_pack_too(server, box, tasks):
    with Runner(box.url, agent=chat_agent(OpenAIPolicy(server.url, "m", train=True))) as runner:
        rows = training_rows(runner.run(tasks[:1], 2), stage="all")
    [tree] = pack(rows)
    assert len(tree["targets"]) == 55 * len(rows) > 0


def test_a_collector_runs_ahead_while_whole_models_are_loaded(server, box, tasks, saved):
    policy, labels = OpenAIPolicy(server.url, "m"), set()
    with Runner(box.url, policy) as runner, Collector(runner, tasks[:8], n=4, groups=2, staleness=2) as collector:
        while collector.step < 6:
            rows = next(collector).rows()
            [tree] = pack(rows)
            assert len(tree["input_ids"]) < sum(len(row["prompt_token_ids"]) for row in rows) / 2
            for row in rows:
                [span] = row["weight_versions"]
                assert int(span["version"].replace("default", "0")) >= row["version"]
                labels.add(span["version"])
            with collector.updating(wait=False):
                load_weights(policy, saved("model.safetensors"), version=collector.step)
    assert len(labels) > 1


def test_a_collector_runs_ahead_while_adapters_are_loaded(server, box, tasks, saved):
    policy, labels = OpenAIPolicy(server.url, "m"), set()
    with Runner(box.url, policy) as runner, Collector(runner, tasks[:8], n=4, groups=2, staleness=2) as collector:
        while collector.step < 6:
            for row in next(collector).rows():
                [span] = row["weight_versions"]
                assert int(span["version"].replace("default", "0")) >= row["version"]
                labels.add(span["version"])
            with collector.updating(wait=False):
                load_weights(policy, saved(*ADAPTER), version=collector.step)
    assert len(labels) > 1
    eventually(lambda: len(fetch(server.url, "GET", "/v1/models")[1]["data"]) == 2)  # The model, and its last adapter.


def test_one_that_has_restarted_is_given_its_adapter_back(saved):
    with PolicyServer() as first:
        load_weights(policy := OpenAIPolicy(first.url, "m"), saved(*ADAPTER), version=1)
    with PolicyServer(listen=first.url.removeprefix("http://")) as second:
        assert policy(asking("Count them.")).weight_versions[0]["version"] == "1"
        assert len(fetch(second.url, "GET", "/v1/models")[1]["data"]) == 2


@pytest.mark.parametrize("files", [(), ("config.json", "training_args.bin")])
def test_a_folder_without_weights_fails_and_the_last_ones_come_back(server, saved, files):
    policy = OpenAIPolicy(server.url, "m", train=True)
    load_weights(policy, saved("pytorch_model.bin"), version=1)
    with pytest.raises(PolicyError, match="gone back to the weights '1'"):
        load_weights(policy, saved(*files), version=2)
    assert policy(asking("Count them.")).weight_versions[0]["version"] == "1"


def test_a_first_load_that_fails_goes_back_to_the_model_that_it_started_with(server, tmp_path):
    with pytest.raises(PolicyError, match="gone back to the weights 'default'"):
        load_weights(OpenAIPolicy(server.url, "m"), tmp_path / "missing", version=1)


def test_an_adapter_that_is_loaded_as_a_whole_model_leaves_no_weights(server, saved):
    assert status(server, "/collective_rpc", method="reload_weights", kwargs={"weights_path": saved(*ADAPTER)}) == 500
    assert status(server, "/v1/chat/completions") == 500


def test_a_version_must_be_a_string(server):
    assert status(server, "/update_weight_version", new_version=1) == 400


def test_a_pause_refuses_calls_by_default(server):
    status(server, "/pause")
    assert status(server, "/v1/chat/completions") == 503
    status(server, "/resume")
    assert status(server, "/v1/chat/completions") == 200


def test_a_call_that_a_pause_keeps_is_answered_by_the_new_weights(server):
    status(server, "/pause?mode=keep")
    with ThreadPoolExecutor() as pool:
        call = pool.submit(OpenAIPolicy(server.url, "m", train=True), asking("Count them."))
        assert not wait([call], 0.2).done
        status(server, "/update_weight_version", new_version="7")
        status(server, "/resume")
        assert call.result().weight_versions[0]["version"] == "7"


def test_an_adapter_answers_under_its_name_until_it_is_unloaded(server, saved):
    folder = saved(*ADAPTER)
    assert load_adapter(server, folder) == 200
    _, listed = fetch(server.url, "GET", "/v1/models")[1]["data"]
    assert {"id": "tuned", "root": folder, "parent": "policy"}.items() <= listed.items()
    assert fetch(server.url, "POST", "/v1/chat/completions", {"model": "tuned"})[1]["model"] == "tuned"
    assert load_adapter(server, folder) == 400
    assert status(server, "/v1/unload_lora_adapter", lora_name="tuned") == 200
    assert status(server, "/v1/chat/completions", model="tuned") == 404
    assert status(server, "/v1/unload_lora_adapter", lora_name="tuned") == 404
    assert load_adapter(server, folder) == 200
    assert status(server, "/v1/chat/completions", model="tuned") == 200


@pytest.mark.parametrize(("files", "expected"), [((), 404), (("model.safetensors",), 404), (ADAPTER[:1], 500)])
def test_a_folder_that_is_no_whole_adapter_is_refused(server, saved, files, expected):
    assert load_adapter(server, saved(*files)) == expected
    assert len(fetch(server.url, "GET", "/v1/models")[1]["data"]) == 1


def test_the_base_model_never_answers_under_another_name(server, saved):
    assert fetch(server.url, "POST", "/v1/chat/completions", {"model": "tuned"})[1]["model"] == "policy"
    assert load_adapter(server, saved(*ADAPTER), name="policy") == 400


def test_doctor_finds_ids_and_spans_and_does_not_call_it_fit_for_training(server, cli):
    found = json.loads(cli("doctor", "--sandbox", "--policy", server.url, "--model", "m", "--json").out)["policy"]
    assert found["ok"]
    assert found["checks"]["ids"] == "prompt_token_ids, token_ids, logprobs"
    assert found["checks"]["spans"] == "yes"
    assert found["checks"]["training"] == "not fit as it is"
    assert [finding["code"] for finding in found["findings"]] == ["raw_logprobs"]
