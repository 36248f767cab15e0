"""Sampling for training, and changing an inference server's weights. The vllm and sglang suites use the real ones."""

import itertools
import json
import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import HANG_UP, chat, eventually, jsonl, program

from graphjin_env import (
    Completion,
    Episode,
    InvalidRequest,
    OpenAIPolicy,
    PolicyError,
    RunAborted,
    Runner,
    StepState,
    batched,
    by_stage,
)
from graphjin_env.evaluation import load_run, measure
from graphjin_env.sandbox import Solver
from graphjin_env.training import Collector, load_weights

STATE = StepState(
    "step-1",
    observation={"messages": [{"role": "user", "content": "hi"}], "response_format": {"type": "json_object"}},
)
solve = Solver()


def spans(*labels):
    return [{"version": str(label), "start": start, "end": start + 1} for start, label in enumerate(labels)]


def sampled(*labels):
    return chat(program(""), prompt_token_ids=[1], token_ids=[2] * len(labels), weight_versions=spans(*labels))


class Server:
    """The routes of vLLM or SGLang. `refusals` replaces the reply to some paths.

    As vLLM, it loses its weights when it is asked for a folder that is `unreadable`, and drops that connection.
    """

    def __init__(self, peer, owner="vllm", refusals=()):
        self.owner, self.refusals, self.label, self.paused = owner, dict(refusals), "default", False
        self.folder, self.unreadable, self.dropped = "/first", set(), None
        self.peer = peer(self.respond)
        self.url = self.peer.url

    def respond(self, request):
        path = request.path.partition("?")[0]
        if request.connection is self.dropped:
            return HANG_UP
        if path in self.refusals:
            return self.refusals[path]
        if path == "/v1/models":
            return {"data": [{"id": "m", "owned_by": self.owner, "root": "/first"}]}
        if path == "/v1/chat/completions":
            return sampled(self.label)
        if path == "/collective_rpc":
            self.folder = request.json["kwargs"]["weights_path"]
            if self.folder in self.unreadable:
                self.folder, self.dropped = None, request.connection
                return 500, {"error": "no such folder"}
        self.paused = path.startswith("/pause") or (self.paused and path not in ("/resume", "/continue_generation"))
        self.label = request.json.get("new_version") or request.json.get("weight_version") or self.label
        return {"success": True}

    @property
    def chats(self):
        return [request.json for request in self.peer.sent("POST", "/v1/chat/completions")]


@pytest.fixture(autouse=True)
def beside_a_folder(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))
    os.mkdir("folder")


def test_train_leaves_no_sampling_option_to_the_checkpoint(peer):
    server = Server(peer)
    OpenAIPolicy(server.url, "m", train=True)(STATE)
    plain = {"temperature": 1, "top_p": 1, "top_k": -1, "min_p": 0, "repetition_penalty": 1}
    assert plain.items() <= server.chats[0].items()
    assert "response_format" not in server.chats[0]


def test_the_users_options_win_over_those_for_training(peer):
    server = Server(peer)
    OpenAIPolicy(server.url, "m", train=True, response_format=True, temperature=0.7, cache_salt="mine")(STATE)
    assert {"temperature": 0.7, "cache_salt": "mine"}.items() <= server.chats[0].items()
    assert "response_format" in server.chats[0]


@pytest.mark.parametrize(("options", "expected"), [({}, None), ({"train": True}, 1), ({"temperature": 0.7}, 0.7)])
def test_a_completion_and_its_record_keep_the_temperature_that_was_asked_for(box, tasks, peer, options, expected):
    [[episode]] = Runner(box.url, OpenAIPolicy(Server(peer).url, "m", **options)).run(tasks[:1], 1)
    record = episode.to_json()
    assert Episode.from_json(record).turns[0].completion.temperature == expected
    assert ("temperature" in record["turns"][0]["completion"]) == (expected is not None)


def test_a_temperature_must_be_a_number():
    with pytest.raises(InvalidRequest, match="temperature must be a number"):
        OpenAIPolicy("http://127.0.0.1:1", "m", temperature="0.7")
    with pytest.raises(ValueError, match="temperature must be finite"):
        Completion("", temperature=float("nan"))


@pytest.mark.parametrize("seed", [-1, 0, 42])
def test_no_seed_makes_a_groups_attempts_equal(box, tasks, peer, seed):
    server = Server(peer)
    Runner(box.url, OpenAIPolicy(server.url, "m", train=True, seed=seed)).run(tasks[:1], 4)
    assert len({request["seed"] for request in server.chats}) == len(server.chats) >= 4


def test_each_version_of_each_collector_has_one_salt_of_its_own(box, tasks, peer):
    server, salts = Server(peer), []
    runner = Runner(box.url, OpenAIPolicy(server.url, "m", train=True))
    for _ in range(2):
        with Collector(runner, tasks[:4], n=2, groups=2) as collector:
            for _ in itertools.islice(collector, 2):
                salts.append({request["cache_salt"] for request in server.chats})
                server.peer.requests.clear()
    assert [len(of_a_batch) for of_a_batch in salts] == [1, 1, 1, 1]
    assert len(set.union(*salts)) == 4


def test_a_load_changes_the_salt_outside_a_run_too(peer):
    server = Server(peer)
    policy = OpenAIPolicy(server.url, "m", train=True)
    policy(STATE)
    load_weights(policy, "folder", 1)
    policy(STATE)
    assert server.chats[0]["cache_salt"] != server.chats[1]["cache_salt"]


def test_a_reply_without_ids_stops_a_training_run(box, tasks, peer):
    router = peer(lambda _: chat(program("")))
    with pytest.raises(RunAborted, match="sglang-router drops"):
        Runner(box.url, OpenAIPolicy(router.url, "m", train=True)).run(tasks[:1])


def test_a_pickled_policy_still_trains(peer):
    server = Server(peer)
    pickle.loads(pickle.dumps(OpenAIPolicy(server.url, "m", train=True)))(STATE)
    assert "cache_salt" in server.chats[0]


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        ({"message": "max_tokens=9000 cannot be greater than max_model_len=8192", "param": "max_tokens"}, "refused"),
        ({"message": "It is larger than the context window", "param": "max_completion_tokens"}, "refused"),
        ({"message": "Requested token count exceeds the model's maximum context length of 8192 tokens"}, "refused"),
        ({"message": "This model's maximum context length is 9001 tokens", "param": "max_tokens"}, "overflow"),
    ],
)
def test_a_token_limit_that_fills_the_context_is_a_mistake_in_the_set_up(peer, error, kind):
    with pytest.raises(PolicyError) as raised:
        OpenAIPolicy(peer(lambda _: (400, {"error": error})).url, "m", max_tokens=9000)(STATE)
    assert raised.value.kind.endswith(kind)


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (sampled(3, 4), spans(3, 4)),
        (chat("") | {"metadata": {"weight_version": "4", "weight_versions": spans(3, 4)}}, spans(3, 4)),
        (chat("") | {"metadata": {"weight_version": "4"}}, None),
        (chat("", weight_versions=[{"version": "3"}]), None),
    ],
)
def test_the_servers_spans_are_kept(peer, reply, expected):
    assert OpenAIPolicy(peer(lambda _: reply).url, "m")(STATE).weight_versions == expected


def test_spans_are_asked_for_once_a_server_shows_that_it_has_them(peer):
    server = peer(lambda _: chat("", weight_versions=None))
    policy = OpenAIPolicy(server.url, "m")
    policy(STATE)
    policy(STATE)
    assert ["return_weight_versions" in request.json for request in server.requests] == [False, True]


def test_spans_reach_rows_metrics_and_records(box, tasks):
    def policy(state):
        return Completion(solve(state), weight_versions=spans(0, 1) if state.repeat == 1 else spans(1))

    with Collector(Runner(box.url, policy), tasks[:1], n=4, groups=1) as collector:
        batch = next(collector)
    assert [row["weight_versions"] for row in batch.rows()] == [spans(0, 1), spans(1), spans(1), spans(1)]
    assert batch.metrics["rows_that_span_an_update"] == 0.25
    assert Episode.from_json(batch.groups[0][0].to_json()) == batch.groups[0][0]


def test_measure_warns_when_several_sets_of_weights_answered(box, tasks, tmp_path):
    runner = Runner(box.url, lambda state: Completion(solve(state), weight_versions=spans(state.repeat)))
    measure(runner, tasks=tasks[:2], out=tmp_path / "run.jsonl")
    assert "3 sets of weights answered it" in load_run(tmp_path / "run.jsonl").summary.warnings[0]


def test_one_model_for_each_stage_is_one_checkpoint(box, tasks):
    def labelled(label):
        return lambda state: Completion(solve(state), weight_versions=spans(label))

    run = measure(Runner(box.url, by_stage(labelled("default"), executor=labelled(7))), tasks=tasks[:2])
    assert "sets of weights" not in str(run.summary)


def test_an_update_without_the_wait_begins_while_a_call_is_in_flight(box, tasks):
    updated, in_flight = threading.Event(), []

    def policy(state):
        if state.episode_id == "step-2":
            in_flight.append(state)
            updated.wait()
        return solve(state)

    with Collector(Runner(box.url, policy, concurrency=1), tasks[:4], n=1, groups=1, staleness=1) as collector:
        next(collector)
        eventually(lambda: in_flight)
        with collector.updating(wait=False):
            updated.set()
        assert [row["version"] for row in next(collector).rows(stage="all")] == [0, 1]


@pytest.mark.parametrize("owner", ["vllm", "sglang"])
@pytest.mark.parametrize("suffix", ["", "/v1", "/v1/chat/completions"])
def test_a_load_labels_the_weights_and_goes_on(peer, owner, suffix):
    server = Server(peer, owner)
    load_weights(OpenAIPolicy(server.url + suffix, "m"), "folder", 7)
    assert server.label == "7"
    assert not server.paused


@pytest.mark.parametrize(
    ("owner", "path", "reply"),
    [
        ("vllm", "/collective_rpc", (500, {"error": "no such folder"})),
        ("vllm", "/reset_prefix_cache", {"success": False}),
        ("sglang", "/update_weights_from_disk", (400, {"success": False})),
    ],
)
def test_a_failed_load_does_not_leave_the_server_paused(peer, owner, path, reply):
    server = Server(peer, owner, {path: reply})
    with pytest.raises(PolicyError, match=path):
        load_weights(OpenAIPolicy(server.url, "m"), "folder", 1)
    assert not server.paused


@pytest.mark.parametrize(
    ("unreadable", "folder", "label", "outcome"),
    [
        (["/new"], "/last", "1", "gone back to the weights '1'"),
        (["/new", "/last"], "/first", "default", "gone back to the weights 'default'"),
        (["/new", "/last", "/first"], None, "1", "restart it"),
    ],
)
def test_after_a_failed_load_vllm_gets_the_latest_weights_that_still_load(peer, unreadable, folder, label, outcome):
    server = Server(peer)
    policy = OpenAIPolicy(server.url, "m")
    load_weights(policy, "/last", 1)
    server.unreadable.update(unreadable)
    with pytest.raises(PolicyError, match=f"no such folder.*{outcome}"):
        load_weights(policy, "/new", 2)
    assert server.folder == folder
    assert server.label == label
    assert not server.paused


def test_a_folder_that_was_overwritten_is_not_loaded_again_under_its_old_label(peer):
    server = Server(peer)
    policy = OpenAIPolicy(server.url, "m")
    load_weights(policy, "/same", 1)
    server.unreadable.add("/same")
    with pytest.raises(PolicyError):
        load_weights(policy, "/same", 2)
    asked = [request.json["kwargs"]["weights_path"] for request in server.peer.sent("POST", "/collective_rpc")]
    assert asked == ["/same", "/same", "/first"]


@pytest.mark.parametrize(
    ("owner", "refusals", "remedy"),
    [
        ("vllm", {"/pause": (404, {})}, "VLLM_SERVER_DEV_MODE=1"),
        ("sglang", {"/pause_generation": (401, {})}, "--admin-api-key"),
        ("llamacpp", {}, "neither vLLM nor SGLang"),
    ],
)
def test_a_server_that_cannot_load_weights_is_told_what_it_needs(peer, owner, refusals, remedy):
    with pytest.raises(PolicyError, match=remedy):
        load_weights(OpenAIPolicy(Server(peer, owner, refusals).url, "m"), "folder", 1)


def test_behind_a_router_each_worker_loads_with_the_policys_key(peer):
    router, *workers = (Server(peer, "sglang") for _ in range(3))
    load_weights(OpenAIPolicy(router.url, "m", api_key="admin"), "folder", 1, servers=[one.url for one in workers])
    assert [server.label for server in (router, *workers)] == ["default", "1", "1"]
    assert {request.headers["Authorization"] for request in workers[0].peer.requests} == {"Bearer admin"}


@pytest.mark.parametrize("stale", ["default", "1", "9"])
def test_a_replica_that_missed_its_update_stops_the_run(box, tasks, peer, stale):
    server = Server(peer)
    policy = OpenAIPolicy(server.url, "m", train=True)
    for version in 9, 2:  # a rollback
        load_weights(policy, "folder", version)
    server.label = stale
    with pytest.raises(RunAborted, match="a replica missed its update"):
        Runner(box.url, policy).run(tasks[:1])


def test_a_call_that_began_before_a_load_may_be_answered_by_the_old_weights(peer):
    worker = Server(peer)

    def respond(_):
        load_weights(policy, "folder", "b", servers=[worker.url])
        return sampled("a", "b")

    policy = OpenAIPolicy(peer(respond).url, "m", train=True)
    load_weights(policy, "folder", "a", servers=[worker.url])
    assert policy(STATE).weight_versions == spans("a", "b")


def test_load_weights_needs_an_endpoint():
    with pytest.raises(InvalidRequest, match="takes an OpenAIPolicy"):
        load_weights(solve, "folder", 1)


@pytest.mark.parametrize(("follows", "verdict"), [(True, "follow the temperature"), (False, "ignore the temperature")])
@pytest.mark.parametrize("sampled_at", [{1.0: -2.5, 0.5: -30}, {1.0: -30, 0.5: -2.5}])
def test_the_doctors_verdict_on_logprobs_does_not_depend_on_the_sampled_token(cli, peer, follows, verdict, sampled_at):
    def respond(request):
        """vLLM lists the sampled token first, in place of the last of the likeliest."""
        temperature = request.json.get("temperature", 1.0)
        logprobs = [sampled_at[temperature], *(-gap / (temperature if follows else 1) for gap in (0, 0.1, 0.2, 0.3))]
        first = {"logprob": logprobs[0], "top_logprobs": [{"logprob": logprob} for logprob in logprobs]}
        return chat("yes", prompt_token_ids=[1], token_ids=[2], logprobs={"content": [first]})

    result = cli("doctor", "--sandbox", "--json", "--policy", peer(respond).url, "--model", "m")
    assert json.loads(result.out)["policy"]["checks"]["logprobs"] == verdict


def first_batch(box, tasks, policy, state=None, before=lambda collector: None):
    with Collector(Runner(box.url, policy), tasks[:4], n=2, groups=1) as collector:
        if state:
            collector.load_state_dict(state)
        before(collector)
        return next(collector)


@pytest.fixture
def state_at_step_5(box, tasks):
    with Collector(Runner(box.url, solve), tasks[:4], n=2, groups=1) as collector:
        list(itertools.islice(collector, 5))
        return collector.state_dict()


def on_threads(policy):
    return batched(lambda states: list(ThreadPoolExecutor().map(policy, states)))


@pytest.mark.parametrize("wrap", [lambda policy: policy, lambda policy: lambda state: policy(state), on_threads])
def test_a_collectors_calls_sample_for_training_and_no_others_do(box, tasks, peer, wrap):
    server = Server(peer)
    policy = wrap(OpenAIPolicy(server.url, "m"))
    first_batch(box, tasks, policy)
    for request in server.chats:
        assert request["return_token_ids"]
        assert request["cache_salt"]
        assert "response_format" not in request
    server.peer.requests.clear()
    Runner(box.url, policy).run(tasks[:1])
    assert server.chats[0].keys() == {"model", "messages", "response_format", "return_weight_versions"}


def test_the_training_log_says_how_the_policy_sampled(box, tasks, peer, tmp_path):
    with Collector(Runner(box.url, OpenAIPolicy(Server(peer).url, "m")), tasks[:1], log=tmp_path / "log") as collector:
        next(collector)
    assert jsonl((tmp_path / "log").read_text())[0]["provenance"]["policy"]["options"]["top_k"] == -1


@pytest.mark.parametrize("refusal", [None, (400, {"error": {"message": "Unknown parameter: 'top_k'"}})])
def test_an_endpoint_that_cannot_sample_for_training_is_told_about_train_false(box, tasks, peer, refusal):
    url = peer(lambda request: (refusal if "top_k" in request.json else None) or chat(program(""))).url
    policy = OpenAIPolicy(url, "m")
    policy(STATE)
    with pytest.raises(RunAborted, match="`train=False`"):
        first_batch(box, tasks, policy)
    assert first_batch(box, tasks, OpenAIPolicy(url, "m", train=False)).rows()


@pytest.mark.parametrize("label", ["default", "7", "4"])
def test_a_resumed_run_refuses_a_server_that_holds_other_weights(box, tasks, peer, state_at_step_5, label):
    server = Server(peer)
    server.label = label
    with pytest.raises(RunAborted, match=r"version 5 was due.*load_weights"):
        first_batch(box, tasks, OpenAIPolicy(server.url, "m"), state_at_step_5)


def test_it_goes_on_once_it_has_loaded_its_checkpoint(box, tasks, peer, state_at_step_5):
    policy = OpenAIPolicy(Server(peer).url, "m")
    batch = first_batch(box, tasks, policy, state_at_step_5, lambda one: load_weights(policy, "/w", one.step))
    assert {row["weight_versions"][0]["version"] for row in batch.rows()} == {"5"}


def test_a_new_run_refuses_the_weights_that_another_run_left_unless_it_has_chosen_them(box, tasks, peer):
    server = Server(peer)
    server.label, policy = "37", OpenAIPolicy(server.url, "m")
    with pytest.raises(RunAborted, match="'37' where version 0 was due"):
        first_batch(box, tasks, policy)
    load_weights(policy, "/w", version=37)
    assert first_batch(box, tasks, policy).rows()


def test_a_restart_is_noticed_under_a_loader_of_the_users_own(box, tasks, peer):
    server = Server(peer)
    with Collector(Runner(box.url, OpenAIPolicy(server.url, "m")), tasks[:4], n=2, groups=1) as collector:
        for server.label in "0", "1":
            next(collector)
        server.label = "default"
        with pytest.raises(RunAborted, match="restarted"):
            next(collector)


def test_after_a_rollback_a_replica_with_later_weights_is_refused(peer):
    server = Server(peer)
    policy = OpenAIPolicy(server.url, "m")
    load_weights(policy, "/w", version=3)
    server.label = "7"
    with pytest.raises(PolicyError, match="replica"):
        policy(STATE)


SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
INDEX = "model.safetensors.index.json"


def saved(folder, names, index=None):
    for name in names:
        (folder / name).write_text(index or json.dumps({"weight_map": dict(zip("ab", SHARDS, strict=True))}))
    return folder


@pytest.mark.parametrize(
    ("names", "index"),
    [(SHARDS[:1], None), (SHARDS, None), ([SHARDS[1], INDEX], None), ([INDEX], None), ([*SHARDS, INDEX], '{"wei')],
)
def test_a_folder_that_is_not_whole_is_refused_before_the_server_is_touched(peer, tmp_path, names, index):
    server = Server(peer)
    with pytest.raises(PolicyError, match="it lacks"):
        load_weights(OpenAIPolicy(server.url, "m"), saved(tmp_path, names, index), version=1)
    assert server.peer.requests == []


def test_a_whole_folder_of_shards_is_loaded(peer, tmp_path):
    server = Server(peer)
    load_weights(OpenAIPolicy(server.url, "m"), saved(tmp_path, [*SHARDS, INDEX]), version=1)
    assert server.label == "1"


def test_a_load_carries_the_password_of_the_policys_url(peer):
    server = Server(peer)
    load_weights(OpenAIPolicy(server.url.replace("//", "//u:p@"), "m"), "/w", version=1)
    assert {request.headers["authorization"] for request in server.peer.requests} == {"Basic dTpw"}


@pytest.mark.parametrize("position", [0, 1])
def test_a_collector_refuses_the_held_out_side(sandbox, position):
    runners = [Runner(sandbox(step=True, split="auto:0.8").url, solve)]
    held_out = sandbox(step=True, split="auto:0.8", side="eval")
    runners.insert(position, Runner(held_out.url, solve))
    with pytest.raises(InvalidRequest, match=f"{held_out.url} serves the held-out side.*GJ_ENV_SIDE=train"):
        Collector(runners, runners[0].tasks())
