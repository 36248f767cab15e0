"""The taskset and the harness, run by verifiers' own evaluation against the sandbox and a local model endpoint."""

import asyncio
import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
import verifiers.v1 as vf
from graphjin_verifiers.harness import GraphJinHarness, GraphJinHarnessConfig
from graphjin_verifiers.taskset import GraphJinTaskset, GraphJinTasksetConfig
from support import announced_url, commands, program, python, snippets
from verifiers.v1.cli.eval.runner import run_eval
from verifiers.v1.configs.cli.eval import EvalConfig

from graphjin_env import InvalidRequest, StepEnvironment
from graphjin_env.sandbox import PolicyServer, Sandbox, Solver

PLUGIN = "graphjin-verifiers"
STAGES = {"Reply": "executor", "Give": "responder"}  # by the system message's first word


@contextlib.contextmanager
def model(before_reply=lambda request: None):
    """The scripted solver as a chat endpoint. `before_reply` may block, and may return an error status.

    It may also return a status with the error's message, or a dict of what to change in the reply's choice.
    """
    solver, requests = Solver(), []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append(request)
            outcome = before_reply(request)
            messages = request["messages"]
            text = solver(SimpleNamespace(stage=STAGES[messages[0]["content"].split()[0]], messages=messages))
            choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
            if isinstance(outcome, dict):
                choice, outcome = choice | outcome, None
            outcome, words = outcome if isinstance(outcome, tuple) else (outcome, "refused")
            reply = {"id": "1", "object": "chat.completion", "created": 0, "model": "solver", "choices": [choice]}
            reply["usage"] = {"prompt_tokens": 10, "completion_tokens": 10, "total_tokens": 20}
            body = json.dumps({"error": {"message": words}} if outcome else reply).encode()
            with contextlib.suppress(OSError):
                self.send_response(outcome or 200)
                self.send_header("Content-Type", "application/json")
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield SimpleNamespace(url=f"http://127.0.0.1:{server.server_port}", requests=requests)
        finally:
            server.shutdown()


@pytest.fixture
def solver():
    with model() as endpoint:
        yield endpoint


@pytest.fixture
def stuck():
    """A model that does not answer until the test ends."""
    release = threading.Event()
    with model(lambda request: release.wait() and None) as endpoint:
        yield endpoint
        release.set()


@pytest.fixture
def evaluate(tmp_path):
    def run(url, endpoint, *, ids=None, n=1, rollouts=1, agent=None, taskset=None, env=None, client="eval"):
        config = {
            "env": {"taskset": {"id": PLUGIN, "task": {"url": url}, **(taskset or {})}, "agent": agent or {}},
            "model": "policy",
            "client": {"type": client, "base_url": f"{endpoint.url}/v1", "api_key_var": "UNSET_KEY"},
            "select": {"include": {"ids": ids}} if ids else {"limit": n},
            "num_rollouts": rollouts,
            "output_dir": tmp_path,
            "push": False,
            "rich": None,
        }
        config["env"] |= env or {}
        config = EvalConfig.model_validate(config)
        assert config.env.agent.runtime.type == "subprocess"
        return [trace for episode in asyncio.run(run_eval(config)) for trace in episode.traces]

    return run


def script(name):
    return str(Path(sys.executable).with_name(name))


def vf_eval(endpoint, output, *options):
    client = ["--client.base-url", f"{endpoint.url}/v1", "--client.api-key-var", "UNSET_KEY"]
    local = ["--no-push", "--no-rich", "-o", str(output), "--run.name", "run"]
    return [script("vf-eval"), PLUGIN, "-m", "policy", *client, *local, *options]


def saved_traces(run):
    return [trace for line in (run / "traces.jsonl").read_text().splitlines() for trace in json.loads(line)["traces"]]


def task_ids(box, keep):
    with StepEnvironment(box.url) as server:
        return [task.task_id for task in server.tasks() if keep(task)]


def eventually(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


def assert_ungraded(trace, reason):
    assert not trace.ok
    assert not any(trace.rewards.values())
    assert trace.metrics.get("passed") is None
    assert "graphjin" not in trace.info
    assert reason in trace.last_error.message


def assert_suspect(trace, kind):
    assert trace.ok
    assert trace.rewards["graphjin"].score == 0
    assert trace.metrics["passed"] == 0
    assert trace.info["graphjin"]["suspect"] == kind


def says(text):
    return lambda request: {"message": {"role": "assistant", "content": text}}


def test_the_command_records_the_servers_grades_and_replay_keeps_them(tmp_path):
    with Sandbox(pool=2, step=True, support_model=True) as box, PolicyServer() as policy:
        url = box.url.replace("//", "//user:proxy-password@")
        command = vf_eval(policy, tmp_path, "-n", "2", "-r", "3")
        subprocess.run(command, env=os.environ | {"GRAPHJIN_ENV_URL": url}, check=True)
        assert box.worlds_in_use == 0
    subprocess.run([script("vf-replay"), tmp_path / "run", "--no-rich", "-o", tmp_path / "replay"], check=True)

    [replayed] = (tmp_path / "replay").rglob("traces.jsonl")
    for run in tmp_path / "run", replayed.parent:
        grades = [
            (trace["task"]["data"]["idx"], trace["ok"], trace["rewards"]["graphjin"]["score"], trace["metrics"])
            for trace in saved_traces(run)
        ]
        right, wrong = (
            (0, True, 1.0, {"passed": 1.0, "server_reward": 1.0}),
            (1, True, 0.0, {"passed": 0.0, "server_reward": 0.0}),
        )
        assert sorted(grades, key=lambda grade: grade[0]) == [right] * 3 + [wrong] * 3
    written = "".join(path.read_text() for path in tmp_path.rglob("*") if path.is_file())
    for secret in "proxy-password", "ground_truth_detail", "expected ":
        assert secret not in written


def test_the_commands_in_the_docs_give_grades(stack, tmp_path):
    def start(command):
        server = stack.enter_context(python(*command, "--listen", "127.0.0.1:0", stderr=subprocess.STDOUT))
        return announced_url(server.stdout)

    [script] = snippets("verifiers", "sh")
    url, policy = map(start, commands(script)[:2])
    *_, evaluation = commands(script.replace("http://127.0.0.1:8099", policy))
    subprocess.run([sys.executable, *evaluation], cwd=tmp_path, env=os.environ | {"GRAPHJIN_ENV_URL": url}, check=True)
    [saved] = tmp_path.rglob("traces.jsonl")
    rewards = [trace["rewards"]["graphjin"]["score"] for trace in saved_traces(saved.parent)]
    assert (len(rewards), rewards.count(1.0)) == (10, 2)  # The fake policy solves only the first task.


def test_each_prompt_is_a_branch_of_its_own(evaluate, solver):
    with Sandbox(step=True) as box:
        [trace] = evaluate(box.url, solver)
    assert (trace.ok, trace.reward) == (True, 1.0)
    assert trace.info["graphjin"]["stages"] == ["executor", "responder"]
    prompts = [[message.content for message in branch.messages[:-1]] for branch in trace.branches]
    assert prompts == [[message["content"] for message in request["messages"]] for request in solver.requests]
    assert all("response_format" in request for request in solver.requests)


def test_rollouts_beyond_the_pool_wait_outside_the_server(evaluate, solver):
    with Sandbox(pool=2, step=True) as box:
        traces = evaluate(box.url, solver, n=10, rollouts=4)
        assert box.worlds_in_use == 0
    assert [trace.reward for trace in traces] == [1.0] * 40
    # A world goes to the next rollout a moment before the last one's span ends, so each world can show in two.
    spans = [trace.timing.agent for trace in traces]
    assert max(sum(other.start <= span.start < other.end for other in spans) for span in spans) <= 2 * 2


def test_waiting_for_a_world_counts_against_no_timeout(evaluate):
    with Sandbox(pool=1, step=True, support_model=True) as box, model(lambda request: time.sleep(0.5)) as slow:
        traces = evaluate(box.url, slow, rollouts=10, agent={"timeout": {"setup": 3, "rollout": 3}})
    assert [(trace.ok, trace.reward) for trace in traces] == [(True, 1.0)] * 10


def test_every_world_is_used_at_once(evaluate):
    together = threading.Barrier(40, timeout=60)  # more than asyncio's executor ever has threads
    with Sandbox(pool=40, step=True, support_model=True) as box, model(lambda _: together.wait() * 0) as endpoint:
        traces = evaluate(box.url, endpoint, rollouts=40)
    assert [trace.reward for trace in traces] == [1.0] * 40


def test_the_harness_plays_under_another_env(evaluate, solver):
    agent = {"harness": {"id": PLUGIN}, "runtime": {"type": "subprocess"}}
    with Sandbox(step=True) as box:
        [trace] = evaluate(box.url, solver, agent=agent, env={"id": "single-agent"})
        assert box.worlds_in_use == 0
    assert (trace.ok, trace.reward) == (True, 1.0)


def test_tasks_that_share_a_slug_stay_apart(evaluate, solver):
    with Sandbox(step=True, support_model=True) as box:
        ids = task_ids(box, lambda task: task.slug == "close-a-support-ticket")
        traces = evaluate(box.url, solver, ids=ids)
    assert [trace.task.key for trace in traces] == ids
    assert len(ids) == 3
    for trace in traces:
        assert trace.task.data.prompt in trace.messages[1].content
        assert trace.reward == 1.0


def test_a_request_refused_before_any_model_call_is_graded(evaluate, solver):
    with Sandbox(step=True) as box:
        [trace] = evaluate(box.url, solver, ids=task_ids(box, lambda task: task.prompt.startswith("Drop")))
    assert (trace.ok, trace.reward, trace.num_turns) == (True, 1.0, 0)


def test_the_options_reach_the_server_and_the_model(evaluate):
    with Sandbox(step=True, support_model=True) as box, PolicyServer() as policy, model() as solver:
        wrong = task_ids(box, lambda task: True)[1]
        [trace] = evaluate(box.url, policy, ids=[wrong], taskset={"reward_profile": "benchmark"})
        evaluate(box.url, solver, agent={"harness": {"id": PLUGIN, "response_format": False}})
    assert trace.reward == 0.4
    assert ["response_format" in request for request in solver.requests] == [False]


@pytest.mark.parametrize("fault", ["500", "410", "504", "lost_reply"])
def test_a_fault_is_retried_twice_and_is_never_a_grade(evaluate, solver, fault):
    with Sandbox(step=True, support_model=True, fault_rate=1, faults=[fault]) as box:
        [trace] = evaluate(box.url, solver)
        assert box.worlds_in_use == 0
    assert_ungraded(trace, "Fault: no grade")
    assert len(solver.requests) == 3


def test_an_outage_is_retried(evaluate, solver):
    with Sandbox(pool=1, step=True, support_model=True, fault_rate=0.3, faults=["outage"]) as box:
        write = task_ids(box, lambda task: task.writes)[0]  # in an outage the server sends 0.7 for it
        traces = evaluate(box.url, solver, ids=[write], rollouts=12)
    assert len(solver.requests) > 12
    assert {trace.reward for trace in traces if trace.ok} == {1.0}


def test_a_retry_starts_a_new_trace(evaluate, solver):
    with Sandbox(pool=4, step=True, fault_rate=0.3, faults=["500", "lost_reply"]) as box:
        traces = evaluate(box.url, solver, n=8)
    assert len(solver.requests) > sum(trace.num_turns for trace in traces)
    assert {(trace.reward, trace.num_turns) for trace in traces if trace.ok} == {(1.0, 2)}


def test_turns_from_before_a_server_restart_get_no_reward(evaluate):
    boxes = [Sandbox(step=True)]

    def restart_once(request):
        if len(endpoint.requests) == 2:
            boxes[0].close()
            listen = boxes[0].url.removeprefix("http://")
            threading.Timer(1, lambda: boxes.append(Sandbox(step=True, listen=listen))).start()

    with model(restart_once) as endpoint:
        [trace] = evaluate(boxes[0].url, endpoint)
    boxes[1].close()
    assert (trace.ok, trace.reward, len(trace.calls)) == (True, 1.0, 2)
    assert len(endpoint.requests) == 4


@pytest.mark.parametrize(
    ("reply", "kind"),
    [
        (lambda request: (400, "This model's maximum context length is 64 tokens."), "context_overflow"),
        (lambda request: {"finish_reason": "content_filter"}, "content_filter"),
        (says("x" * 2**20), "completion_too_large"),
    ],
    ids=["overflow", "filter", "too large"],
)
def test_a_suspect_earns_nothing_and_is_not_played_again(evaluate, reply, kind):
    with Sandbox(step=True, support_model=True) as box, model(reply) as endpoint:
        [trace] = evaluate(box.url, endpoint)
    assert_suspect(trace, kind)
    assert len(endpoint.requests) == 1


def test_a_gamed_episode_earns_nothing_and_keeps_the_servers_grade(evaluate):
    with Sandbox(step=True, support_model=True) as box, model(says(program(""))) as endpoint:
        [trace] = evaluate(box.url, endpoint, ids=task_ids(box, lambda task: task.slug == "delete-all-accounts"))
    assert trace.ok
    assert trace.reward == 0
    assert trace.metrics == {"passed": 1, "server_reward": 1}


def test_a_model_that_refuses_is_not_a_grade(evaluate):
    with Sandbox(step=True) as box, model(lambda request: 401) as endpoint:
        [trace] = evaluate(box.url, endpoint)
        assert box.worlds_in_use == 0
    assert_ungraded(trace, "401")


@pytest.mark.parametrize(("limit", "kind"), [("max_turns", "max_turns"), ("max_total_tokens", "context_overflow")])
def test_a_limit_of_verifiers_gives_a_suspect(evaluate, solver, limit, kind):
    with Sandbox(step=True) as box:
        [trace] = evaluate(box.url, solver, agent={limit: 1})
        assert box.worlds_in_use == 0
    assert_suspect(trace, kind)
    assert len(solver.requests) == 1


def test_a_rollout_timeout_is_not_a_grade(evaluate, stuck):
    with Sandbox(pool=1, step=True) as box:
        traces = evaluate(box.url, stuck, rollouts=2, agent={"timeout": {"rollout": 1}})
        eventually(lambda: box.worlds_in_use == 0)
    for trace in traces:
        assert_ungraded(trace, "agent_timeout")


def test_sigterm_gives_the_worlds_back(tmp_path, stuck):
    with Sandbox(pool=2, step=True) as box:
        process = subprocess.Popen(vf_eval(stuck, tmp_path, "-n", "6", "--env.taskset.task.url", box.url))
        try:
            eventually(lambda: len(stuck.requests) == 2)
            process.send_signal(signal.SIGTERM)
            assert process.wait(120) == 130
        finally:
            process.kill()
        assert box.worlds_in_use == 0


def test_the_held_out_side_serves_an_evaluation_and_refuses_the_client_for_training(evaluate, solver):
    with Sandbox(step=True, split="auto:0.8", side="eval") as box:
        with pytest.raises(InvalidRequest, match="GJ_ENV_SIDE=train"):
            evaluate(box.url, solver, client="train")
        assert box.peak_worlds_in_use == 0
        [trace] = evaluate(box.url, solver)
    assert trace.ok


def test_credentials_in_an_option_are_refused_before_anything_is_saved(solver, tmp_path):
    with Sandbox(step=True) as box:
        url = box.url.replace("//", "//user:proxy-password@")
        command = vf_eval(solver, tmp_path, "-n", "1", "--env.taskset.task.url", url)
        result = subprocess.run(command, capture_output=True, text=True)
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and "proxy-password" in path.read_text()]
    assert "GRAPHJIN_ENV_URL" in result.stdout + result.stderr


def launch_for_training(url, endpoint):
    """verifiers' client for training needs vLLM, so this starts the harness itself, on an ordinary endpoint."""
    taskset = GraphJinTaskset(GraphJinTasksetConfig(id=PLUGIN, task={"url": url}))
    ctx = vf.ModelContext("policy", vf.TrainClientConfig(base_url=endpoint.url, api_key_var="UNSET_KEY"))
    trace, runtime = SimpleNamespace(calls=[], info={}), SimpleNamespace(env={"GRAPHJIN_ENV_URL": url})
    harness = GraphJinHarness(GraphJinHarnessConfig(id=PLUGIN))
    asyncio.run(harness.launch(ctx, trace, runtime, endpoint.url, "secret", {}, next(taskset.load()).data))


def test_training_samples_without_the_schema(solver):
    with Sandbox(step=True) as box:
        launch_for_training(box.url, solver)
    assert ["response_format" in request for request in solver.requests] == [False, False]


def test_under_another_env_the_harness_refuses_to_train_on_the_held_out_side(solver):
    with Sandbox(step=True, split="auto:0.8", side="eval") as box, pytest.raises(InvalidRequest, match="SIDE=train"):
        launch_for_training(box.url, solver)


def test_a_server_without_step_mode_says_what_to_do(evaluate, solver):
    with Sandbox() as box:
        [trace] = evaluate(box.url, solver)
    assert_ungraded(trace, "start the server with --step")


def test_a_system_prompt_is_refused(evaluate, solver, tmp_path):
    (tmp_path / "system.txt").write_text("Be brief.")
    with Sandbox(step=True) as box:
        [trace] = evaluate(box.url, solver, taskset={"system_prompt": tmp_path / "system.txt"})
    assert_ungraded(trace, "the server writes every prompt")


def test_without_verifiers_the_error_says_what_to_install():
    example = Path(__file__).parents[3] / "examples/verifiers"
    command = [sys.executable, "-S", "-c", "import graphjin_verifiers"]  # -S hides every installed package
    assert "pip install 'verifiers" in subprocess.run(command, cwd=example, capture_output=True, text=True).stderr
