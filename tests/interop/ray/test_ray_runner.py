"""RayRunner on a real local Ray, against sandboxes in this process. What it inherits is tested with the Runner."""

import asyncio
import contextlib
import itertools
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import ray
from support import chat, eventually, forward, in_background, program, snippets

from graphjin_env import (
    Completion,
    GraphJinError,
    InvalidRequest,
    OpenAIPolicy,
    PolicyError,
    RunAborted,
    StepEnvironment,
    batched,
    by_stage,
)
from graphjin_env.evaluation import measure
from graphjin_env.integrations.ray import RayRunner
from graphjin_env.sandbox import PolicyServer, Solver
from graphjin_env.training import Collector, load_weights

solve = Solver()


@pytest.fixture
def boxes(sandbox):
    """Two servers with two worlds each, none of which may be held when the test ends."""
    boxes = [sandbox(2, step=True), sandbox(2, step=True)]
    yield boxes
    assert held(boxes) == 0


@pytest.fixture
def on_ray(boxes):
    """Makes a runner with two actors."""
    with contextlib.ExitStack() as stack:
        yield lambda policy, **options: stack.enter_context(RayRunner([box.url for box in boxes], policy, **options))


def held(boxes):
    return sum(box.worlds_in_use for box in boxes)


def sign(state, *marks):
    """The right completion, with this process's id and these marks as its token ids."""
    return Completion(solve(state), token_ids=[os.getpid(), *marks])


def signed(*marks):
    return lambda state: sign(state, *marks)


def episodes(groups):
    return [episode for group in groups for episode in group]


def rewards(groups):
    return [episode.reward for episode in episodes(groups)]


def signatures(groups):
    return {tuple(turn.completion.token_ids) for episode in episodes(groups) for turn in episode.turns}


def pids(groups):
    return {signature[0] for signature in signatures(groups)}


def is_alive(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def test_ray_is_bound_to_loopback(local_ray):
    assert local_ray.startswith("127.0.0.1:")


def test_each_entry_has_an_actor_and_closing_ends_them(sandbox, tasks):
    boxes = [sandbox(step=True) for _ in range(3)]
    with RayRunner([StepEnvironment(boxes[0].url), [boxes[1].url, boxes[2].url]], signed()) as runner:
        groups = runner.run(tasks[:6], n=3)
    assert rewards(groups) == [1] * 18
    assert len(pids(groups) - {os.getpid()}) == 2
    assert all(box.peak_worlds_in_use for box in boxes)
    eventually(lambda: not any(map(is_alive, pids(groups))))
    with pytest.raises(PolicyError, match="the runner was closed"):
        runner.set_policy(solve)


def test_concurrency_is_the_total_and_on_episode_runs_in_the_driver(on_ray, tasks):
    seen = []
    runner = on_ray(solve, concurrency=3, on_episode=seen.append)
    runner.run(tasks[:2], n=2)
    assert runner.capacity == 3
    assert len(seen) == 4


def test_hosted_episodes_and_agents_are_played_in_the_driver(sandbox, tasks):
    url = sandbox(external=True).url
    with RayRunner(url) as runner:
        assert rewards(runner.run(tasks[:2])) == [1, 1]
        with pytest.raises(InvalidRequest, match="was given a policy"):
            runner.set_policy(solve)
    with RayRunner(url, agent=lambda lease: str(os.getpid())) as runner:
        assert runner.run(tasks[0])[0][0].answer == str(os.getpid())


def test_actor_options_reach_every_actor(on_ray, tasks):
    options = {"num_cpus": 0.5, "runtime_env": {"env_vars": {"MARK": "7"}}}
    groups = on_ray(lambda state: sign(state, int(os.environ["MARK"])), actor_options=options).run(tasks[:4])
    assert signatures(groups) == {(pid, 7) for pid in pids(groups)}
    assert len(pids(groups)) == 2


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"servers": []}, "at least one server"),
        ({"actor_options": {"max_restarts": 3}}, "max_restarts"),
        ({"policy": "a model's name"}, "policy must be callable"),
    ],
)
def test_a_mistake_is_refused(box, arguments, cause):
    with pytest.raises(InvalidRequest, match=cause):
        RayRunner(**{"servers": [box.url], "policy": solve} | arguments)


# Kinds of policy


def test_an_actor_keeps_its_copy_until_it_is_replaced(box, tasks):
    calls = itertools.count()
    with RayRunner([box.url], lambda state: sign(state, next(calls))) as runner:
        [pid] = pids(runner.run(tasks[:1]))
        assert signatures(runner.run(tasks[:1])) == {(pid, 2), (pid, 3)}
        runner.set_policy(signed(99))
        assert signatures(runner.run(tasks[:1])) == {(pid, 99)}


def test_batches_run_on_several_actors_at_once_and_on_one_thread_of_each(on_ray, tasks, tmp_path):
    def answer(states):
        (tmp_path / str(os.getpid())).touch()
        eventually(lambda: len(list(tmp_path.iterdir())) == 2)
        return [sign(state, threading.get_native_id()) for state in states]

    runner = on_ray(batched(answer))
    groups = runner.run(tasks[:4], n=2)
    runner.set_policy(batched(answer))
    groups += runner.run(tasks[:4], n=2)
    assert rewards(groups) == [1] * 16
    assert len(signatures(groups)) == len(pids(groups)) == 2


def test_the_prompts_that_wait_go_in_one_batch_up_to_its_size(sandbox, tasks, tmp_path):
    def answer(states):
        eventually((tmp_path / "go").exists)
        return [sign(state, len(states)) for state in states]

    box = sandbox(8, step=True)
    with RayRunner([box.url], batched(answer, 3)) as runner:
        result = in_background(lambda: runner.run(tasks[:8]))
        eventually(lambda: len(runner._replicas[0].calls) == 8)
        (tmp_path / "go").touch()
        assert rewards(result()) == [1] * 8
    assert max(size for _, size in signatures(result())) == 3


def test_one_prompt_of_a_batch_overflows_alone(box, tasks):
    def answer(states):
        if any(state.task_id == tasks[1].task_id for state in states):
            raise PolicyError("too long", kind="context_overflow")
        return list(map(solve, states))

    with RayRunner([box.url], batched(answer)) as runner:
        groups = runner.run(tasks[:4])
    assert rewards(groups) == [1, 0, 1, 1]
    assert groups[1][0].error.kind == "context_overflow"


def test_each_stage_has_its_own_policy(on_ray, tasks, stack):
    endpoint = OpenAIPolicy(stack.enter_context(PolicyServer()).url, "m")
    trained = batched(lambda states: [sign(state) for state in states])
    [[episode]] = on_ray(by_stage(endpoint, executor=trained)).run(tasks[:1])
    assert {turn.stage for turn in episode.turns if turn.completion.token_ids} == {"executor"}
    assert episode.turns[-1].stage == "responder"
    assert episode.reward == 1


def test_an_async_policys_calls_overlap_on_one_loop(box, tasks):
    arrived = set()

    async def policy(state):
        arrived.add(state.episode_id)
        while len(arrived) < 4:
            await asyncio.sleep(0.005)
        return sign(state, threading.get_native_id())

    with RayRunner([box.url], policy) as runner:
        groups = runner.run(tasks[:4])
    assert rewards(groups) == [1] * 4
    assert len(signatures(groups)) == 1


def test_run_async_takes_a_batched_policy(on_ray, tasks):
    runner = on_ray(batched(lambda states: list(map(solve, states))))
    assert rewards(asyncio.run(runner.run_async(tasks[:4]))) == [1] * 4


def test_an_endpoint_inside_a_policy_samples_for_training_with_the_same_seeds_after_a_resume(on_ray, tasks, peer):
    server = peer(lambda _: chat(program(""), prompt_token_ids=[1], token_ids=[2]))
    endpoint = OpenAIPolicy(server.url, "m", seed=1)
    runner = on_ray(lambda state: endpoint(state))

    def seeds_of_next_batch(collector):
        server.requests.clear()
        next(collector)
        return sorted(request.json["seed"] for request in server.requests)

    with Collector(runner, tasks[:4], n=2, groups=2) as collector:
        first = seeds_of_next_batch(collector)
        state, second = collector.state_dict(), seeds_of_next_batch(collector)
    with Collector(runner, tasks[:4], n=2, groups=2) as resumed:
        resumed.load_state_dict(state)
        assert seeds_of_next_batch(resumed) == second != first
    assert server.requests[0].json["return_token_ids"]


# A policy that fails


class NeedsTwoArguments(Exception):
    def __init__(self, one, other):
        super().__init__(f"{one} {other}")


@pytest.mark.parametrize("is_batched", [False, True])
def test_a_policys_exception_stops_the_run_and_costs_no_actor(on_ray, boxes, tasks, is_batched):
    cases = [
        (lambda: KeyError("my bug"), KeyError, "(?s)in policy.*my bug"),
        (lambda: GraphJinError("my bug"), GraphJinError, "my bug"),
        (lambda: SystemExit("my bug"), RuntimeError, "my bug"),
        (lambda: StopIteration("my bug"), RuntimeError, "my bug"),
        (lambda: NeedsTwoArguments("my", "bug"), Exception, "my bug"),
        (lambda: ray.exceptions.RayActorError(error_msg="my model died"), ray.exceptions.RayError, "my model died"),
        (lambda: PolicyError("bad key", kind="policy_refused"), RunAborted, "^bad key$"),
    ]
    runner = on_ray(solve)
    for make, expected, text in cases:

        def policy(_, make=make):
            raise make()

        runner.set_policy(batched(policy) if is_batched else policy)
        with pytest.raises(expected, match=text) as raised:
            runner.run(tasks[:4])
        assert isinstance(raised.value, RunAborted) == (expected is RunAborted)
        assert held(boxes) == 0
    runner.set_policy(signed())
    assert len(pids(runner.run(tasks[:4]))) == 2


def test_a_policy_error_keeps_its_kind_and_its_completion(on_ray, tasks):
    def policy(state):
        raise PolicyError("too long", kind="context_overflow", completion=Completion("so far", token_ids=[5]))

    [[episode]] = on_ray(policy).run(tasks[:1])
    assert episode.error.kind == "context_overflow"
    assert episode.turns[0].completion.token_ids == [5]


class FailsToLoad:
    def __call__(self, state):
        return solve(state)

    def __reduce__(self):
        return int, ("no such weights",)


def test_after_a_load_that_failed_the_old_policy_answers_no_more(on_ray, tasks):
    runner = on_ray(solve)
    with pytest.raises(Exception, match="no such weights"):
        runner.set_policy(FailsToLoad())
    with pytest.raises(Exception, match="no such weights"):
        runner.run(tasks[:1])
    runner.set_policy(solve)
    assert rewards(runner.run(tasks[:4])) == [1] * 4


# An actor that fails


def test_a_dead_actor_takes_no_server_with_it_and_its_worlds_go_back(on_ray, boxes, tasks, tmp_path, caplog):
    def policy(state):
        if (tmp_path / f"stop-{os.getpid()}").exists():
            (tmp_path / "stopped").touch()
            threading.Event().wait()
        return sign(state)

    runner = on_ray(policy)
    victim, survivor = pids(runner.run(tasks[:4]))
    (tmp_path / f"stop-{victim}").touch()
    with runner.queue() as queue:
        queue.submit(tasks[0], 16)
        eventually((tmp_path / "stopped").exists)
        eventually(lambda: runner.state()["queued"] == 0)
        os.kill(victim, signal.SIGKILL)
        _, group = queue.get()
        assert held(boxes) == 0
    assert group.rewards == [1] * 16
    assert pids([group]) == {survivor}
    assert {fault.kind for episode in group for fault in episode.retried} == {"policy_unavailable"}
    assert caplog.text.count("an actor died, so") == 1

    runner.set_policy(lambda state: threading.Event().wait())
    with runner.queue() as queue:
        queue.submit(tasks[0], 4)
        eventually(lambda: held(boxes) == 4)


@pytest.mark.parametrize("is_replaced", [False, True])
def test_an_actor_that_died_between_runs_costs_no_retry(on_ray, tasks, is_replaced):
    runner = on_ray(signed(), retries=0)
    victim, survivor = pids(runner.run(tasks[:4]))
    os.kill(victim, signal.SIGKILL)
    if is_replaced:
        runner.set_policy(signed())
    groups = runner.run(tasks[:4])
    assert rewards(groups) == [1] * 4
    assert pids(groups) == {survivor}
    assert runner.state()["retries"] == 0


def test_with_no_actor_left_the_run_stops_with_its_finished_groups(on_ray, tasks):
    runner = on_ray(lambda state: os._exit(1) if state.task_id == tasks[3].task_id else solve(state), concurrency=1)
    with pytest.raises(RunAborted, match="no actor is left: an actor died") as aborted:
        runner.run(tasks[:4])
    assert rewards(aborted.value.groups) == [1] * 3
    assert "no actor is left" in str(measure(runner).summary)
    with pytest.raises(PolicyError, match="no actor is left"):
        runner.set_policy(solve)


def test_a_frozen_actor_costs_one_fault_and_is_then_passed_over(on_ray, tasks, clock, monkeypatch):
    monkeypatch.setattr("graphjin_env._core.scheduling.dispatcher.backoff", lambda _: 0)
    runner = on_ray(signed(), concurrency=1, episode_timeout=40)
    next_in_turn = runner.run(tasks[:1])[0][0].turns[0].completion.token_ids[0]
    os.kill(next_in_turn, signal.SIGSTOP)
    try:
        with runner.queue() as queue:
            queue.submit(tasks[0], 4)
            eventually(lambda: any(replica.calls for replica in runner._replicas))
            clock.pass_time(40)
            _, group = queue.get(20)
    finally:
        os.kill(next_in_turn, signal.SIGCONT)
    assert group.rewards == [1] * 4
    [fault] = [fault for episode in group for fault in episode.retried]
    assert "waiting for an actor" in fault.message


def test_a_sample_that_is_too_slow_is_the_models(on_ray, tasks, tmp_path, clock):
    def policy(state):
        if state.repeat == 1:
            (tmp_path / "slow").touch()
            threading.Event().wait()
        return solve(state)

    runner = on_ray(policy, episode_timeout=40)
    with runner.queue() as queue:
        queue.submit(tasks[0], 4)
        eventually(lambda: (tmp_path / "slow").exists() and runner.state()["graded"] == 3)
        clock.pass_time(40.5)
        assert queue.get(20)[1].rewards == [0, 1, 1, 1]


# Measuring and training


def test_measure_logs_the_policy_and_not_the_actors(on_ray, tasks, tmp_path):
    runner = on_ray(Solver())
    summary = measure(runner, repeats=2, tasks=tasks[:3], out=tmp_path / "run.jsonl").summary
    assert summary.graded == 6
    assert summary.provenance["policy"]["name"] == "Solver"
    runner.set_policy(batched(sign))
    assert runner.provenance["policy"]["name"] == "sign"


@pytest.mark.parametrize("staleness", [0, 2])
@pytest.mark.parametrize("is_batched", [False, True])
def test_each_row_is_sampled_by_the_policy_of_its_version(on_ray, tasks, staleness, is_batched):
    def policy(version):
        return batched(lambda states: [sign(state, version) for state in states]) if is_batched else signed(version)

    runner, rows = on_ray(policy(0)), []
    with Collector(runner, tasks, n=2, groups=4, staleness=staleness) as collector:
        for batch in itertools.islice(collector, 4):
            rows += batch.rows(stage="all")
            with collector.updating():
                runner.set_policy(policy(collector.step))
    assert [row["token_ids"][1] for row in rows] == [row["version"] for row in rows]
    assert max(row["version"] for row in rows) > 0
    assert len({row["token_ids"][0] for row in rows}) == 2


def test_set_policy_restarts_no_group(box, tasks, peer):
    go_on = threading.Event()

    def respond(request):
        if request.path == "/step" and request.json["episode_id"] in ("step-3", "step-4"):
            go_on.wait()
        return forward(request, box.url)

    proxy = peer(respond)
    with (
        RayRunner([proxy.url], signed(0), concurrency=1) as runner,
        Collector(runner, tasks, n=2, groups=1, staleness=1) as collector,
    ):
        next(collector)
        eventually(lambda: any(b"step-3" in request.body for request in proxy.requests))
        with collector.updating():
            runner.set_policy(signed(1))
            go_on.set()
        [[under_way, _]] = next(collector).groups
    assert under_way.episode_id == "step-3"
    assert [turn.completion.token_ids[1] for turn in under_way.turns] == [0, 1]
    assert [turn.version for turn in under_way.turns] == [0, 1]
    assert runner.state()["retries"] == 0


def test_outside_updating_the_policy_cannot_be_replaced(on_ray, tasks):
    runner = on_ray(solve)
    with Collector(runner, tasks, n=1, groups=1) as collector:
        next(collector)
        with pytest.raises(InvalidRequest, match="inside `updating"):
            runner.set_policy(solve)


def test_a_batched_policy_plays_ahead_while_the_trainer_has_a_batch(on_ray, tasks):
    runner = on_ray(batched(lambda states: list(map(solve, states))))
    with Collector(runner, tasks, n=2, groups=2, staleness=2) as collector:
        next(collector)
        eventually(lambda: runner.state()["graded"] == 12)


def test_no_policy_call_runs_inside_updating(on_ray, tasks, tmp_path):
    updating = tmp_path / "updating"

    def policy(state):
        time.sleep(0.02)
        assert not updating.exists()
        return solve(state)

    with Collector(on_ray(policy), tasks, n=4, groups=2, staleness=4) as collector:
        for _ in range(3):
            next(collector)
            with collector.updating():
                updating.touch()
                time.sleep(0.1)
                updating.unlink()
        assert next(collector).metrics["pass_rate"] == 1


def test_training_goes_on_when_an_actor_dies(on_ray, tasks):
    runner = on_ray(signed())
    with Collector(runner, tasks, n=2, groups=4, staleness=1) as collector:
        os.kill(next(collector).rows()[0]["token_ids"][0], signal.SIGKILL)
        for _ in range(3):
            with collector.updating():
                runner.set_policy(signed())
            assert rewards(next(collector).groups) == [1] * 8


def test_a_replica_that_missed_load_weights_is_noticed(on_ray, tasks, peer):
    def keeps_its_first_weights(request):
        if request.path == "/v1/models":
            return {"data": [{"id": "m", "owned_by": "vllm", "root": "/first"}]}
        if request.path != "/v1/chat/completions":
            return {"success": True}
        spans = [{"version": "default", "start": 0, "end": 1}]
        return chat(program(""), prompt_token_ids=[1], token_ids=[2], weight_versions=spans)

    policy = OpenAIPolicy(peer(keeps_its_first_weights).url, "m")
    with Collector(on_ray(policy), tasks, n=2, groups=1) as collector:
        next(collector)
        with collector.updating():
            load_weights(policy, "/second", version=collector.step)
        with pytest.raises(RunAborted, match="a replica missed its update"):
            next(collector)


@pytest.fixture
def adapter(peer, tmp_path):
    """A policy for a server that takes adapters, and an adapter's folder."""

    def respond(request):
        if request.path == "/v1/models":
            return {"data": [{"id": "m", "owned_by": "vllm"}]}
        return chat(program(""), prompt_token_ids=[1], token_ids=[2]) if "chat" in request.path else {}

    for name in "adapter_config.json", "adapter_model.safetensors":
        (tmp_path / name).write_text("{}")
    return OpenAIPolicy(peer(respond).url, "m"), tmp_path


@pytest.mark.parametrize("wrap", [lambda policy: policy, lambda policy: by_stage(solve, executor=policy)])
def test_an_endpoint_that_stays_in_the_driver_follows_its_adapters(on_ray, tasks, adapter, wrap):
    policy, folder = adapter
    runner = on_ray(wrap(policy))
    for version in "1", "2":
        load_weights(policy, folder, version)
        runner.set_policy(wrap(policy))
        [[episode]] = runner.run(tasks[:1])
        assert episode.turns[0].completion.weight_versions[0]["version"] == version


def test_an_endpoint_that_the_actors_have_copied_is_refused_an_adapter(on_ray, adapter):
    policy, folder = adapter
    on_ray(lambda state: policy(state))
    with pytest.raises(InvalidRequest, match="give it to a RayRunner unwrapped"):
        load_weights(policy, folder, version=1)


def test_an_endpoint_that_has_an_adapter_is_not_copied_to_the_actors(on_ray, adapter):
    policy, folder = adapter
    load_weights(policy, folder, version=1)
    with pytest.raises(InvalidRequest, match="give it to a RayRunner unwrapped"):
        on_ray(lambda state: policy(state))


# Whole programs

DRIVER = """
import sys, time, ray
from graphjin_env.integrations.ray import RayRunner
from graphjin_env.sandbox import Solver

ray.init(address=sys.argv[1])
runner = RayRunner([sys.argv[2]], Solver())
queue = runner.queue()
queue.submit(runner.tasks()[0], 100_000)
while not runner.state()["graded"]:
    time.sleep(0.01)
print("playing", flush=True)
queue.get() if sys.argv[3] == "wait" else sys.stdin.read()
"""


@pytest.mark.parametrize("ending", [None, signal.SIGINT, signal.SIGTERM])
def test_a_driver_that_ends_with_a_queue_open_frees_its_worlds(local_ray, box, ending):
    command = [sys.executable, "-c", DRIVER, local_ray, box.url, "wait" if ending else "exit"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as driver:
        try:
            assert "playing\n" in driver.stdout
            if ending:
                driver.send_signal(ending)
            driver.communicate(timeout=60)
        finally:
            driver.kill()
    assert ending or driver.returncode == 0
    assert box.worlds_in_use == 0


FAILING_DRIVER = """
import gc, sys, time, ray
from graphjin_env.integrations.ray import RayRunner

def policy(state):
    time.sleep(0.1 * state.repeat)
    raise ZeroDivisionError

ray.init(address=sys.argv[1])
with RayRunner(sys.argv[2], policy) as runner:
    try:
        runner.run(runner.tasks()[0], n=4)
    except ZeroDivisionError:
        print("raised once")
    time.sleep(1)
del runner
gc.collect()
"""


def test_neither_a_policys_error_nor_a_false_warning_is_logged(local_ray, box):
    command = [sys.executable, "-c", FAILING_DRIVER, local_ray, box.url]
    driver = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert "raised once" in driver.stdout
    assert "ZeroDivisionError" not in driver.stderr
    assert "blocking ray.get" not in driver.stderr


def test_without_ray_the_import_says_what_to_install():
    without_site_packages = [sys.executable, "-S", "-c", "import graphjin_env.integrations.ray"]
    result = subprocess.run(without_site_packages, capture_output=True, text=True, check=False)
    assert "ImportError: graphjin_env.integrations.ray needs Ray: pip install ray" in result.stderr


def test_the_example_in_the_docs_runs(local_ray):
    [example] = snippets("Ray")
    environment = os.environ | {"RAY_ADDRESS": local_ray}
    subprocess.run([sys.executable, "-c", example + "assert rows"], env=environment, check=True, timeout=120)
