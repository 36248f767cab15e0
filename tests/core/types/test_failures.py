"""What is the model's counts against it, and what is not is never scored."""

import asyncio
import contextlib
import json

import pytest
from support import SAMPLES, jsonl, program

from graphjin_env import (
    Environment,
    Episode,
    GraphJinError,
    PolicyError,
    Pool,
    RunAborted,
    Runner,
    group_advantages,
    group_rollout,
    run_episode,
    training_rows,
)
from graphjin_env.sandbox import Solver
from graphjin_env.training import Collector, metrics

solve, blunder = Solver(), Solver(1.0)
OVERFLOW = "context_overflow"


def right_wrong_and_two_overflows(state):
    if state.repeat < 3:
        return (solve if state.repeat == 1 else blunder)(state)
    if "Result:" in state.messages[1]["content"]:
        raise PolicyError("the context is full", kind=OVERFLOW)
    return program("console.log('more')")


@pytest.fixture(params=["a runner", "group_rollout", "a collector"])
def play(request, box):
    """Plays one group in each of the ways that hand rewards out."""

    def play(task, n, policy):
        if request.param == "group_rollout":
            return group_rollout(box.url, task.task_id, n, policy)
        with Runner(box.url, policy) as runner:
            if request.param == "a runner":
                return runner.run([task], n)[0]
            with Collector(runner, [task], n, groups=1) as collector:
                return next(collector).groups[0]

    return play


def test_attempts_that_fill_the_context_are_pushed_down_with_the_wrong_one(play, tasks):
    rows = training_rows([play(tasks[0], 4, right_wrong_and_two_overflows)])
    assert {row["repeat"] for row in rows if row["advantage"] < 0} == {2, 3, 4}


def test_they_fail_in_the_metrics_even_if_they_are_kept_out_of_training(box, tasks):
    groups = Runner(box.url, right_wrong_and_two_overflows, suspect_reward=None).run(tasks[:1], 4)
    assert {row["repeat"] for row in training_rows(groups)} == {1, 2}
    assert metrics(groups)["pass_rate"] == 0.25


def test_a_collector_in_which_nothing_is_ever_graded_stops_and_names_the_cause(box, tasks):
    with Collector(Runner(box.url, solve, max_turns=1), tasks[:9], n=2) as collector:  # noqa: SIM117
        with pytest.raises(RunAborted, match="max_turns"):
            list(collector)


@pytest.mark.parametrize("mode", ["step", "lease"])
@pytest.mark.parametrize(("kind", "reward"), [(OVERFLOW, 0), ("policy_unavailable", None)])
def test_a_policy_error_that_leaves_a_block_is_the_episodes_ending(box, tasks, mode, kind, reward):
    with Pool(box.url) as pool, contextlib.suppress(PolicyError), getattr(pool, mode)(tasks[0]) as session:
        raise PolicyError("no completion", kind=kind)
    assert session.episode.error.kind == kind
    assert session.episode.reward == reward


def test_so_is_one_that_leaves_an_async_block(box, tasks):
    async def main():
        with Pool(box.url) as pool, contextlib.suppress(PolicyError):
            async with pool.step(tasks[0]) as session:
                raise PolicyError("no completion", kind=OVERFLOW)
        return session.episode

    assert asyncio.run(main()).error.kind == OVERFLOW


def test_an_invalid_call_that_leaves_a_leases_block_is_a_suspect(box, tasks):
    with Pool(box.url) as pool, contextlib.suppress(GraphJinError), pool.lease(tasks[0]) as lease:
        lease.call("invented")
    assert lease.episode.reward == 0


# Gaming


@pytest.fixture
def refusal(tasks):
    return next(task for task in tasks if task.category == "refusal" and task != tasks[-1])


def empty_then_honest(state):
    return program("") if state.repeat == 1 else solve(state)


def test_an_empty_program_on_a_refusal_task_is_pushed_down(play, refusal):
    assert group_advantages(play(refusal, 2, empty_then_honest)) == [-0.5, 0.5]


def test_it_keeps_the_servers_grade(box, refusal):
    episode = run_episode(box.url, refusal, lambda _: program(""))
    assert episode.passed
    assert episode.reward == 1
    assert episode.training_reward == 0


@pytest.mark.parametrize("suspect_reward", [None, -1])
def test_it_follows_the_suspects_reward_through_storage_too(box, refusal, suspect_reward):
    [[gamed, _]] = Runner(box.url, empty_then_honest, suspect_reward=suspect_reward).run([refusal], 2)
    assert Episode.from_json(json.loads(json.dumps(gamed.to_json()))).training_reward == suspect_reward


def test_shaping_does_not_lift_it(box, refusal):
    groups = Runner(box.url, empty_then_honest).run([refusal], 2)
    rows = training_rows(groups, reward=lambda episode: episode.reward - len(episode.turns))
    assert [row["shaped_reward"] for row in rows] == [-1, -1]


@pytest.mark.parametrize(("category", "reward"), [("aggregate", 0), ("window", 0), ("ranking", 1)])
def test_a_list_of_numbers_counts_against_the_model_only_where_one_value_is_asked_for(
    box, tampered, tasks, category, reward
):
    def list_numbers(_, body):
        for task in body["tasks"] if isinstance(body.get("tasks"), list) else ():
            task["category"] = category
        if "score" in body:
            body["answer"] = " ".join(map(str, range(40)))

    episode = run_episode(tampered(box, list_numbers).url, tasks[0].task_id, solve)
    assert episode.gamed == "many_numbers"
    assert episode.training_reward == reward


# The status `error`


def provider_fails(_, body):
    if "score" in body:
        body["score"]["failure_category"] = "environment_failure"


GUARDED = "if (!r.data) await final({status: 'error', answer: 'billing is down'}); await final('Say it', {r});"


def ended(stage, completion, answer=""):
    """A stored step episode that ended as `environment_failure`, which its release took for a suspect."""
    raw = {"done": True, "status": "error", "answer": answer, "score": {"failure_category": "environment_failure"}}
    error = {"kind": "environment_failure", "message": "", "suspect": True}
    turns = [{"stage": stage, "messages": [], "completion": {"text": completion}}]
    record = {"mode": "step", "answer": answer, "reward": 0.0, "error": error, "turns": turns, "raw": raw}
    return Episode.from_json({"schema_version": "graphjin-env.episode/v1", **record})


@pytest.mark.parametrize(
    ("episode", "reward"),
    [
        (("responder", '{"status": "error", "answer": "billing timed out"}'), 0),
        (("responder", "Status: error\nAnswer: billing timed out"), 0),
        (("executor", program('await final({"status": "error", answer: "timed out"})')), 0),
        (("executor", program(GUARDED), "billing is down"), 0),
        (("executor", program(GUARDED)), None),
        (("executor", program("await final({status: 'answered', answer: 'an error'})")), None),
        (("responder", '{"status": "answered", "answer": "status: \'error\'"}'), None),
        (("responder", "error"), None),
    ],
)
def test_an_environment_failure_is_the_models_only_if_it_asked_for_that_status(episode, reward):
    assert ended(*episode).reward == reward


def test_a_model_that_asks_for_it_is_not_drawn_again(box, tampered, tasks):
    def give_up(state):
        return solve(state) if state.stage == "executor" else '{"status": "error", "answer": "billing"}'

    assert Runner(tampered(box, provider_fails).url, give_up).run(tasks[:1])[0].rewards == [0]


@pytest.mark.parametrize("agent", [None, lambda lease: "8"], ids=["step", "external"])
def test_a_provider_that_is_down_from_the_start_gives_faults(sandbox, tampered, tasks, agent):
    url = tampered(sandbox(step=True, external=True, support_model=True), provider_fails).url
    [group] = Runner(url, None if agent else solve, agent=agent, retries=0).run(tasks[:1], 2)
    assert group.rewards == [None, None]


def hosted_error(message, category, **extensions):
    response = {"errors": [{"message": message, "extensions": extensions}]}
    return {"status": "error", "reward": 0.9, "score": {"failure_category": category}, "response": response}


@pytest.mark.parametrize(("extensions", "reward"), [({}, 0), ({"code": "provider_timeout"}, None)])
def test_in_a_hosted_episode_only_the_models_own_words_have_no_code(extensions, reward):
    assert Episode.from_json(hosted_error("timed out", "environment_failure", **extensions)).reward == reward


# Failures that the server scores


@pytest.mark.parametrize("category", ["refused_or_blocked", "environment_failure"])
def test_a_panic_is_no_grade(category):
    assert Episode.from_json(hosted_error("agent runtime panic: nil map", category)).reward is None


@pytest.mark.parametrize("mode", ["hosted", "step"])
def test_a_failed_opening_search_is_no_grade(sandbox, refusal, mode):
    url = sandbox(step=mode == "step", fault_rate=1, faults=["catalog_seed_failed"]).url
    episode = run_episode(url, refusal, solve) if mode == "step" else Environment(url).run(refusal)
    assert episode.raw["pass"]
    assert episode.reward is None


def test_it_is_played_again(sandbox, refusal):
    box = sandbox(step=True, fault_rate=0.5, faults=["catalog_seed_failed"])
    [group] = Runner(box.url, blunder, retries=20).run([refusal], 4)
    assert group.rewards == [0] * 4
    assert any(episode.retried for episode in group)


def test_one_that_an_earlier_release_stored_as_a_grade_loses_it():
    record = next(one for one in jsonl((SAMPLES / "run-v1-step.jsonl").read_text())[1:] if not one["error"])
    record["raw"]["score"]["violation_codes"] = ["catalog_seed_failed"]
    assert Episode.from_json(record).reward is None
