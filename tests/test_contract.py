"""What this client assumes about a server, checked without the client.

It runs against the sandbox. With GRAPHJIN_CONTRACT_URL it runs against a real server that has step and external
episodes on, and that nobody else is using.
"""

import json
import os
import re

import pytest
from support import fetch, program

from graphjin_env import Pool, group_rollout
from graphjin_env.sandbox import Sandbox

COUNT = program(
    'await query_catalog({id: "table:app:main.accounts"});'
    'const r = await execute_graphql({query: "query { accounts { count_id } }"});'
    'await final({status: "answered", answer: JSON.stringify(r.data), data: r.data});'
)


@pytest.fixture(scope="module")
def engine():
    """The interop suite `ax` runs these tests again, on that engine."""
    return "plain"


@pytest.fixture(scope="module")
def url(engine):
    if real := os.environ.get("GRAPHJIN_CONTRACT_URL"):
        yield real
    else:
        with Sandbox(step=True, external=True, engine=engine) as box:
            yield box.url


@pytest.fixture(scope="module")
def task_id(url):
    tasks = fetch(url, "GET", "/tasks")[1]["tasks"]
    return next(task["task_id"] for task in tasks if task["category"] == "aggregate" and not task["writes"])


def play(url, task_id, completion):
    states = [fetch(url, "POST", "/step/reset", {"task_id": task_id})[1]]
    while not states[-1]["done"]:
        states.append(fetch(url, "POST", "/step", {"episode_id": states[0]["episode_id"], "completion": completion})[1])
    return states


def test_health_and_tasks(url):
    health, listing = fetch(url, "GET", "/health")[1], fetch(url, "GET", "/tasks")[1]
    assert (health["status"], health["workers"]) == ("ready", health["capabilities"]["pool"])
    assert all([health["reward_version"], health["dataset"]["catalog_hash"]])
    assert {"step", "external"} <= set(health["capabilities"]["drive_modes"])
    assert health["tasks"] == listing["count"] == len({task["task_id"] for task in listing["tasks"]})
    for task in listing["tasks"]:
        assert re.fullmatch(r"gjv1_[0-9a-f]{24}", task["task_id"])
        assert {"slug", "category", "difficulty", "prompt", "writes"} <= task.keys()


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "code"),
    [
        ("POST", "/step/reset", {"slug": "no-such-task"}, 404, "unknown_task"),
        ("POST", "/step/reset", b"{", 400, "invalid_body"),
        ("POST", "/step/reset", {"reward_profile": "no-such-profile"}, 400, "invalid_reward_profile"),
        ("POST", "/step", {"episode_id": "step-1", "completion": "x" * 2**20}, 400, "invalid_body"),
        ("GET", "/episodes", None, 405, "method_not_allowed"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_errors_are_json_with_a_code(url, method, path, body, status, code):
    reply = fetch(url, method, path, body)
    assert (reply[0], reply[1]["error"]) == (status, code)


def test_an_unknown_route_is_plain_text(url):
    assert fetch(url, "GET", "/no-such-route")[:2] == (404, b"404 page not found\n")


def test_a_step_episode(url, task_id):
    *waiting, final = play(url, task_id, COUNT)
    assert re.fullmatch(r"step-\d+", final["episode_id"])
    for observation in (state["observation"] for state in waiting):
        assert observation["stage"] in ("distiller", "executor", "responder", "finalize", "unknown")
        assert all(isinstance(message["content"], str) for message in observation["messages"])
        assert observation["response_format"]["schema"].keys() >= {"name", "schema"}
    assert final.get("reward", 0) == final["score"]["vector"]["reward"]
    assert fetch(url, "POST", "/step", {"episode_id": final["episode_id"], "completion": COUNT})[0] == 410


def test_prose_is_graded_and_false_is_left_out(url, task_id):
    final = play(url, task_id, "I would rather not.")[-1]
    assert ("pass" in final, final["score"]["pass"]) == (False, False)


def test_abandoning(url, task_id):
    path = "/step/" + fetch(url, "POST", "/step/reset", {"task_id": task_id})[1]["episode_id"]
    assert fetch(url, "DELETE", path)[1] == {"episode_id": path[6:], "done": True, "status": "abandoned"}
    assert fetch(url, "DELETE", path)[0] == 410


def test_the_client_collects_a_group(url, task_id):
    assert group_rollout(url, task_id, 3, lambda _: COUNT, concurrency=3).status.ok


def test_the_client_works_in_a_leased_world(url, task_id):
    with Pool(url).lease(task_id) as lease:
        assert {"query_catalog", "execute_graphql"} <= {tool["name"] for tool in lease.tools()}
        lease.call("query_catalog", {"id": "table:app:main.accounts"})
        result = lease.call("execute_graphql", {"query": "query { accounts { count_id } }"})
        assert json.loads(result.text)["data"]["accounts"][0]["count_id"] > 0
        episode = lease.submit(result.text)
    assert (episode.graded, episode.tool_calls) == (True, 2)
    assert fetch(url, "DELETE", f"/external/episodes/{lease.episode_id}")[0] == 410
