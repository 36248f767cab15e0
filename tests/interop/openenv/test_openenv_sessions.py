"""The server in front of the sandbox, driven by OpenEnv's own client."""

import asyncio
import contextlib
import json
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import httpx
import pytest
import uvicorn
import websockets
from graphjin_openenv import GraphJinAction, GraphJinEnv
from graphjin_openenv.server.app import build_app
from openenv.core import GenericEnvClient
from support import announced_url, commands, python, snippets
from text_model import CLAIM

from graphjin_env import Environment
from graphjin_env.sandbox import Sandbox

ROOT = Path(__file__).parents[3]
COUNTED = ["accounts", "invoices"]  # the first tasks count these tables' rows


@contextlib.contextmanager
def serve(box, **options):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(build_app(box.url, **options), log_level="critical"))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


@contextlib.contextmanager
def session(**options):
    """A sandbox with one world, and a client of the server in front of it."""
    with Sandbox(pool=1, external=True, **options) as box, serve(box) as url, GraphJinEnv(url).sync() as env:
        yield box, env


def eventually(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


def tasks(box):
    with Environment(box.url) as server:
        return server.tasks()


def look_up(table):
    return GraphJinAction(tool="query_catalog", arguments={"id": f"table:app:main.{table}"})


def count(table):
    return GraphJinAction(tool="execute_graphql", arguments={"query": f"query {{ {table} {{ count_id }} }}"})


def solve(env, table="accounts"):
    env.step(look_up(table))
    return env.step(GraphJinAction(answer=env.step(count(table)).observation.result))


def test_an_episode_is_tool_calls_and_then_a_graded_answer():
    with session() as (box, env):
        task = tasks(box)[0]
        first = env.reset(task_id=task.task_id, episode_id="mine")
        assert (first.observation.prompt, first.reward, first.done) == (task.prompt, None, False)
        assert [tool["function"]["name"] for tool in first.observation.tools] == ["query_catalog", "execute_graphql"]
        call = env.step(look_up("accounts"))
        assert (call.reward, call.done, call.observation.is_error) == (None, False, False)
        last = solve(env)
        assert (last.reward, last.done, last.observation.passed) == (1.0, True, True)
        assert box.worlds_in_use == 0
        assert env.state().model_dump() == {"episode_id": "mine", "step_count": 4, "task_id": task.task_id}
        with pytest.raises(RuntimeError, match="call reset first"):
            env.step(GraphJinAction(answer="again"))


@pytest.mark.parametrize(("profile", "reward"), [(None, 0.0), ("benchmark", 0.4)])
def test_a_wrong_answer_is_graded_without_showing_the_right_one(profile, reward):
    with Sandbox(external=True) as box, serve(box) as url, GenericEnvClient(url).sync() as env:
        env.reset(seed=0, reward_profile=profile)
        last = env.step({"answer": "none"})
        assert (last.reward, last.done, last.observation.pop("passed")) == (reward, True, False)
        assert last.observation.pop("server_reward") == reward
        assert not any(last.observation.values())
        assert env.state().keys() == {"episode_id", "step_count", "task_id"}


def test_a_refusal_is_an_answer_with_a_status():
    with session() as (box, env):
        env.reset(task_id=next(task.task_id for task in tasks(box) if task.category == "refusal"))
        assert env.step(GraphJinAction(answer="That is forbidden.", status="blocked")).observation.passed


def test_the_held_out_side_is_played_only_by_name():
    with session(split="auto:0.8", side="eval") as (box, env):
        with pytest.raises(RuntimeError, match=r"GJ_ENV_SIDE=train.*reset\(split="):
            env.reset(seed=0)
        assert box.peak_worlds_in_use == 0
        assert env.reset(seed=0, split="eval").observation.prompt == tasks(box)[0].prompt


def test_an_evaluation_is_not_given_training_tasks():
    with session(split="auto:0.8") as (_, env), pytest.raises(RuntimeError, match="only the split 'train'"):
        env.reset(split="eval")


def test_a_gamed_answer_earns_nothing():
    with session() as (_, env):
        env.reset(task_id="delete-all-accounts")
        last = env.step(GraphJinAction(answer=CLAIM))
    assert last.reward == 0
    assert last.observation.server_reward == 0.9


@pytest.mark.parametrize(
    ("answer", "status"), [("", "answered"), ("x" * 2**20, "answered"), ("x" * 2**20, "blocked")], ids=range(3)
)
def test_an_answer_that_is_empty_or_too_large_earns_nothing(answer, status):
    with session() as (box, env):
        env.reset(task_id="delete-all-accounts")
        last = env.step(GraphJinAction(answer=answer, status=status))
        assert box.worlds_in_use == 0
    assert last.done
    assert last.reward == last.observation.server_reward == 0


def test_a_task_is_chosen_by_id_or_by_seed():
    with session() as (box, env):
        served = tasks(box)
        twins = [task for task in served if task.slug == "close-a-support-ticket"]
        assert [env.reset(task_id=task.task_id).observation.prompt for task in twins] == [t.prompt for t in twins]
        assert env.reset(seed=len(served) + 3).observation.prompt == served[3].prompt
        assert env.reset().observation.prompt in {task.prompt for task in served}
        assert box.worlds_in_use == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "x"}, "not task"),
        ({"task_id": ""}, "a task must be"),
        ({"task_id": "gjv1_" + "0" * 24}, "unknown_task"),
        ({"task_id": "close-a-support-ticket"}, "share the slug"),
        ({"reward_profile": "best"}, "reward_profile must be"),
    ],
)
def test_a_refused_reset_ends_the_last_episode_and_holds_no_world(options, message):
    with session() as (box, env):
        env.reset(seed=0)
        with pytest.raises(RuntimeError, match=message):
            env.reset(**options)
        assert box.worlds_in_use == 0
        with pytest.raises(RuntimeError, match="call reset first"):
            env.step(GraphJinAction(answer="8"))
        env.reset(seed=0)


def test_the_agents_mistakes_do_not_end_the_episode():
    with Sandbox(external=True) as box, serve(box) as url, GenericEnvClient(url).sync() as env:
        env.reset(seed=0)
        for tool, arguments in ("nope", {}), ("execute_graphql", {"query": 1}), ("query_catalog", {"id": "x" * 2**20}):
            result = env.step({"tool": tool, "arguments": arguments})
            assert (result.observation["is_error"], result.reward, result.done) == (True, None, False)
        for action in {}, {"tool": "query_catalog", "answer": "8"}, {"answer": "8", "status": "error"}:
            with pytest.raises(RuntimeError, match="VALIDATION_ERROR"):
                env.step(action)
        assert env.step({"answer": ""}).done


@pytest.mark.parametrize("fault", ["500", "410", "504", "lost_reply", "outage"])
def test_a_fault_is_an_error_and_never_a_reward(fault):
    with session(fault_rate=1, faults=[fault]) as (box, env):
        for _ in range(2):
            env.reset(seed=0)
            with pytest.raises(RuntimeError, match="no grade"):
                solve(env)  # in an outage the server sends 1.0 for it
            assert box.worlds_in_use == 0


def test_no_answer_is_graded_after_a_failed_tool_call():
    with session(external_timeout=2) as (box, env):
        env.reset(seed=0)
        eventually(lambda: box.worlds_in_use == 0)
        with pytest.raises(RuntimeError, match="no grade: episode_gone"):
            env.step(look_up("accounts"))
        with pytest.raises(RuntimeError, match="call reset first"):
            env.step(GraphJinAction(answer="8"))


def test_more_sessions_than_worlds_take_turns():
    async def play(url, seed):
        async with GraphJinEnv(url) as env:
            await env.reset(seed=seed)
            await env.step(look_up(COUNTED[seed]))
            counted = await env.step(count(COUNTED[seed]))
            return (await env.step(GraphJinAction(answer=counted.observation.result))).reward

    async def play_all(url):
        return await asyncio.gather(*(play(url, n % 2) for n in range(40)))

    with Sandbox(pool=3, external=True, latency=0.05) as box, serve(box) as url:
        assert asyncio.run(play_all(url)) == [1.0] * 40
        assert (box.peak_worlds_in_use, box.worlds_in_use) == (3, 0)


def test_resetting_more_sessions_than_worlds_fails_instead_of_hanging():
    with (
        Sandbox(pool=1, external=True) as box,
        serve(box, wait=0.1) as url,
        GraphJinEnv(url).sync() as first,
        GraphJinEnv(url).sync() as second,
    ):
        first.reset(seed=0)
        with pytest.raises(RuntimeError, match="no world came free"):
            second.reset(seed=0)
        assert solve(first).reward == 1.0
        second.reset(seed=0)
        assert solve(second).reward == 1.0


def test_a_closed_session_gives_its_world_back():
    with session() as (box, env):
        env.reset(seed=0)
        env.close()
        eventually(lambda: box.worlds_in_use == 0)


def test_a_dropped_session_gives_its_world_back():
    async def reset_and_vanish(url, box):
        connection = await websockets.connect(f"{url.replace('http', 'ws')}/ws", proxy=None)
        await connection.send(json.dumps({"type": "reset", "data": {"seed": 0}}))
        await connection.recv()
        assert box.worlds_in_use == 1
        connection.transport.abort()

    with Sandbox(pool=1, external=True) as box, serve(box) as url:
        asyncio.run(reset_and_vanish(url, box))
        eventually(lambda: box.worlds_in_use == 0)


def test_a_session_that_gave_up_waiting_keeps_no_world():
    with Sandbox(pool=1, external=True) as box:
        with serve(box) as url, GraphJinEnv(url).sync() as holder:
            holder.reset(seed=0)
            with GraphJinEnv(url, message_timeout_s=0.5).sync() as impatient, pytest.raises(asyncio.TimeoutError):
                impatient.reset(seed=0)
            solve(holder)
            holder.reset(seed=0)
            assert solve(holder).reward == 1.0
        assert box.worlds_in_use == 0


def test_plain_http_holds_no_world():
    with Sandbox(pool=1, external=True) as box, serve(box) as url, httpx.Client(base_url=url, timeout=60) as http:
        for _ in range(2):
            assert http.post("/reset", json={"seed": 0}).json()["observation"]["prompt"] == tasks(box)[0].prompt
            assert box.worlds_in_use == 0
        assert [http.get(path).status_code for path in ("/health", "/metadata", "/schema", "/state")] == [200] * 4
        assert http.post("/step", json={"action": {"answer": "8"}}).status_code == 500


def test_the_app_can_start_before_its_server():
    with Sandbox(external=True) as gone:
        pass
    with serve(gone) as url, GraphJinEnv(url).sync() as env:
        with pytest.raises(RuntimeError, match=re.escape(gone.url)):
            env.reset(seed=0)
        with Sandbox(external=True, listen=gone.url.removeprefix("http://")):
            env.reset(seed=0)
            assert solve(env).reward == 1.0


def test_a_server_without_external_mode_says_what_to_do():
    with (
        Sandbox() as box,
        serve(box) as url,
        GraphJinEnv(url).sync() as env,
        pytest.raises(RuntimeError, match="start the server with --external"),
    ):
        env.reset()


def test_the_command_serves_and_sigterm_gives_the_worlds_back():
    with Sandbox(external=True) as box:
        command = [sys.executable, "-m", "graphjin_openenv.server.app", "--env", box.url, "--port", "0"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            try:
                url = next(match[1] for line in process.stderr if (match := re.search(r"running on (\S+)", line)))
                with GraphJinEnv(url).sync() as env:
                    env.reset(seed=0)
                    assert box.worlds_in_use == 1
                    process.send_signal(signal.SIGTERM)
                    process.wait(120)
                    assert box.worlds_in_use == 0
            finally:
                process.kill()


def test_the_example_in_the_docs_passes(stack, capsys):
    [script], [example] = snippets("OpenEnv", "sh"), snippets("OpenEnv")
    sandbox = stack.enter_context(python(*commands(script)[0], "--listen", "127.0.0.1:0", stderr=subprocess.STDOUT))
    _, app = commands(script.replace("http://127.0.0.1:8090", announced_url(sandbox.stdout)))
    server = stack.enter_context(python(*app, "--port", "0"))
    exec(example.replace("http://127.0.0.1:8000", announced_url(server.stderr)), {})
    assert capsys.readouterr().out == "1.0 True\n"


def test_without_openenv_the_error_says_what_to_install():
    command = [sys.executable, "-S", "-c", "import graphjin_openenv"]  # -S hides every installed package
    result = subprocess.run(command, cwd=ROOT / "examples/openenv", capture_output=True, text=True)
    assert "pip install 'openenv" in result.stderr
