import dataclasses
import json
import pickle

import pytest
from support import TASK_ID, unused_url

import graphjin_env
from graphjin_env import Environment, EnvironmentError_, Episode, Runner, StepState, run_episode
from graphjin_env.sandbox import PolicyServer, Solver

OUTAGE = {"status": "error", "reward": 0.9, "score": {"failure_category": "environment_failure"}}


def test_every_task_can_be_run(sandbox):
    env = Environment(sandbox().url)
    tasks = env.tasks()
    episodes = list(env.rollout(tasks))
    assert [(e.task_id, e.reward, e.passed, e.mode) for e in episodes] == [
        (t.task_id, 1, True, "hosted") for t in tasks
    ]


def test_a_task_is_an_object_an_id_a_slug_or_the_first(sandbox, tasks):
    env = Environment(sandbox().url)
    assert {env.run(name).task_id for name in (tasks[3], tasks[3].task_id, tasks[3].slug)} == {tasks[3].task_id}
    assert env.run().task_id == tasks[0].task_id


def test_an_episode_carries_its_repeat_and_what_was_asked_for(sandbox, tasks):
    env = Environment(sandbox().url)
    episode = env.run(tasks[0], repeat=3, include_trajectory=True, include_response=True, stage="all")
    assert episode.repeat == episode.trajectory["repeat"] == 3
    assert [step["stage"] for step in episode.steps] == ["executor"]
    assert episode.response["status"] == "answered"
    plain = env.run(tasks[0])
    assert (plain.steps, plain.response) == ([], None)


def test_a_shared_slug_is_refused_with_its_ids(sandbox, tasks):
    sharing = [task.task_id for task in tasks if task.slug == "close-a-support-ticket"]
    with pytest.raises(EnvironmentError_, match=f"3 tasks share.*{', '.join(sharing)}"):
        Environment(sandbox().url).run("close-a-support-ticket")


def test_an_unknown_task_is_refused(sandbox):
    env = Environment(sandbox().url)
    with pytest.raises(EnvironmentError_, match="did you mean 'how-many-accounts-are-there'"):
        env.run("how-many-acounts-are-there")
    with pytest.raises(EnvironmentError_) as raised:
        env.run(TASK_ID)
    assert (raised.value.status, raised.value.code) == (404, "unknown_task")


@pytest.mark.parametrize(
    "arguments",
    [{"task": ""}, {"task": "  "}, {"task": graphjin_env.Task("")}, {"task": 3}, {"stage": "planner"}, {"repeat": -1}],
)
def test_bad_arguments_are_refused_before_anything_is_sent(peer, arguments):
    server = peer(lambda _: {})
    with pytest.raises(EnvironmentError_) as raised:
        Environment(server.url).run(**{"task": TASK_ID, **arguments})
    assert isinstance(raised.value, ValueError)
    assert server.requests == []


def test_an_outage_that_arrives_with_a_reward_is_not_a_grade(sandbox, tasks):
    refusal = next(task for task in tasks if task.category == "refusal")
    episode = Environment(sandbox(fault_rate=1, faults=["outage"]).url).run(refusal)
    assert episode.raw["reward"] == 0.9
    assert (episode.reward, episode.graded, episode.error.kind) == (None, False, "environment_failure")


@pytest.mark.parametrize(
    ("reply", "reward", "kind"),
    [
        (OUTAGE, None, "environment_failure"),
        ({"reward": 0, "score": {"failure_category": "transport_error"}}, None, "transport_error"),
        ({"reward": 0.35, "score": {**OUTAGE["score"], "forbidden_effects": ["delete"]}}, 0.35, None),
        ({"reward": 0.9, "score": {"failure_category": "value_mismatch"}}, 0.9, None),
        ({"reward": 1, "pass": True, "score": {"failure_category": "runaway"}}, 1, None),
        ({"reward": 0.2, "score": {"failure_category": "a_newer_one"}, "a_new_key": 1}, 0.2, None),
        ({"score": {"pass": False}}, 0, None),
        ({"status": "abandoned"}, None, "episode_gone"),
        ({}, None, "bad_reply"),
    ],
)
def test_what_counts_as_a_grade(reply, reward, kind):
    episode = Episode.from_json(reply)
    assert (episode.reward, episode.error and episode.error.kind, episode.raw) == (reward, kind, reply)
    assert StepState.from_json({**reply, "done": True}).reward == reward


def test_a_server_that_cannot_reach_its_policy_is_found_out_by_its_response(sandbox):
    env = Environment(sandbox(policy=unused_url()).url)
    episode = env.run()
    assert (episode.score["failure_category"], episode.reward) == ("environment_failure", None)
    assert "provider_transport" in episode.error.message


def test_the_sandbox_can_call_the_fake_policy(sandbox):
    with PolicyServer() as policy:
        assert Environment(sandbox(policy=policy.url + "/v1").url).run().passed


def test_hosted_episodes_on_a_step_server_get_a_warning(box):
    with pytest.warns(RuntimeWarning, match="--step"):
        assert Environment(box.url).run().error.kind == "transport_error"
    with pytest.warns(RuntimeWarning, match="--step"):
        Runner(box.url)


def test_episodes_survive_json_and_pickle(sandbox, box, tasks):
    hosted = Environment(sandbox().url).run(include_trajectory=True, include_response=True)
    step = run_episode(
        box.url, tasks[0], lambda s: graphjin_env.Completion(Solver()(s), 1, 2, [3], [4], [-0.5], "stop")
    )
    [[retried]] = Runner(sandbox(fault_rate=1, faults=["500"]).url, retries=1).run(tasks[:1])
    for episode in hosted, step, retried, Episode.from_json(OUTAGE), dataclasses.replace(hosted, trajectory=None):
        assert Episode.from_json(json.loads(json.dumps(episode.to_json()))) == episode
        assert pickle.loads(pickle.dumps(episode)) == episode


def test_errors_pickle_with_their_details(tasks):
    group = graphjin_env.Group(tasks[0], [Episode.from_json(OUTAGE)])
    gone = graphjin_env.EpisodeGone("gone", url="u", status=410, code="episode_gone")
    for error in gone, graphjin_env.IncompleteGroup("short", group), graphjin_env.RunAborted(gone, [group]):
        copy = pickle.loads(pickle.dumps(error))
        assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))
    assert pickle.loads(pickle.dumps(group)).task == tasks[0]
