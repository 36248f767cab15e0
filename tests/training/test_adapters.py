"""LoRA adapters, on servers that have the routes and the traps of vLLM and SGLang. Their suites use the real ones."""

import copy
import json
import os
import pickle
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import HANG_UP, chat, eventually, forward, jsonl, program

from graphjin_env import InvalidRequest, OpenAIPolicy, PolicyError, RunAborted, Runner, StepState, chat_agent
from graphjin_env.evaluation import measure
from graphjin_env.training import Collector, load_weights

WEIGHTS = "adapter_model.safetensors"


def asking(words):
    return StepState("step-1", observation={"messages": [{"role": "user", "content": words}]})


HELLO, SLOW = asking("Hello"), asking("Take your time")


class Server:
    """Its reply's thought says which weights sampled it: the base model's folder, and the text of any adapter.

    It keeps `slots` adapters in memory, and reads the folder of any other again. A SLOW call waits for `go_on`.
    """

    def __init__(self, peer, owner, slots=8):
        self.owner, self.slots, self.refusals = owner, slots, {}
        self.has_slow_call, self.go_on, self._lock = threading.Event(), threading.Event(), threading.Lock()
        self.checks_names, self.finish_reason = True, "stop"
        self.restart()
        self.peer = peer(self.respond)
        self.url = self.peer.url

    def restart(self):
        self.name, self.base, self.label, self.adapters, self.in_memory = "m", "base", "default", {}, {}

    def respond(self, request):
        path = request.path.partition("?")[0]
        if path in self.refusals:
            return self.refusals[path]
        if path == "/v1/chat/completions":
            return self.complete(request.json)
        if path == "/v1/models":
            parents = {self.name: None} | dict.fromkeys(list(self.adapters), self.name)
            return {"data": [{"id": name, "parent": its, "owned_by": self.owner} for name, its in parents.items()]}
        if path == "/server_info":
            return {"served_model_name": "m", "model_path": "/hub/models--Org--Big-8B/snapshots/abc"}
        body, prefix = request.json, "/v1" if self.owner == "vllm" else ""
        if path == f"{prefix}/load_lora_adapter":
            return self.load(body["lora_name"], body["lora_path"])
        if path == f"{prefix}/unload_lora_adapter":
            return {} if self.adapters.pop(body["lora_name"], None) else (404, {})
        if folder := body.get("model_path") or body.get("kwargs", {}).get("weights_path"):
            self.base, self.name = Path(folder).name, folder if self.owner == "sglang" else self.name
        self.label = body.get("new_version") or body.get("weight_version") or self.label
        return {}

    def load(self, name, folder):
        with self._lock:
            if name in self.adapters:
                return 400, {"error": f"{name} is already loaded"}
            self.read(name, folder)
            self.adapters[name] = folder
        return 200, b"Success"

    def read(self, name, folder):
        self.in_memory[name] = self.in_memory.pop(name, None) or Path(folder, WEIGHTS).read_text()
        for evicted in list(self.in_memory)[: -self.slots]:
            del self.in_memory[evicted]
        return self.in_memory[name]

    def complete(self, request):
        model, is_vllm = request["model"], self.owner == "vllm"
        name = ("" if model == "m" else model) if is_vllm else model.partition(":")[2] or request.get("lora_path")
        if name and name not in self.adapters:
            if self.checks_names:
                return 404 if is_vllm else 400, {"error": {"message": f"There is no {name}"}}
            name, model = "", "m"
        folder, labels = self.adapters.get(name), [self.label]
        if request["messages"] == SLOW.messages:
            self.has_slow_call.set()
            self.go_on.wait()
        with self._lock:
            thought = f"{self.base} + {self.read(name, folder)}" if name else self.base
        spans = [{"version": label, "start": n, "end": n + 1} for n, label in enumerate([*labels, self.label])]
        fields = {"prompt_token_ids": [1], "token_ids": [2, 3], "finish_reason": self.finish_reason}
        reply = chat(f"<think>{thought}</think>{program('')}", **fields) | {"model": model}
        if is_vllm:
            reply["choices"][0]["weight_versions"] = spans if request.get("return_weight_versions") else None
        else:
            reply["choices"][0]["matched_stop"], reply["metadata"] = 2, {"weight_versions": spans}
        return reply


@pytest.fixture(autouse=True)
def beside_a_whole_model(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))
    os.mkdir("whole")


@pytest.fixture(params=["vllm", "sglang"])
def start(request, peer, stack):
    def start(**options):
        server = Server(peer, request.param, **options)
        stack.callback(server.go_on.set)
        return server

    return start


@pytest.fixture
def server(start):
    return start()


@pytest.fixture
def sglang(peer):
    return Server(peer, "sglang")


@pytest.fixture
def policy(server):
    return OpenAIPolicy(server.url, "m")


@pytest.fixture
def save(tmp_path):
    """Saves the adapter of a version, in a folder of that name unless another is given."""

    def save(version, name=None, **config):
        folder = tmp_path / str(name or version)
        folder.mkdir(exist_ok=True)
        (folder / WEIGHTS).write_text(f"adapter {version}")
        # Two writes can fall within one tick of the file system's clock.
        os.utime(folder / WEIGHTS, (version, version))
        plain = {"r": 8, "alpha_pattern": {}, "bias": "none", "init_lora_weights": "gaussian"}
        (folder / "adapter_config.json").write_text(json.dumps(plain | config))
        return folder

    return save


@pytest.fixture
def slow_call(stack):
    """Starts a call that stays in flight. What it returns lets the call end, and gives its completion."""

    def begin(server, policy):
        call = stack.enter_context(ThreadPoolExecutor()).submit(policy, SLOW)
        stack.callback(server.go_on.set)
        server.has_slow_call.wait()
        return lambda: server.go_on.set() or call.result()

    return begin


def said(completion):
    """Which weights sampled it, and the version that it names."""
    [label] = {span["version"] for span in completion.weight_versions}
    return f"{completion.reasoning} as {label}"


def turns(groups):
    return [turn for group in groups for episode in group for turn in episode.turns]


# Loading


def test_calls_go_to_the_newest_adapter_and_name_its_version(server, policy, save):
    for version in 1, 2:
        load_weights(policy, save(version), version)
        completion = policy(HELLO)
        assert completion.reasoning == f"base + adapter {version}"
        assert completion.weight_versions == [{"version": str(version), "start": 0, "end": 2}]
        assert completion.model == "m"
        assert len(server.adapters) == 1
    assert not any("pause" in request.path for request in server.peer.requests)


def test_one_label_can_be_given_to_other_weights(policy, save):
    for version in 1, 2:
        load_weights(policy, save(version), "latest")
    assert said(policy(HELLO)) == "base + adapter 2 as latest"


def test_a_call_in_flight_finishes_on_its_adapter_which_is_then_unloaded(server, policy, save, slow_call):
    load_weights(policy, save(1), 1)
    finish = slow_call(server, policy)
    for version in 2, 3, 4:
        load_weights(policy, save(version), version)
    assert said(policy(HELLO)) == "base + adapter 4 as 4"
    assert len(server.adapters) == 2
    assert said(finish()) == "base + adapter 1 as 1"
    eventually(lambda: len(server.adapters) == 1)


def test_a_call_that_fails_lets_its_adapter_go_too(server, save, slow_call):
    policy = OpenAIPolicy(server.url, "m", retries=0)
    load_weights(policy, save(1), 1)
    finish = slow_call(server, policy)
    load_weights(policy, save(2), 2)
    server.finish_reason = "abort"
    with pytest.raises(PolicyError, match="abort"):
        finish()
    eventually(lambda: len(server.adapters) == 1)


def test_a_sample_that_ends_in_an_error_names_its_version_too(server, policy, save):
    load_weights(policy, save(1), 1)
    server.finish_reason = "model_length"
    with pytest.raises(PolicyError) as raised:
        policy(HELLO)
    assert said(raised.value.completion) == "base + adapter 1 as 1"


def test_a_chat_agent_asks_the_adapter(box, tasks, policy, save):
    load_weights(policy, save(1), 1)
    groups = Runner(box.url, agent=chat_agent(policy, max_turns=1)).run(tasks[:1])
    assert {said(turn.completion) for turn in turns(groups)} == {"base + adapter 1 as 1"}


@pytest.fixture
def routed(start, peer):
    """Two workers, and a policy whose calls go to each in turn."""
    workers = [start(), start()]
    router = peer(lambda request: forward(request, workers[len(router.requests) % 2].url))
    return workers, OpenAIPolicy(router.url, "m")


def test_behind_a_router_a_load_that_fails_on_one_worker_is_undone_on_the_others(routed, save):
    workers, policy = routed
    load_weights(policy, save(1), 1, servers=[one.url for one in workers])
    workers[1].refusals = dict.fromkeys(["/v1/load_lora_adapter", "/load_lora_adapter"], (500, {"error": "no room"}))
    with pytest.raises(PolicyError, match="no room"):
        load_weights(policy, save(2), 2, servers=[one.url for one in workers])
    assert [len(worker.adapters) for worker in workers] == [1, 1]
    assert [said(policy(HELLO)) for _ in workers] == ["base + adapter 1 as 1"] * 2


def test_a_server_without_lora_is_told_its_flags(server, policy, save):
    server.refusals = {"/v1/load_lora_adapter": (404, {}), "/load_lora_adapter": (400, {"success": False})}
    flags = (
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 and --enable-lora" if server.owner == "vllm" else "--lora-target-modules"
    )
    with pytest.raises(PolicyError, match=flags):
        load_weights(policy, save(1), 1)
    assert policy(HELLO).reasoning == "base"


@pytest.mark.parametrize("missing", [WEIGHTS, "adapter_config.json"])
def test_half_an_adapter_is_refused_before_the_server_is_touched(server, policy, save, missing):
    ((folder := save(1)) / missing).unlink()
    with pytest.raises(PolicyError, match=f"it lacks {missing}"):
        load_weights(policy, folder, 1)
    assert server.peer.requests == []


def test_a_folder_with_both_kinds_of_weights_is_refused(policy, save):
    (save(1) / "model.safetensors").touch()
    with pytest.raises(PolicyError, match="both an adapter and a whole model"):
        load_weights(policy, save(1), 1)


def test_a_folder_that_changes_while_it_is_loaded_is_refused(server, policy, save):
    load = server.load
    server.load = lambda *arguments: save(2, "one") and load(*arguments)
    with pytest.raises(PolicyError, match="still being written"):
        load_weights(policy, save(1, "one"), 1)
    assert server.adapters == {}


@pytest.mark.parametrize(
    "option",
    [
        {"use_rslora": True},
        {"alpha_pattern": {"q": 4}},
        {"rank_pattern": {"q": 4}},
        {"modules_to_save": ["lm_head"]},
        {"bias": "all"},
        {"lora_bias": True},
        {"trainable_token_indices": [7]},
        {"init_lora_weights": "pissa_niter_4"},
    ],
)
def test_only_sglang_is_refused_the_options_that_it_would_ignore(peer, sglang, save, option):
    load_weights(OpenAIPolicy(Server(peer, "vllm").url, "m"), save(1, **option), 1)
    with pytest.raises(PolicyError, match=f"SGLang ignores {next(iter(option))}"):
        load_weights(OpenAIPolicy(sglang.url, "m"), save(1, **option), 1)


@pytest.mark.parametrize("text", ['{"r": 8, "use_rs', "null"])
def test_sglang_is_not_given_an_adapter_whose_options_cannot_be_read(sglang, save, text):
    ((folder := save(1)) / "adapter_config.json").write_text(text)
    with pytest.raises(PolicyError, match="not a whole JSON object"):
        load_weights(OpenAIPolicy(sglang.url, "m"), folder, 1)


def test_sglang_is_not_given_a_folder_that_only_it_can_see_and_that_may_hold_an_adapter(sglang):
    with pytest.raises(PolicyError, match="no such folder here"):
        load_weights(OpenAIPolicy(sglang.url, "m"), "elsewhere", 1)
    assert sglang.label == "default"


# Folders that are used again


def test_an_answer_that_may_be_from_an_overwritten_folder_is_asked_for_again(start, save, slow_call):
    policy = OpenAIPolicy((server := start(slots=2)).url, "m")
    load_weights(policy, save(1, "odd"), 1)
    finish = slow_call(server, policy)
    load_weights(policy, save(2, "even"), 2)
    load_weights(policy, save(3, "odd"), 3)
    completion = finish()
    assert said(completion) == "base + adapter 3 as 3"
    assert "odd was overwritten" in completion.asked_again[0][1]


def test_an_adapter_that_has_its_server_to_itself_answers_while_the_next_is_saved(start, save):
    policy = OpenAIPolicy(start(slots=1).url, "m", retries=0)
    for version in 1, 2:
        load_weights(policy, save(version, "one"), version)
        save(version + 1, "one")
        assert said(policy(HELLO)) == f"base + adapter {version} as {version}"


@pytest.mark.parametrize("evictor", ["another policy", "an older call", "a load that was undone"])
def test_the_newest_adapter_is_not_trusted_once_another_may_have_evicted_it(start, save, slow_call, evictor):
    policy = OpenAIPolicy((server := start(slots=1)).url, "m", retries=0)
    load_weights(policy, save(1), 1)
    finish = slow_call(server, policy) if evictor == "an older call" else None
    load_weights(policy, save(2, "one"), 2)
    if evictor == "another policy":
        load_weights(OpenAIPolicy(server.url, "m"), save(9), 9)
    elif finish:
        finish()
        eventually(lambda: len(server.adapters) == 1)
    else:
        (broken := start()).load = lambda *_: (500, {})
        with pytest.raises(PolicyError):
            load_weights(policy, save(9), 9, servers=[server.url, broken.url])
    save(3, "one")
    with pytest.raises(PolicyError, match="overwritten") as raised:
        policy(HELLO)
    assert raised.value.kind == "policy_unavailable"


def test_a_folder_may_be_deleted_once_it_is_loaded(server, policy, save, slow_call):
    load_weights(policy, folder := save(1), 1)
    finish = slow_call(server, policy)
    shutil.rmtree(folder)
    load_weights(policy, save(2), 2)
    assert said(finish()) == "base + adapter 1 as 1"


# Restarts


@pytest.mark.parametrize("checks_names", [True, False])
def test_a_server_that_has_restarted_gets_its_adapter_back(server, policy, save, checks_names):
    load_weights(policy, save(1), 1)
    server.restart()
    server.checks_names = checks_names
    with ThreadPoolExecutor(8) as threads:
        completions = list(threads.map(policy, [HELLO] * 8))
    assert set(map(said, completions)) == {"base + adapter 1 as 1"}
    assert any("had lost the adapter '1'" in str(completion.asked_again) for completion in completions)


def test_one_worker_gets_its_adapter_back_while_another_is_down(start, save):
    restarted, down = start(), start()
    load_weights(policy := OpenAIPolicy(restarted.url, "m"), save(1), 1, servers=[down.url, restarted.url])
    restarted.restart()
    down.refusals = dict.fromkeys(["/v1/models", "/v1/load_lora_adapter", "/load_lora_adapter"], HANG_UP)
    assert said(policy(HELLO)) == "base + adapter 1 as 1"


@pytest.mark.parametrize("change", ["overwritten", "deleted"])
def test_an_adapter_whose_folder_has_changed_is_not_given_back(box, tasks, server, policy, save, change):
    load_weights(policy, folder := save(1, "one"), 1)
    save(2, "one") if change == "overwritten" else shutil.rmtree(folder)
    server.restart()
    with pytest.raises(RunAborted, match=r"lost the adapter '1'.*the folder has changed"):
        Runner(box.url, policy).run(tasks[:1])
    assert server.adapters == {}


def test_after_any_load_a_plain_measure_notices_a_restart_at_its_first_call(box, tasks, server, policy):
    load_weights(policy, "whole", 1)
    server.restart()
    summary = measure(Runner(box.url, policy), tasks=tasks[:1], repeats=1).summary
    assert "has restarted" in str(summary)
    assert len(server.peer.sent("POST", "/v1/chat/completions")) == 1


# Whole models too


def test_whole_models_and_adapters_can_follow_each_other(server, policy, save):
    load_weights(policy, save(1), 1)
    load_weights(policy, "whole", 2)
    assert said(policy(HELLO)) == "whole as 2"
    assert server.adapters == {}
    load_weights(policy, save(3), 3)
    assert said(policy(HELLO)) == "whole + adapter 3 as 3"


def test_a_call_to_an_adapter_does_not_go_on_over_another_whole_model(server, policy, save, slow_call):
    load_weights(policy, save(1), 1)
    finish = slow_call(server, policy)
    load_weights(policy, "whole", 2)
    assert said(finish()) == "whole as 2"


def test_a_whole_model_that_fails_to_load_leaves_the_adapter_in_use(server, policy, save):
    load_weights(policy, save(1), 1)
    server.refusals = dict.fromkeys(["/collective_rpc", "/update_weights_from_disk"], (400, {}))
    with pytest.raises(PolicyError):
        load_weights(policy, "whole", 2)
    assert said(policy(HELLO)) == "base + adapter 1 as 1"


def test_an_adapter_does_not_answer_on_a_server_that_has_lost_the_whole_model_under_it(server, policy, save):
    load_weights(policy, "whole", 1)
    load_weights(policy, save(2), 2)
    server.restart()
    with pytest.raises(PolicyError, match="'default' where '1' were due"):
        policy(HELLO)


def test_an_adapter_does_not_hide_the_whole_model_that_another_run_left(server, policy, save):
    load_weights(OpenAIPolicy(server.url, "m"), "whole", 37)
    load_weights(policy, save(1), 0)
    with pytest.raises(PolicyError, match="'37' where 'default' were due"):
        policy(HELLO)


# Collectors and measurements


def test_rows_and_the_log_name_each_adapters_version(box, tasks, policy, save, tmp_path):
    with Collector(Runner(box.url, policy), tasks[:4], n=2, groups=1, log=tmp_path / "log") as collector:
        for label in "default", "1", "2":
            assert {row["weight_versions"][0]["version"] for row in next(collector).rows()} == {label}
            with collector.updating(wait=False):
                load_weights(policy, save(collector.step), collector.step)
    assert '"version": "2"' in json.dumps(jsonl((tmp_path / "log").read_text()))


@pytest.mark.parametrize(("loaded", "error"), [(None, "'default' where"), (2, "'2' where"), (3, None)])
def test_a_resumed_run_goes_on_only_with_the_adapter_of_its_step(box, tasks, server, policy, save, loaded, error):
    with Collector(Runner(box.url, policy), tasks[:4], n=2, groups=1) as collector:
        while collector.step < 3:
            next(collector)
        state = collector.state_dict()
    policy = OpenAIPolicy(server.url, "m")
    with Collector(Runner(box.url, policy), tasks[:4], n=2, groups=1) as collector:
        collector.load_state_dict(state)
        if loaded:
            load_weights(policy, save(loaded), loaded)
        if error:
            with pytest.raises(RunAborted, match=f"{error} version 3 was due"):
                next(collector)
        else:
            assert {said(turn.completion) for turn in turns(next(collector).groups)} == {"base + adapter 3 as 3"}


def test_a_new_run_can_start_from_an_adapter(box, tasks, policy, save):
    load_weights(policy, save(37), 37)
    with Collector(Runner(box.url, policy), tasks[:4], n=2, groups=1) as collector:
        assert {said(turn.completion) for turn in turns(next(collector).groups)} == {"base + adapter 37 as 37"}


@pytest.mark.parametrize(("second", "warns"), [(1, False), (2, True)])
def test_a_resumed_measurement_warns_only_if_the_version_has_changed(box, tasks, server, save, tmp_path, second, warns):
    for repeats, version in (1, 1), (2, second):
        load_weights(policy := OpenAIPolicy(server.url, "m"), save(version), version)
        run = measure(Runner(box.url, policy), tasks=tasks[:2], repeats=repeats, out=tmp_path / "log", resume=True)
    assert ("2 sets of weights answered it" in str(run.summary)) == warns
    assert "models answered it" not in str(run.summary)


# Copies and names


@pytest.mark.parametrize("copied", [pickle.dumps, copy.copy, copy.deepcopy])
def test_a_policy_that_has_a_copy_takes_whole_models_but_no_adapter(server, policy, save, copied):
    copied(policy)
    with pytest.raises(InvalidRequest, match="Use a new OpenAIPolicy"):
        load_weights(policy, save(1), 1)
    assert server.adapters == {}
    load_weights(policy, "whole", 1)


def test_a_policy_that_has_an_adapter_cannot_be_pickled(policy, save):
    load_weights(policy, save(1), 1)
    with pytest.raises(InvalidRequest, match="the copy would sample from other weights"):
        pickle.dumps(policy)
    load_weights(policy, save(2), 2)


@pytest.mark.parametrize("name", ["model", "temperature", "max_tokens"])
def test_a_setting_cannot_be_changed_to_no_effect(name):
    with pytest.raises(AttributeError, match="make a new OpenAIPolicy"):
        setattr(OpenAIPolicy("http://127.0.0.1:1", "m"), name, "other")


def test_measure_on_sglang_measures_the_adapter_that_it_names(cli, sglang, save, tmp_path):
    sglang.load("my-adapter", save(1))
    flags = "--policy", sglang.url, "--model", "my-adapter", "--limit", 4, "--out", tmp_path / "log"
    result = cli("measure", "--sandbox", "--json", *flags)
    episodes = [record for record in jsonl((tmp_path / "log").read_text()) if "turns" in json.dumps(record)]
    assert json.loads(result.out)["retried"] == {}
    assert '"reasoning": "base + adapter 1"' in json.dumps(episodes)
    assert '"reasoning": "base"' not in json.dumps(episodes)


def test_sglangs_base_model_does_not_answer_for_an_adapter_that_it_has_lost(sglang, save):
    sglang.load("my-adapter", save(1))
    policy = OpenAIPolicy(sglang.url, "my-adapter", retries=0)
    policy(HELLO)
    sglang.restart()
    with pytest.raises(PolicyError, match="There is no my-adapter"):
        policy(HELLO)


@pytest.mark.parametrize("first_reply", [None, (500, {"object": "error", "type": "malformed_tool_call"})])
def test_sglangs_base_model_does_not_answer_for_a_name_that_it_does_not_have(box, tasks, sglang, first_reply):
    if first_reply:
        sglang.refusals["/v1/chat/completions"] = first_reply
    summary = measure(Runner(box.url, OpenAIPolicy(sglang.url, "my-adapter")), tasks=tasks[:2]).summary
    assert summary.graded == 0
    assert "it has no model 'my-adapter', and its base model would answer" in summary.warnings[0]


@pytest.mark.parametrize(
    "name", ["m", "default", "", "Org/Big-8B", "big-8b", "/hub/models--Org--Big-8B/snapshots/abc/"]
)
@pytest.mark.parametrize("base", ["base", "whole"])
def test_sglangs_base_model_keeps_its_ordinary_names(sglang, name, base):
    if base == "whole":
        load_weights(OpenAIPolicy(sglang.url, "m"), "whole", 1)
    policy = OpenAIPolicy(sglang.url, name)
    assert policy(HELLO).reasoning == base
    sglang.peer.requests.clear()
    policy(HELLO)
    assert len(sglang.peer.requests) == 1


@pytest.mark.parametrize("options", [{"model": "any:mine"}, {"model": "any", "lora_path": "mine"}])
def test_sglangs_own_ways_to_name_an_adapter_cost_no_request(sglang, save, options):
    sglang.load("mine", save(1))
    assert OpenAIPolicy(sglang.url, **options)(HELLO).reasoning == "base + adapter 1"
    assert len(sglang.peer.requests) == 1


@pytest.mark.parametrize("listing", [(404, {}), {"data": [{"id": "other", "owned_by": "gateway"}]}])
def test_a_gateway_in_front_of_sglang_has_its_own_names(sglang, listing):
    sglang.refusals["/v1/models"] = listing
    assert OpenAIPolicy(sglang.url, "alias")(HELLO).reasoning == "base"


def test_a_name_that_could_not_be_checked_is_a_fault(sglang):
    sglang.refusals["/v1/models"] = 503, {}
    with pytest.raises(PolicyError, match="/v1/models") as raised:
        OpenAIPolicy(sglang.url, "my-adapter", retries=0)(HELLO)
    assert raised.value.kind == "policy_unavailable"


def test_other_endpoints_get_no_extra_request(peer):
    server = peer(lambda _: chat('The model wrote "matched_stop".'))
    OpenAIPolicy(server.url, "my-adapter")(HELLO)
    assert len(server.requests) == 1
