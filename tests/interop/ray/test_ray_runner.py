"""RayRunner on a real local Ray, against sandboxes in this process."""

import contextlib
import dataclasses
import itertools
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections import Counter

import pytest
import ray
from support import snippets

from graphjin_env import (
    Completion,
    GraphJinError,
    InvalidRequest,
    OpenAIPolicy,
    PolicyError,
    RunAborted,
    Runner,
    StepEnvironment,
    batched,
)
from graphjin_env.evaluation import measure
from graphjin_env.integrations.ray import RayRunner
from graphjin_env.sandbox import PolicyServer, Sandbox, Solver


@pytest.fixture
def sandbox():
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(Sandbox(**{"step": True} | options))


@pytest.fixture
def boxes(sandbox):
    return [sandbox(), sandbox()]


def urls(boxes):
    return [box.url for box in boxes]


def held(boxes):
    return [box.worlds_in_use for box in boxes]


def ids(groups):
    return [group.task.task_id for group in groups]


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)


def signed(label=0):
    """A solver that writes its process id and a label into each completion's token ids."""
    solver = Solver()
    return lambda state: Completion(solver(state), token_ids=[os.getpid(), label])


def signatures(groups):
    return {tuple(turn.completion.token_ids) for group in groups for episode in group for turn in episode.turns}


def pids(groups):
    return {pid for pid, _ in signatures(groups)}


def stuck_except_on(task):
    solver = Solver()
    return lambda state: solver(state) if state.task_id == task.task_id else threading.Event().wait()


def assert_complete(groups, tasks, n):
    assert [group.task for group in groups] == list(tasks)
    for group in groups:
        assert [(e.task_id, e.repeat, e.reward) for e in group] == [(group.task.task_id, r + 1, 1.0) for r in range(n)]


def test_ray_is_bound_to_loopback(local_ray):
    assert local_ray.startswith("127.0.0.1:")


def test_run_returns_groups_in_task_order_from_every_actor(sandbox):
    boxes = [sandbox(latency=0.02) for _ in range(3)]
    with RayRunner([boxes[0].url, urls(boxes[1:])], signed()) as runner:
        tasks = runner.tasks()[:6] * 2
        groups = runner.run(tasks, n=3)
        assert_complete(groups, tasks, 3)
        assert len(pids(groups)) == 2
        assert held(boxes) == [0, 0, 0]
        assert all(box.peak_worlds_in_use for box in boxes)
        assert_complete(runner.run([tasks[0].slug, tasks[1].task_id]), tasks[:2], 1)
        assert runner.run([]) == []


def test_a_small_batch_is_spread_over_the_actors(sandbox):
    with RayRunner([sandbox(pool=8).url, sandbox(pool=8).url], signed()) as runner:
        groups = runner.run(runner.tasks()[:4], n=2)
    assert sorted(Counter(pids([group]).pop() for group in groups).values()) == [2, 2]


def test_a_slow_group_does_not_hold_up_later_ones(sandbox, tmp_path):
    solver, gate = Solver(), tmp_path / "gate"
    with RayRunner([sandbox().url], solver) as runner:
        slow, *rest = runner.tasks()[:12]

        def policy(state):
            if state.task_id == slow.task_id:
                until(gate.exists)
            return solver(state)

        runner.set_policy(policy)
        stream = runner.stream([slow, *rest])
        assert {group.task for group in itertools.islice(stream, len(rest))} == set(rest)
        gate.touch()
        assert_complete(list(stream), [slow], 1)


def test_the_policy_is_replaced_between_runs_and_keeps_its_state_otherwise(boxes):
    solver, calls = Solver(), []

    def counting(state):
        calls.append(state.stage)
        return Completion(solver(state), token_ids=[len(calls)])

    with RayRunner(urls(boxes), signed(1)) as runner:
        tasks = runner.tasks()[:4]
        before = runner.run(tasks)
        assert len(pids(before)) == 2
        runner.set_policy(signed(2))
        assert signatures(runner.run(tasks)) == {(pid, 2) for pid in pids(before)}
        runner.set_policy(counting)
        assert signatures(runner.run(tasks[:1])).isdisjoint(signatures(runner.run(tasks[:1])))


def test_a_batched_policy_is_called_on_one_thread_with_several_groups(sandbox):
    solver = Solver()

    def answer(states):
        mark = [threading.get_native_id(), len({state.task_id for state in states})]
        return [Completion(solver(state), token_ids=mark) for state in states]

    with RayRunner([sandbox(pool=4).url], batched(answer)) as runner:
        tasks = runner.tasks()[:12]
        groups = runner.run(tasks) + runner.run(tasks)
    assert_complete(groups, tasks * 2, 1)
    threads, sizes = zip(*signatures(groups), strict=True)
    assert len(set(threads)) == 1
    assert max(sizes) > 1


def test_an_environment_object_and_an_endpoint_policy_travel_to_the_actors(boxes):
    servers = [StepEnvironment(box.url, headers={"X-Team": "rl"}) for box in boxes]
    with PolicyServer() as model, RayRunner(servers, OpenAIPolicy(model.url, "solver")) as runner:
        tasks = runner.tasks()[:1] * 2
        assert_complete(runner.run(tasks, n=2), tasks, 2)


def test_hosted_and_external_episodes(sandbox):
    servers = [sandbox(step=False, external=True).url]
    with RayRunner(servers) as runner:
        assert_complete(runner.run(runner.tasks()[:2]), runner.tasks()[:2], 1)
        with pytest.raises(ValueError, match="was given a policy"):
            runner.set_policy(Solver())
    with RayRunner(servers, agent=lambda lease: "I do not know") as runner:
        [[episode]] = runner.run(runner.tasks()[0])
        assert (episode.mode, episode.graded, episode.passed) == ("external", True, False)


def test_a_killed_actors_groups_are_played_once_by_the_other(boxes, tmp_path, caplog):
    solve = signed()

    def policy(state):
        if (tmp_path / f"freeze-{os.getpid()}").exists():
            (tmp_path / "frozen").touch()
            threading.Event().wait()
        return solve(state)

    with RayRunner(urls(boxes), policy) as runner:
        tasks = runner.tasks()[:15] * 2
        stream = runner.stream(tasks, n=2)
        groups = [next(stream)]
        [victim] = pids(groups)
        (tmp_path / f"freeze-{victim}").touch()
        while not (tmp_path / "frozen").exists():
            groups.append(next(stream))
        os.kill(victim, signal.SIGKILL)
        groups += stream
        assert_complete(sorted(groups, key=lambda group: group.task.task_id), sorted(tasks, key=lambda t: t.task_id), 2)
        played = [(pids([group]).pop(), episode.episode_id) for group in groups for episode in group]
        assert len(set(played)) == len(played)
        assert "died" in caplog.text
        assert min(held(boxes)) == 0 < max(held(boxes))

        later = runner.run(tasks[:4], n=2)
        assert_complete(later, tasks[:4], 2)
        assert victim not in pids(later)


def test_run_keeps_task_order_across_a_death_and_the_server_reclaims_the_worlds(sandbox, tmp_path):
    boxes, solver = [sandbox(step_timeout=2), sandbox(step_timeout=2)], Solver()
    tasks = StepEnvironment(boxes[0].url).tasks()[:12]

    def policy(state):
        if state.task_id == tasks[5].task_id:
            with contextlib.suppress(FileExistsError):
                (tmp_path / "died").touch(exist_ok=False)
                os._exit(1)
        return solver(state)

    with RayRunner(urls(boxes), policy) as runner:
        assert_complete(runner.run(tasks, n=2), tasks, 2)
    assert (tmp_path / "died").exists()
    until(lambda: held(boxes) == [0, 0])


def test_an_actor_that_died_between_runs_is_left_out(boxes):
    with RayRunner(urls(boxes), signed()) as runner:
        tasks = runner.tasks()[:4]
        victim, survivor = pids(runner.run(tasks))
        os.kill(victim, signal.SIGKILL)
        groups = runner.run(tasks)
    assert_complete(groups, tasks, 1)
    assert pids(groups) == {survivor}


def test_with_no_actor_left_the_run_aborts_with_its_finished_groups(sandbox):
    boxes, solver = [sandbox(pool=1), sandbox(pool=1)], Solver()
    *tasks, fatal = StepEnvironment(boxes[0].url).tasks()[:11]

    def policy(state):
        return os._exit(1) if state.task_id == fatal.task_id else solver(state)

    with RayRunner(urls(boxes), policy) as runner:
        with pytest.raises(RunAborted, match="died") as aborted:
            runner.run([*tasks, fatal])
        finished = aborted.value.groups
        assert finished
        assert_complete(finished, [task for task in tasks if task.task_id in ids(finished)], 1)
        with pytest.raises(RunAborted, match="no actor is left"):
            runner.run(tasks)


def test_a_dead_servers_groups_move_and_its_actor_returns_with_it(sandbox, boxes):
    with RayRunner(urls(boxes), signed()) as runner:
        tasks = runner.tasks()[:20]
        stream = runner.stream(tasks, n=2)
        groups = [next(stream)]
        boxes[0].close()
        groups += stream
        assert_complete(sorted(groups, key=lambda group: tasks.index(group.task)), tasks, 2)
        assert len(pids(runner.run(tasks[:4]))) == 1
        sandbox(listen=boxes[0].url.removeprefix("http://"))
        assert len(pids(runner.run(tasks[:4]))) == 2


def test_faults_are_never_grades_and_a_hopeless_run_aborts(boxes):
    def down(state):
        raise PolicyError("the model is down")

    with RayRunner(urls(boxes), down, retries=0) as runner:
        with pytest.raises(RunAborted, match="nothing can be graded") as aborted:
            runner.run(runner.tasks()[:40], n=2)
        assert {reward for group in aborted.value.groups for reward in group.rewards} == {None}
        assert aborted.value.kind == "policy_unavailable"
        assert held(boxes) == [0, 0]

    with RayRunner(urls(boxes), down, retries=0) as runner:
        small_step = runner.tasks()[:8]
        assert [group.rewards for group in runner.run(small_step, n=3)] == [[None] * 3] * 8
        with pytest.raises(RunAborted, match="nothing can be graded"):
            runner.run(small_step, n=3)


def test_actors_that_give_up_in_different_runs_still_stop_a_hopeless_loop(boxes):
    def down(state):
        raise PolicyError("the model is down")

    with RayRunner(urls(boxes), down, retries=0) as runner:
        for task in runner.tasks()[:19]:
            runner.run([task])  # one group goes to the first actor, so the other counts no fault
        with pytest.raises(RunAborted, match="nothing can be graded"):
            runner.run(runner.tasks()[:8], n=2)


def test_measure_takes_it_and_resumes_with_it(boxes, tmp_path):
    with RayRunner(urls(boxes), Solver()) as runner, Runner(urls(boxes), Solver()) as local:
        assert runner.provenance.keys() == local.provenance.keys()
        assert runner.provenance["identity"] == local.provenance["identity"]
        tasks, log = runner.tasks()[:6], tmp_path / "run.jsonl"
        names = [tasks[0].slug, tasks[1].task_id, *tasks[2:]]
        run = measure(runner, repeats=2, tasks=names, out=log)
        assert (run.summary.graded, run.summary.pass_rate, held(boxes)) == (12, 1.0, [0, 0])
        assert all(box.peak_worlds_in_use for box in boxes)
        plan, *records = log.read_text().splitlines(keepends=True)
        servers = json.loads(plan)["provenance"]["servers"]
        assert [(server["url"], server["health"]["workers"]) for server in servers] == [(box.url, 2) for box in boxes]

        log.write_text("".join([plan, *records[:5]]))
        assert measure(runner, repeats=2, tasks=names, out=log, resume=True).summary.graded == 12
        assert len(log.read_text().splitlines()) == 13

        before = runner.provenance["policy"]
        runner.set_policy(signed())
        assert runner.provenance["policy"] != before


def test_a_measurement_with_no_actor_left_ends_early_and_says_why(sandbox):
    with RayRunner([sandbox().url], lambda state: os._exit(1)) as runner:
        summary = measure(runner).summary
    assert summary.graded == 0
    assert "died" in str(summary)


def test_a_queue_takes_work_as_it_arises(boxes):
    quick, stuck = StepEnvironment(boxes[0].url).tasks()[:2]
    with RayRunner(urls(boxes), stuck_except_on(quick)) as runner:
        with runner.queue() as queue:
            assert queue.get() is None
            assert [queue.submit(stuck), queue.submit(quick.slug, 2, first_repeat=5)] == [0, 1]
            ticket, group = queue.get()
            assert (ticket, group.task, [episode.repeat for episode in group]) == (1, quick, [5, 6])
            assert (queue.get(timeout=0.3), queue.pending) == (None, 1)
            with pytest.raises(InvalidRequest, match="first_repeat must be"):
                queue.submit(quick, first_repeat=0)
        assert held(boxes) == [0, 0]


def test_a_policys_own_run_aborted_is_raised_unchanged(boxes):
    def policy(state):
        raise RunAborted(GraphJinError("my inner run", kind="unreachable"), groups=["mine"])

    with RayRunner(urls(boxes), policy) as runner:
        for collect in lambda: runner.run(runner.tasks()[:4]), lambda: measure(runner):
            with pytest.raises(RunAborted, match="my inner run") as raised:
                collect()
            assert (raised.value.groups, held(boxes)) == (["mine"], [0, 0])
        with runner.queue() as queue:
            queue.submit(runner.tasks()[0])
            for _ in range(2):
                with pytest.raises(RunAborted, match="my inner run"):
                    queue.get(timeout=30)
            assert queue.aborted is None


class NeedsTwoArguments(Exception):
    def __init__(self, one, other):
        super().__init__(f"{one} {other}")


def test_a_policys_exception_surfaces_and_costs_no_actor(boxes):
    cases = [
        (lambda: KeyError("my bug"), KeyError, "my bug"),
        (lambda: GraphJinError("my bug"), GraphJinError, "my bug"),
        (lambda: SystemExit("my bug"), RuntimeError, "my bug"),
        (lambda: NeedsTwoArguments("my", "bug"), Exception, "my bug"),
        (lambda: ray.exceptions.RayActorError(error_msg="my model died"), ray.exceptions.RayError, "my model died"),
        (lambda: PolicyError("bad key", kind="policy_refused"), RunAborted, "bad key"),
    ]
    with RayRunner(urls(boxes), Solver()) as runner:
        tasks = runner.tasks()[:4]
        for make, expected, text in cases:

            def policy(state, make=make):
                raise make()

            runner.set_policy(policy)
            with pytest.raises(expected, match=text) as raised:
                runner.run(tasks)
            assert isinstance(raised.value, RunAborted) == (expected is RunAborted)
            assert held(boxes) == [0, 0]
        runner.set_policy(signed())
        assert len(pids(runner.run(tasks))) == 2


def test_every_way_out_of_a_stream_frees_its_worlds(boxes):
    quick, stuck = StepEnvironment(boxes[0].url).tasks()[:2]

    def busy_stream():
        stream = runner.stream(itertools.chain([quick], itertools.repeat(stuck)), n=2)
        assert next(stream).task == quick
        until(lambda: held(boxes) == [2, 2])
        return stream

    def interrupted():
        yield from [stuck] * 2
        until(lambda: any(held(boxes)))
        raise KeyboardInterrupt

    with RayRunner(urls(boxes), stuck_except_on(quick)) as runner:
        stream = busy_stream()
        with pytest.raises(ValueError, match="still open"):
            runner.run([quick])
        with pytest.raises(ValueError, match="still open"):
            runner.set_policy(Solver())
        assert held(boxes) == [2, 2]
        stream.close()
        assert held(boxes) == [0, 0]

        busy_stream()
        assert held(boxes) == [0, 0]

        with pytest.raises(KeyboardInterrupt):
            runner.run(interrupted(), n=2)
        assert held(boxes) == [0, 0]
        assert_complete(runner.run([quick] * 4), [quick] * 4, 1)

        stream = busy_stream()
        runner.close()
        assert held(boxes) == [0, 0]
        with pytest.raises(RunAborted, match="closed"):
            next(stream)
        with pytest.raises(RunAborted, match="closed"):
            runner.run([quick])


DRIVER = """
import sys, ray
from graphjin_env import StepEnvironment
from graphjin_env.integrations.ray import RayRunner
from test_ray_runner import stuck_except_on

ray.init(address=sys.argv[1])
quick, stuck = StepEnvironment(sys.argv[2]).tasks()[:2]
stream = RayRunner([sys.argv[2]], stuck_except_on(quick)).stream([quick, stuck], n=2)
next(stream)
print("streaming", flush=True)
next(stream) if sys.argv[3] == "wait" else sys.stdin.read()
"""


@pytest.mark.parametrize("ending", [None, signal.SIGINT, signal.SIGTERM])
def test_a_driver_that_ends_with_a_stream_open_frees_its_worlds(local_ray, sandbox, ending):
    box = sandbox()
    command = [sys.executable, "-c", DRIVER, local_ray, box.url, "wait" if ending else "exit"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as driver:
        try:
            assert "streaming\n" in driver.stdout
            until(lambda: box.worlds_in_use == 2)
            if ending:
                driver.send_signal(ending)
            driver.communicate(timeout=60)
        finally:
            driver.kill()
    assert box.worlds_in_use == 0


def test_servers_that_are_not_comparable_are_refused(sandbox):
    class NewerRewards(Sandbox):
        def _health(self, request):
            response = super()._health(request)
            return dataclasses.replace(response, body=json.dumps(json.loads(response.body) | newer).encode())

    newer = {"reward_version": "sandbox/next"}
    with NewerRewards(step=True) as box, pytest.raises(GraphJinError, match="differ in reward_version"):
        RayRunner([sandbox().url, box.url], Solver())
    train, held_out = sandbox(split="auto:0.8"), sandbox(split="auto:0.8", side="eval")
    with pytest.raises(GraphJinError, match="not comparable: they differ in tasks"):
        RayRunner(urls([train, held_out]), Solver())
    with RayRunner([train.url], Solver()) as runner:
        train.close()
        sandbox(listen=train.url.removeprefix("http://"))
        with pytest.raises(RunAborted, match="before and after its restart"):
            runner.run(runner.tasks()[:1])


def test_mistakes_are_refused_before_any_episode(boxes):
    one, other = urls(boxes)
    for servers, options, text in [
        ([], {}, "at least one actor"),
        ([one, []], {}, "at least one server"),
        ([one, [other, one + "/"]], {}, "listed twice"),
        ([one], {"actor_options": {"max_restarts": 3}}, "max_restarts"),
        ([one], {"retries": -1}, "retries"),
    ]:
        with pytest.raises(ValueError, match=text):
            RayRunner(servers, Solver(), **options)
    with RayRunner(one, Solver(), actor_options={"num_cpus": 0.5}) as runner:
        task = runner.tasks()[0]
        for tasks, n, text in [
            ([task, "no-such-task"], 1, "no task"),
            (["close-a-support-ticket"], 1, "share the slug"),
            ([task], 0, "n must be"),
        ]:
            with pytest.raises(ValueError, match=text):
                runner.stream(tasks, n)
        with pytest.raises(ValueError, match="callable"):
            runner.set_policy(None)
    assert [box.peak_worlds_in_use for box in boxes] == [0, 0]


def test_without_ray_the_import_says_what_to_install():
    without_site_packages = [sys.executable, "-S", "-c", "import graphjin_env.integrations.ray"]
    result = subprocess.run(without_site_packages, capture_output=True, text=True, check=False)
    assert "ImportError: graphjin_env.integrations.ray needs Ray: pip install ray" in result.stderr


def test_the_example_in_the_docs_runs(local_ray):
    [example] = snippets("Ray")
    environment = os.environ | {"RAY_ADDRESS": local_ray}
    subprocess.run([sys.executable, "-c", example + "assert rows"], env=environment, check=True, timeout=120)


FAILING_DRIVER = """
import gc, sys, time, ray
from graphjin_env.integrations.ray import RayRunner

def policy(state):
    raise ZeroDivisionError

ray.init(address=sys.argv[1])
with RayRunner(sys.argv[2:], policy) as runner:
    try:
        runner.run(runner.tasks()[:12])
    except ZeroDivisionError:
        print("raised once")
del runner
gc.collect()
time.sleep(1)
"""


def test_a_policys_error_is_not_also_logged_as_unhandled(local_ray, sandbox):
    command = [sys.executable, "-c", FAILING_DRIVER, local_ray, *urls(sandbox() for _ in range(3))]
    driver = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert "raised once" in driver.stdout
    assert "Unhandled error" not in driver.stderr
