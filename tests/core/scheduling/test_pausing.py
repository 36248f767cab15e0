"""Pausing a run costs it nothing, and it makes way for what is played meanwhile."""

import asyncio
import contextlib
import threading

import pytest
from support import eventually, in_background, program

from graphjin_env import Runner, batched, run_episode
from graphjin_env.evaluation import measure, measure_async
from graphjin_env.sandbox import Solver
from graphjin_env.training import Collector

solve = Solver()


class Turnstile:
    """A policy whose calls wait until it is opened."""

    def __init__(self):
        self.calls, self.open = [], threading.Event()

    def __call__(self, state):
        self.calls.append(state)
        self.open.wait()
        return solve(state)


@contextlib.contextmanager
def held(runner, policy, task, n):
    """A queue that is paused with all four worlds in use. Its episodes' next calls wait at the gate."""
    with runner.queue() as work:
        work.submit(task, n)
        eventually(lambda: len(policy.calls) == 4)
        work.pause(wait=False)
        policy.open.set()
        yield work


def test_a_pause_does_not_count_towards_the_episode_timeout(box, tasks, clock):
    policy = Turnstile()
    with held(Runner(box.url, policy, episode_timeout=5, retries=0), policy, tasks[0], 8) as work:
        clock.advance(100)
        work.resume()
        _, group = work.get()
    assert group.rewards == [1] * 8
    assert not any(episode.retried for episode in group)


def test_nor_does_the_time_that_a_batched_policys_caller_is_away(box, tasks, clock):
    with Runner(box.url, batched(lambda states: [solve(states[0])], 1), episode_timeout=5).queue() as work:
        work.submit(tasks[0], 4)
        eventually(lambda: box.worlds_in_use == 4)
        clock.advance(100)
        assert work.get()[1].status.message == "4 of 4 graded"


def test_a_hung_call_that_an_update_waits_for_still_runs_out_of_time(box, tasks, clock, hang):
    with Runner(box.url, hang, episode_timeout=5, retries=0).queue() as work:
        work.submit(tasks[0])
        eventually(lambda: hang.calls)
        paused = []
        in_background(lambda: paused.append(work.pause()))
        clock.run_until(lambda: paused)
        work.resume()
        assert clock.run_until(lambda: work.get(0))[1][0].error.kind == "episode_timeout"


def test_an_episode_that_the_server_ended_during_a_pause_is_played_again_for_nothing(
    box, tasks, tampered, clock, caplog
):
    def too_late(_, body):
        if body.get("done") and int(body["episode_id"].removeprefix("step-")) <= 4:
            body["score"]["failure_category"] = "transport_error"

    policy = Turnstile()
    runner = Runner(tampered(box, too_late).url, policy, retries=0, suspect_reward=-1)
    with held(runner, policy, tasks[0], 4) as work:
        clock.advance(400)
        work.resume()
        _, group = clock.run_until(lambda: work.get(0), step=0.01)
    assert group.rewards == [1] * 4
    assert caplog.text.count("were paused for") == 1


def test_no_episode_starts_behind_a_pause(box, tasks, clock):
    runner = Runner(box.url, solve)
    with runner.queue() as work:
        work.pause()
        work.submit(tasks[0], 4)
        clock.advance(100)
        assert runner.state()["running"] == 0
        work.resume()
        assert work.get()[1].status.ok


def test_at_staleness_0_nothing_counts_as_paused(box, tasks, tampered, clock):
    def policy(states):
        return [program("// late") if states[0].repeat == 1 else solve(states[0])]

    def too_late(request, body):
        if b"// late" in request.body and "score" in body:
            body["score"]["failure_category"] = "transport_error"

    runner = Runner(tampered(box, too_late).url, batched(policy, 1), suspect_reward=-1)
    with Collector(runner, tasks[:2], n=2, groups=1) as collector:
        for _ in range(2):
            assert next(collector).groups[0].rewards == [-1, 1]
            with collector.updating():
                clock.advance(400)
    assert runner.state()["retries"] == 0


@pytest.mark.parametrize(
    "play",
    [
        lambda runner, url, task: measure(runner, tasks=[task]).summary.pass_rate,
        lambda runner, url, task: measure(Runner(url, solve), tasks=[task]).summary.pass_rate,
        lambda runner, url, task: asyncio.run(measure_async(runner, tasks=[task])).summary.pass_rate,
        lambda runner, url, task: run_episode(url, task, solve).reward,
    ],
    ids=["the same runner", "another runner", "async", "a lone episode"],
)
def test_a_paused_run_makes_way_and_loses_nothing(box, tasks, play):
    policy = Turnstile()
    runner = Runner(box.url, policy, retries=0)
    with held(runner, policy, tasks[0], 8) as work:
        assert play(runner, box.url, tasks[1]) == 1
        work.resume()
        assert work.get()[1].rewards == [1] * 8


def test_a_batched_collector_can_be_measured_inside_its_update(box, tasks):
    runner = Runner(box.url, batched(lambda states: list(map(solve, states))))
    with Collector(runner, tasks[:9], n=4, groups=2, staleness=1) as collector:
        next(collector)
        with collector.updating():
            assert measure(runner, tasks=tasks[:2]).summary.graded == 6
        assert next(collector).metrics["ungraded"] == 0


def test_a_paused_run_makes_way_for_a_second_collector(box, tasks):
    policy = Turnstile()
    runner = Runner(box.url, policy)
    with held(runner, policy, tasks[0], 8) as work, Collector(runner, tasks[:2], n=2, groups=1) as other:
        batch = in_background(lambda: (work.pause(), next(other))[1])
        assert batch().groups[0].rewards == [1, 1]


def test_a_short_pause_does_not_excuse_an_episode_that_breaks_off_early(box, tasks, tampered, clock):
    def break_off(_, body):
        if body.get("done") and body["episode_id"] == "step-1":
            body["score"]["failure_category"] = "transport_error"

    policy = Turnstile()
    with held(Runner(tampered(box, break_off).url, policy), policy, tasks[0], 4) as work:
        clock.advance(0.5)
        work.resume()
        _, group = clock.run_until(lambda: work.get(0), step=0.01)
    assert sorted(group.rewards) == [0, 1, 1, 1]


@pytest.mark.parametrize("is_same_runner", [True, False])
@pytest.mark.parametrize(("worlds", "dropped"), [(5, 0), (4, 2)])
def test_a_paused_run_gives_up_only_as_many_worlds_as_are_needed(sandbox, tasks, is_same_runner, worlds, dropped):
    box, policy = sandbox(worlds, step=True), Turnstile()
    runner = Runner(box.url, policy)
    with held(runner, policy, tasks[0], 4) as work:
        (runner if is_same_runner else Runner(box.url, solve)).run(tasks[1:2], 2)
        work.resume()
        assert sum(len(episode.retried) for episode in work.get()[1]) == dropped
