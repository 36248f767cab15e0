"""An outage of something that has worked is waited out. The scheduler's clock moves only when a test moves it."""

import itertools
import threading
from types import SimpleNamespace

import pytest
from support import chat, eventually, forward, in_background, unused_url

from graphjin_env import GraphJinError, OpenAIPolicy, PolicyError, RunAborted, Runner, StepState, batched
from graphjin_env.sandbox import Solver
from graphjin_env.training import Collector

solve = Solver()


@pytest.fixture(params=["the model", "a batched model", "the resets", "the whole server"])
def system(request, sandbox, peer):
    """A server and a policy, one of which fails while `down` is set."""
    box, part = sandbox(4, step=True), request.param

    def serve(sent):
        fails = part == "the whole server" or (part == "the resets" and sent.path == "/step/reset")
        return (503, {}) if system.down and fails else forward(sent, box.url)

    def answer(sent):
        if system.down and part == "the model":
            return 503, {"error": {"message": "Generation is paused"}}
        messages = sent.json["messages"]
        stage = "executor" if "javascriptCode" in str(sent.json["response_format"]) else "responder"
        return chat(solve(StepState("", observation={"stage": stage, "messages": messages})))

    def answer_all(states):
        if system.down:
            raise PolicyError("the model is down")
        return list(map(solve, states))

    policy = (
        batched(answer_all)
        if part == "a batched model"
        else OpenAIPolicy(peer(answer).url, "m", retries=0, train=False)
    )
    system = SimpleNamespace(down=False, url=peer(serve).url, policy=policy)
    return system


@pytest.fixture(autouse=True)
def no_pause_between_two_health_checks(monkeypatch):
    monkeypatch.setattr("graphjin_env._core.transport.endpoint.backoff", lambda _: 0)
    monkeypatch.setattr("graphjin_env._core.transport.watch.LOOK_SECONDS", 60)


def finish(clock, function):
    """What `function` returns or raises, while the clock runs."""
    ended = []

    def run():
        try:
            return function()
        finally:
            ended.append(True)

    result = in_background(run)
    clock.run_until(lambda: ended)
    return result()


@pytest.mark.parametrize("retries", [0, 2, 9])
def test_an_outage_loses_no_episode_and_gives_one_warning(system, tasks, clock, caplog, retries):
    with Runner(system.url, system.policy, retries=retries, patience=10_000) as runner:
        finish(clock, lambda: runner.run(tasks[:1]))
        system.down, began = True, clock.now
        result = in_background(lambda: runner.run(tasks[:12], 2))
        clock.run_until(lambda: caplog.messages and clock.now > began + 10)
        system.down = False
        assert {reward for group in finish(clock, result) for reward in group.rewards} == {1}
    assert len(caplog.messages) == 1


def test_an_outage_that_outlasts_the_patience_stops_the_run(system, tasks, clock):
    with Runner(system.url, system.policy, patience=20) as runner:
        finish(clock, lambda: runner.run(tasks[:1]))
        system.down, began = True, clock.now
        error = finish(clock, lambda: runner.run(tasks[:12]))
    assert isinstance(error, RunAborted)
    assert error.groups == []
    assert clock.now >= began + 20


def test_a_collector_has_more_patience_and_hands_out_no_empty_batch(system, tasks, clock):
    with Collector(Runner(system.url, system.policy), tasks[:9], n=2, groups=2) as collector:
        finish(clock, lambda: next(collector))
        system.down, began = True, clock.now
        batch = in_background(lambda: next(collector))
        clock.run_until(lambda: clock.now > began + 600, step=5)
        system.down = False
        assert finish(clock, batch).metrics["ungraded"] == 0


def test_a_restart_under_open_episodes_uses_up_no_retries(sandbox, tasks, clock, hang):
    box, calls = sandbox(4, step=True), itertools.count()
    with Runner(box.url, lambda s: hang(s) if next(calls) < 4 else solve(s), retries=0, patience=10_000) as runner:
        result = in_background(lambda: runner.run(tasks[:8]))
        eventually(lambda: len(hang.calls) == 4)
        box.close()
        began = clock.now
        clock.run_until(lambda: not runner.state()["running"] and clock.now > began + 8)
        sandbox(4, step=True, listen=box.url.removeprefix("http://"))
        assert [group.rewards for group in finish(clock, result)] == [[1]] * 8


def test_broken_tasks_are_no_outage_however_many_come_in_a_row(box, tasks, peer, clock, caplog):
    broken = [task.task_id.encode() for task in tasks[1:28]]
    proxy = peer(lambda r: (500, {}) if any(task in r.body for task in broken) else forward(r, box.url))
    with Runner(proxy.url, solve) as runner:
        finish(clock, lambda: runner.run(tasks[:1]))
        groups = finish(clock, lambda: runner.run(tasks[1:30]))
    assert [group.rewards for group in groups] == [[None]] * 27 + [[1]] * 2
    assert caplog.messages == []


def test_a_model_that_has_never_worked_is_not_waited_for(box, tasks, clock):
    runner = Runner(box.url, OpenAIPolicy(unused_url(), "m", retries=0), patience=10**9)
    assert "cannot reach" in str(finish(clock, lambda: runner.run(tasks)))


def test_a_server_that_has_never_worked_is_not_waited_for():
    with pytest.raises(GraphJinError, match="cannot reach"):
        Runner(unused_url(), solve, patience=10**9)


@pytest.mark.parametrize("patience", [-1, "long", float("nan")])
def test_a_bad_patience_is_named(box, patience):
    with pytest.raises(ValueError, match="patience must"):
        Runner(box.url, solve, patience=patience)


def test_broken_first_tasks_do_not_stop_a_run_while_a_slow_episode_plays(box, tasks, clock):
    go_on = threading.Event()

    def policy(state):
        if state.task_id != tasks[0].task_id and not go_on.is_set():
            raise PolicyError("this task is broken")
        go_on.wait()
        return solve(state)

    with Runner(box.url, policy, retries=0) as runner:
        result = in_background(lambda: runner.run(tasks[:40]))
        eventually(lambda: runner.state()["ungraded"] >= 20 and runner.state()["running"] <= 1)
        go_on.set()
        groups = finish(clock, result)
    assert not isinstance(groups, RunAborted)
    assert groups[0].rewards == [1]
    assert groups[-1].rewards == [1]


def failing(times):
    """A policy whose next `times[0]` calls fail."""

    def policy(state):
        if times[0] > 0:
            times[0] -= 1
            raise PolicyError("the model is down")
        return solve(state)

    return policy


@pytest.mark.parametrize("failed_probes", [1, 2, 3])
def test_a_short_outage_loses_no_episode_either(box, tasks, clock, failed_probes):
    times = [0]
    with Runner(box.url, failing(times), retries=0) as runner:
        runner.run(tasks[:1])
        times[0] = 1 + failed_probes
        assert finish(clock, lambda: runner.run(tasks[1:2]))[0].rewards == [1]


def test_an_episode_of_the_outage_that_only_fails_after_it_costs_nothing(box, tasks, clock):
    times, is_stuck, is_over = [0], threading.Event(), threading.Event()

    def policy(state):
        if state.task_id == tasks[1].task_id and not is_stuck.is_set():
            is_stuck.set()
            is_over.wait()
            raise PolicyError("the call timed out")
        return failing(times)(state)

    with Runner(box.url, policy, retries=0, patience=10_000) as runner, runner.queue() as work:
        runner.run(tasks[:1])
        work.submit(tasks[1])
        is_stuck.wait()
        times[0] = 6
        work.submit(tasks[2])
        finish(clock, work.get)
        is_over.set()
        assert finish(clock, work.get)[1].rewards == [1]


def test_a_task_that_causes_an_outage_every_time_is_given_up(box, tasks, clock):
    times = [0]

    def policy(state):
        if state.task_id == tasks[1].task_id:
            times[0] = 5
        return failing(times)(state)

    with Runner(box.url, policy, retries=0, patience=10_000) as runner, runner.queue() as work:
        runner.run(tasks[:1])
        work.submit(tasks[1])
        [episode] = clock.run_until(lambda: work.get(0), step=5)[1]
    assert len(episode.retried) == 10


def test_a_graded_task_that_has_broken_since_does_not_excuse_others_for_ever(box, tasks, clock):
    broken = set()

    def policy(state):
        return failing([state.task_id in broken])(state)

    with Runner(box.url, policy, retries=0, concurrency=1) as runner:
        runner.run(tasks[:2])
        broken.update([tasks[1].task_id, tasks[2].task_id])
        [[episode]] = finish(clock, lambda: runner.run(tasks[2:3]))
    assert len(episode.retried) <= 1


def test_a_grade_from_the_same_tick_of_the_clock_does_not_rule_an_outage_out(box, tasks, clock):
    times = [0]
    with Runner(box.url, failing(times), retries=0) as runner, runner.queue() as work:
        runner.run(tasks[:1])
        times[0] = 3
        work.submit(tasks[1])
        eventually(lambda: times[0] < 3 and not runner.state()["running"])
        assert finish(clock, work.get)[1].rewards == [1]


@pytest.mark.parametrize("ends_with", ["resume", "close"])
def test_an_outage_behind_a_pause_is_not_probed_and_costs_no_patience(box, tasks, clock, ends_with):
    times = [0]
    with Runner(box.url, failing(times), retries=0, patience=1000) as runner, runner.queue() as work:
        runner.run(tasks[:1])
        times[0] = 10**6
        work.submit(tasks[1])
        clock.run_until(lambda: runner.state()["failed_probes"] > 4)
        work.pause()
        eventually(lambda: not runner.state()["running"])
        probes = runner.state()["probes"]
        clock.advance(5000)
        if ends_with == "close":
            work.close()
        clock.advance(5000)
        assert runner.state()["probes"] == probes
        if ends_with == "resume":
            times[0] = 2
            work.resume()
            assert finish(clock, work.get)[1].rewards == [1]


@pytest.mark.parametrize("names", [None, ["slug"]])
def test_a_measurement_that_begins_in_an_outage_waits_for_the_list_of_tasks(sandbox, peer, tasks, clock, names):
    box, down = sandbox(4, step=True), []
    proxy = peer(lambda request: (503, {}) if down else forward(request, box.url))
    with Runner(proxy.url, solve, patience=10_000) as runner:
        down.append(True)
        result = in_background(lambda: runner.tasks(names and [tasks[0].slug]))
        eventually(lambda: len(proxy.sent("GET", "/tasks")) >= 3)
        down.clear()
        assert finish(clock, result) == (tasks[:1] if names else tasks)


def test_the_wait_for_that_list_ends_with_the_patience(sandbox, clock):
    box = sandbox(step=True)
    with Runner(box.url, solve, patience=20) as runner:
        box.close()
        assert "cannot reach" in str(finish(clock, runner.tasks))


@pytest.mark.parametrize("others_were_graded", [True, False])
def test_the_tasks_that_were_graded_last_can_break_without_ending_the_run(box, tasks, clock, others_were_graded):
    broken = set()
    with Runner(box.url, lambda s: failing([s.task_id in broken])(s), concurrency=1, patience=30) as runner:
        runner.run(tasks[4:20] * others_were_graded + tasks[:4])
        broken.update(task.task_id for task in tasks[:4])
        groups = finish(clock, lambda: runner.run(tasks[:20]))
    assert [group.rewards for group in groups] == [[None]] * 4 + [[1]] * 16
