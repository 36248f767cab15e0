"""An outage of something that has worked is waited out. The scheduler's clock moves only when a test moves it."""

import itertools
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

    policy = batched(answer_all) if part == "a batched model" else OpenAIPolicy(peer(answer).url, "m", retries=0)
    system = SimpleNamespace(down=False, url=peer(serve).url, policy=policy)
    return system


@pytest.fixture(autouse=True)
def no_pause_between_two_health_checks(monkeypatch):
    monkeypatch.setattr("graphjin_env._protocol._endpoint.backoff", lambda _: 0)
    monkeypatch.setattr("graphjin_env._protocol._watch.LOOK_SECONDS", 60)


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
