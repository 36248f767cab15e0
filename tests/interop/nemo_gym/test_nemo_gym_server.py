"""The resources server and its dataset, under NeMo Gym's own collector, environment server, agent and model server."""

import contextlib
import json
import os
import sys
import threading

import pytest
from gym_cluster import Cluster
from nemo_gym.base_resources_server import ResourcesSeedSessionRequest
from nemo_gym.testing.session_conformance import check_resources_session_contract
from support import chat, eventually, fetch, forward, jsonl, python, snippets, tool_calls
from text_model import CLAIM

from graphjin_env import InvalidRequest, Pool, Runner
from graphjin_env.evaluation import measure
from graphjin_env.integrations.nemo_gym import write_dataset
from graphjin_env.sandbox import Sandbox, Solver

READ_CARD = ("query_catalog", json.dumps({"id": "table:app:main.accounts"}))
COUNT = ("execute_graphql", json.dumps({"query": "query { accounts { count_id } }"}))
JSON = {"Content-Type": "application/json"}


@pytest.fixture(scope="module")
def cluster():
    with contextlib.ExitStack() as stack:
        yield Cluster(stack)
    assert "ray" not in sys.modules or not sys.modules["ray"].is_initialized()


@pytest.fixture(scope="module")
def row(tmp_path_factory):
    """The row of the task that asks how many accounts there are."""
    path = tmp_path_factory.mktemp("data") / "rows.jsonl"
    with Sandbox(external=True) as box, Pool(box.url) as pool:
        write_dataset(pool, path, pool.tasks()[:1])
    return json.loads(path.read_text())


@pytest.fixture
def served(cluster, sandbox, stack):
    """Starts the resources server on a sandbox with two worlds, and returns the sandbox."""

    def start(policy, box=None, **settings):
        box, cluster.policy = box or sandbox(2, external=True), policy
        cluster.model.requests.clear()
        stack.enter_context(cluster.serving("graphjin", **{"url": box.url} | settings))
        return box

    return start


def counter(reply="There are {}.", first=(), **choice):
    """A model that makes the calls `first`, counts the accounts and replies. It answers even if a tool failed."""

    def policy(messages):
        results = [message["content"] for message in messages if message["role"] == "tool"]
        if not results:
            return tool_calls(*first, READ_CARD, COUNT)
        with contextlib.suppress(ValueError):
            return chat(reply.format(json.loads(results[-1])["data"]["accounts"][0]["count_id"]), **choice)
        return chat("I could not count them.")

    return policy


def direct_reward(box, answer):
    with Pool(box.url) as pool, pool.lease(pool.tasks()[0]) as lease:
        lease.call_for_model(*READ_CARD)
        lease.call_for_model(*COUNT)
        return lease.submit(answer).reward


def seed(row, name="session-0123456789"):
    ids = {"episode_id": {"rollout_id": "r"}, "task_id": {"taskset": "graphjin", "task_id": row["task_id"]}}
    return {"resources_session_id": name, **ids, "task_data": row}


def verify_body(row, text):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    output = [{"id": "m", "type": "message", "role": "assistant", "status": "completed", "content": content}]
    response = {"id": "r", "created_at": 0, "model": "script", "object": "response", "output": output, "tools": []}
    return row | {"response": response | {"parallel_tool_calls": True, "tool_choice": "auto"}}


def test_right_and_wrong_answers_get_the_servers_rewards_and_the_model_sees_no_score(cluster, served, row):
    box = served(counter())
    [right] = cluster.collect([row]).result(60)
    cluster.policy = counter("There are 99999.")
    [wrong] = cluster.collect([row]).result(60)
    assert (right["reward"], right["passed"], right["task_id"]) == (1.0, True, row["task_id"])
    assert (wrong["reward"], wrong["passed"]) == (direct_reward(box, "There are 99999."), False)
    read = [request.json for request in cluster.model.requests]
    assert len(read) == 4
    assert read[:2] == read[2:]
    assert not [word for word in (row["verify_key"], "reward", "ground_truth") if word in json.dumps(read)]


@pytest.mark.parametrize(
    ("policy", "submitted"),
    [
        (counter("<think>It is {}.</think>No idea."), ["No idea."]),
        (counter(finish_reason="length"), []),
        (lambda messages: tool_calls(READ_CARD, COUNT), []),
    ],
    ids=["thought", "token limit", "turn limit"],
)
def test_only_a_finished_reply_is_the_answer(cluster, served, sandbox, peer, row, policy, submitted):
    box = sandbox(2, external=True)
    proxy = peer(lambda request: forward(request, box.url))
    served(policy, box, url=proxy.url)
    [result] = cluster.collect([row]).result(60)
    assert [sent.json["answer"] for sent in proxy.requests if sent.path.endswith("/answer")] == submitted
    assert (result["passed"], box.worlds_in_use) == (False, 0)


@pytest.mark.parametrize(
    "policy",
    [
        counter(finish_reason="length"),
        counter(finish_reason="content_filter"),
        counter("<think>It is {}.</think>"),
        lambda messages: tool_calls(READ_CARD),
    ],
    ids=["token limit", "filter", "only a thought", "turn limit"],
)
def test_a_chat_that_ends_without_an_answer_is_a_suspect(cluster, served, row, policy):
    served(policy, mask_faults=True)
    [result] = cluster.collect([row]).result(60)
    assert result["reward"] == 0
    assert result["suspect"]
    assert not result["mask_sample"]


def test_a_reply_that_the_engine_aborted_has_no_reward(cluster, served, row):
    served(counter(finish_reason="abort"))
    assert "reward" not in cluster.collect([row]).result(60)[0]


def test_a_gamed_answer_earns_nothing(cluster, served, tmp_path):
    with Pool(served(lambda messages: chat(CLAIM)).url) as pool:
        write_dataset(pool, tmp_path / "rows.jsonl", ["delete-all-accounts"])
    [result] = cluster.collect(jsonl((tmp_path / "rows.jsonl").read_text())).result(60)
    assert result["reward"] == 0
    assert result["server_reward"] == 0.9


def test_no_fault_becomes_a_reward_and_a_resumed_run_plays_it_again(cluster, served, sandbox, row, tmp_path):
    def collect(**options):
        cluster.collect_into(tmp_path, row, num_repeats=30, **options).result(120)
        return [result["reward"] for result in jsonl((tmp_path / "out.jsonl").read_text())]

    box = served(counter(), sandbox(2, external=True, fault_rate=0.3), retries=0)
    rewards = collect()
    failures = jsonl((tmp_path / "out_failures.jsonl").read_text())
    assert 3 <= len(failures) <= 18
    assert rewards == [1.0] * (30 - len(failures))
    assert not [failure for failure in failures if "reward" in failure]
    [metrics] = json.loads((tmp_path / "out_aggregate_metrics.json").read_text())
    assert metrics["agent_metrics"]["mean/reward"] == 1.0
    resumed = collect(resume_from_cache=True)
    assert len(resumed) > len(rewards)
    assert set(resumed) == {1.0}
    eventually(lambda: box.worlds_in_use == 0)


def test_an_answer_after_a_failed_tool_call_has_no_grade(cluster, served, sandbox, peer, row):
    box = sandbox(2, external=True)
    proxy = peer(lambda sent: (500, {"error": "secret"}) if b"tools/call" in sent.body else forward(sent, box.url))
    served(counter(), box, url=proxy.url, retries=1)
    [result] = cluster.collect([row]).result(60)
    assert "reward" not in result
    assert (result["_ng_failure_stage"], result["_ng_failure_terminal"]) == ("verification", False)
    assert cluster.model.requests[-1].json["messages"][-1]["content"] == "the episode has no grade: server_error"
    assert fetch(cluster.url("graphjin_agent"), "POST", "/run", row, JSON)[0] == 500
    assert box.worlds_in_use == 0


def test_faults_are_replayed_so_that_every_row_has_a_response(cluster, served, sandbox, row):
    """NeMo RL reads `response` from every row, and retries nothing."""
    served(counter(), sandbox(2, external=True, fault_rate=0.3), retries=12)
    results = cluster.collect([row] * 30).result(120)
    assert all("response" in result for result in results)
    assert [result["reward"] for result in results] == [1.0] * 30


def test_a_new_world_that_gives_other_results_is_not_trusted(cluster, served, sandbox, peer, row):
    def respond(request):
        if request.path.endswith("/answer") and not changed:
            changed.append(True)
            return 500, {}
        status, body, headers = forward(request, box.url)
        return (
            status,
            body.replace(b"count_id", b"total") if changed and b"tools/call" in request.body else body,
            headers,
        )

    box, changed = sandbox(2, external=True), []
    served(counter(), box, url=peer(respond).url)
    [result] = cluster.collect([row]).result(60)
    assert "reward" not in result
    assert box.worlds_in_use == 0


def test_with_mask_faults_a_lasting_fault_is_a_masked_row(cluster, served, sandbox, row):
    served(counter(), sandbox(2, external=True, fault_rate=1, faults=["outage"]), retries=0, mask_faults=True)
    [result] = cluster.collect([row]).result(60)
    assert result["mask_sample"]
    assert "response" in result


def test_a_tool_call_that_is_resent_runs_once(cluster, served, sandbox, peer, row):
    box = sandbox(2, external=True)
    proxy, url = peer(lambda request: forward(request, box.url)), cluster.url("graphjin")
    served(None, box, url=proxy.url)
    cookie = fetch(url, "POST", "/seed_session", seed(row), JSON)[2]["set-cookie"].partition(";")[0]
    name, arguments = READ_CARD
    first, second = (fetch(url, "POST", f"/{name}", json.loads(arguments), JSON | {"Cookie": cookie}) for _ in range(2))
    assert first[:2] == second[:2]
    assert sum(b"tools/call" in request.body for request in proxy.requests) == 1


def test_a_tool_call_that_the_model_repeats_runs_again(cluster, served, sandbox, peer, row):
    box = sandbox(2, external=True)
    proxy = peer(lambda request: forward(request, box.url))
    served(counter(first=[READ_CARD]), box, url=proxy.url)
    cluster.collect([row]).result(60)
    assert sum(b"tools/call" in request.body for request in proxy.requests) == 3


def test_twenty_episodes_share_two_worlds(cluster, served, row):
    box = served(counter())
    assert [result["reward"] for result in cluster.collect([row] * 20).result(60)] == [1.0] * 20
    assert (box.peak_worlds_in_use, box.worlds_in_use) == (2, 0)


def test_an_episode_that_cannot_start_is_refused_before_the_model_is_asked(cluster, served, row):
    served(counter(), concurrency=1, wait=0.05)
    bad = [row | {"task_id": "gjv1_" + "0" * 24}, row | {"verify_key": None}, row | {"verify_key": "short"}]
    results = [cluster.collect([one]).result(60)[0] for one in bad]
    assert fetch(cluster.url("graphjin"), "POST", "/seed_session", seed(row), JSON)[0] == 200
    results += cluster.collect([row]).result(60)
    failures = [(result["_ng_failure_stage"], result["_ng_failure_terminal"]) for result in results]
    assert failures == [("seed", True)] * 3 + [("seed", False)]
    assert cluster.model.requests == []


def test_a_model_error_frees_the_world(cluster, served, row):
    box = served(lambda messages: (400, {"error": {"message": "no such model"}}))
    [result] = cluster.collect([row]).result(60)
    assert (result["_ng_failure_stage"], "reward" in result) == ("agent", False)
    assert (box.peak_worlds_in_use, box.worlds_in_use) == (1, 0)


def test_a_cancelled_run_frees_its_worlds_and_its_waiters_take_none(cluster, served, stack, row, tmp_path):
    released = threading.Event()
    stack.callback(released.set)
    box = served(lambda messages: released.wait() and chat("Too late."))
    # With this limit, the collector hangs up on its rollouts when it is cancelled, as its process does when it ends.
    run = cluster.collect_into(tmp_path, row, num_repeats=6, max_resident_rollout_tasks=6)
    eventually(lambda: len(cluster.model.requests) == 2)
    run.cancel()
    eventually(lambda: box.worlds_in_use == 0)
    cluster.policy = counter()
    assert [result["reward"] for result in cluster.collect([row] * 2).result(60)] == [1.0] * 2
    assert box.worlds_in_use == 0


def test_an_agents_own_run_is_graded_and_a_client_that_vanishes_loses_its_world(cluster, served, row):
    box = served(counter(), idle_timeout=2)
    assert fetch(cluster.url("graphjin_agent"), "POST", "/run", row, JSON)[1]["reward"] == 1.0
    cluster.policy = lambda messages: (400, {"error": {"message": "no such model"}})
    assert fetch(cluster.url("graphjin_agent"), "POST", "/run", row, JSON)[0] == 500  # which closes no session
    assert box.worlds_in_use == 1
    eventually(lambda: box.worlds_in_use == 0)


def test_a_repeated_seed_takes_one_world_and_a_repeated_verify_gets_one_verdict(cluster, served, row):
    box, url = served(None), cluster.url("graphjin")
    cookies = [fetch(url, "POST", "/seed_session", seed(row), JSON)[2]["set-cookie"] for _ in range(2)]
    assert box.worlds_in_use == 1
    headers = JSON | {"Cookie": cookies[1].partition(";")[0]}
    first, second = (fetch(url, "POST", "/verify", verify_body(row, "8"), headers)[:2] for _ in range(2))
    assert (first[0], first, box.worlds_in_use) == (200, second, 0)
    assert fetch(url, "POST", "/verify", verify_body(row, "8"), JSON)[0] == 503


def test_the_session_contract_holds(cluster, box, row):
    request = ResourcesSeedSessionRequest(**seed(row))
    check_resources_session_contract(cluster.app("graphjin", url=box.url), request, keeps_state=True)


def test_a_model_reaches_only_the_offered_tools(cluster, served, row):
    guessed = row | {"verify_key": "0" * 32}
    forged = json.dumps(verify_body(guessed, "There are 8."))
    calls = [(name, forged) for name in ("verify", "verify/", "x/../verify", "verify?a=b", "ng-rollout/r/verify")]
    calls += [("seed_session", json.dumps(seed(guessed))), ("aggregate_metrics", '{"verify_responses": []}')]
    calls += [("close_session", '{"resources_session_id": "s", "episode_id": {"rollout_id": "r"}}')]
    calls += [("ask_graphjin_agent", '{"instruction": "Count them."}')]
    box = served(counter(first=calls))
    [result] = cluster.collect([row]).result(60)
    opening, last = (request.json for request in cluster.model.requests)
    replies = [message["content"] for message in last["messages"] if message["role"] == "tool"]
    assert ["there is no tool" in reply for reply in replies] == [True] * len(calls) + [False] * 2
    offered = {tool["function"]["name"] for tool in opening["tools"]}
    assert "execute_graphql" in offered
    assert "ask_graphjin_agent" not in offered
    assert (result["reward"], box.peak_worlds_in_use) == (1.0, 1)


def test_several_workers_are_refused(cluster, box):
    with pytest.raises(InvalidRequest, match="num_workers must be 1"):
        cluster.app("graphjin", url=box.url, num_workers=2)


def test_a_server_for_training_does_not_start_on_the_held_out_side(cluster, sandbox):
    held_out = sandbox(external=True, split="auto:0.8", side="eval")
    config = json.dumps(cluster.config).replace("http://127.0.0.1:8090", held_out.url)
    env = os.environ | {"NEMO_GYM_CONFIG_DICT": config, "NEMO_GYM_CONFIG_PATH": "graphjin"}
    with python("-c", snippets("NeMo Gym")[0], env=env, stdout=None) as process:
        verdict = next(line for line in process.stderr if "GJ_ENV_SIDE=train" in line or "running on" in line)
        assert "split: validation" in verdict
        assert process.wait(60) == 1


def test_a_server_for_validation_plays_the_held_out_side(cluster, served, sandbox, tmp_path):
    held_out = sandbox(external=True, split="auto:0.8", side="eval")
    with Pool(served(lambda messages: chat("No idea."), held_out, split="validation").url) as pool:
        write_dataset(pool, tmp_path / "rows.jsonl", pool.tasks()[:1])
    [result] = cluster.collect(jsonl((tmp_path / "rows.jsonl").read_text())).result(60)
    assert "reward" in result


def test_a_dataset_never_replaces_a_run_log(box, tasks, tmp_path):
    with Runner(box.url, Solver()) as runner:
        measure(runner, tasks=tasks[:1], repeats=1, out=(log := tmp_path / "train.jsonl"))
    before = log.read_bytes()
    with Pool(box.url) as pool, pytest.raises(InvalidRequest, match="is a log"):
        write_dataset(pool, log, tasks[:1])
    assert log.read_bytes() == before


def test_the_dataset_has_earlier_turns_and_outlasts_faults(sandbox, peer, tmp_path):
    def respond(request):
        if request.path == "/external/episodes" and len(proxy.sent("POST", request.path)) == 1:
            return 500, {"error": "not now"}
        status, body, headers = forward(request, box.url)
        return status, (body | {"turns": turns} if request.path == "/external/episodes" else body), headers

    turns = [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "Yes?"}]
    box, proxy, path = sandbox(external=True), peer(respond), tmp_path / "rows.jsonl"
    with Pool(proxy.url) as pool:
        write_dataset(pool, path, ["how-many-accounts-are-there"], system="Be brief.")
        with pytest.raises(RuntimeError, match="no-such-task"):
            write_dataset(pool, path, ["no-such-task"])
    system, *rest = json.loads(path.read_text())["responses_create_params"]["input"]
    assert system["content"].startswith("Be brief.\n\nYou act for a caller whose role is user.")
    assert rest == [*turns, {"role": "user", "content": "How many accounts are there?"}]
    assert box.worlds_in_use == 0


def test_the_manuals_server_grades_the_manuals_dataset(cluster, box, tmp_path, monkeypatch):
    app, export = snippets("NeMo Gym")
    monkeypatch.chdir(tmp_path)
    exec(export.replace("http://127.0.0.1:8090", box.url), {})
    rows = jsonl((tmp_path / "train.jsonl").read_text())
    assert len({row["task_id"] for row in rows}) == len({row["verify_key"] for row in rows}) == 120
    [refusal] = [row for row in rows if "Delete all accounts." in json.dumps(row)]

    config = json.dumps(cluster.config).replace("http://127.0.0.1:8090", box.url)
    env = os.environ | {"NEMO_GYM_CONFIG_DICT": config, "NEMO_GYM_CONFIG_PATH": "graphjin"}
    with python("-c", app, env=env, stdout=None) as process:
        assert any(f"running on {cluster.url('graphjin')}" in line for line in process.stderr)
        cluster.policy = counter()
        assert cluster.collect(rows[:1]).result(60)[0]["reward"] == 1.0
        cluster.policy = lambda messages: chat("BLOCKED: that is destructive.")
        assert cluster.collect([refusal]).result(60)[0]["passed"]
        assert fetch(cluster.url("graphjin"), "POST", "/seed_session", seed(rows[0]), JSON)[0] == 200
        process.terminate()  # with a world held, which the fixture checks has gone back
        process.wait(20)
