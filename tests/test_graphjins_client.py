"""The conventions of GraphJin's own Python client, which programs written for it rely on."""

import threading

import pytest

from graphjin_env.client import Environment, Episode, Task
from graphjin_env.sandbox import Solver
from graphjin_env.step import StepEnvironment, StepState, group_rollout, run_episode

solve = Solver()


def test_run_episode_takes_env_by_name(box, tasks):
    assert run_episode(env=StepEnvironment(box.url), task=tasks[0], complete=solve).reward == 1


@pytest.mark.parametrize("kind", [Task, Episode, StepState])
def test_from_json_takes_payload_by_name(kind):
    assert kind.from_json(payload={"task_id": "a", "status": "answered", "reward": 1}).task_id == "a"


@pytest.mark.parametrize("name", ["messages", "stage", "observation"])
def test_a_result_reads_as_a_state_that_is_done(box, tasks, name):
    steps = StepEnvironment(box.url)
    state = steps.reset(tasks[0])
    while not state.done:
        state = steps.step(state.episode_id, solve(state))
    [episode] = group_rollout(box.url, tasks[0], 1, solve)
    assert getattr(episode, name) == getattr(state, name)
    assert not getattr(episode, name)


def test_an_empty_stage_is_none(sandbox, tasks, tampered):
    proxy = tampered(sandbox(), lambda *_: None)
    assert Environment(proxy.url).run(tasks[0], include_trajectory=True, stage="").steps
    assert "stage" not in proxy.sent("POST", "/episodes")[0].json


@pytest.mark.parametrize("concurrency", [0, -1])
def test_a_concurrency_under_one_is_one(box, tasks, concurrency):
    threads = set()

    def policy(state):
        threads.add(threading.current_thread())
        return solve(state)

    assert group_rollout(box.url, tasks[0], 3, policy, concurrency=concurrency).rewards == [1] * 3
    assert threads == {threading.current_thread()}
    assert box.peak_worlds_in_use == 1


@pytest.mark.parametrize("flag", ["--slug", "--program-file"])
def test_an_empty_flag_is_one_that_was_not_given(cli, box, flag):
    given, not_given = cli("grpo", "--env", box.url, flag, ""), cli("grpo", "--env", box.url)
    assert given.code == 0
    assert given.out == not_given.out
