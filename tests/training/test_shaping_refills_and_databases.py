"""A collector for a long run: shaping, refills, several databases, broken tasks and failed updates."""

import contextlib
import itertools
import json
import random
import time

import pytest
from support import SAMPLES, chat, forward, jsonl, take

from graphjin_env import (
    Completion,
    Episode,
    InvalidRequest,
    OpenAIPolicy,
    PolicyError,
    RunAborted,
    Runner,
    batched,
    training_rows,
)
from graphjin_env.evaluation import measure
from graphjin_env.sandbox import Solver
from graphjin_env.training import Collector, Curriculum, metrics
from graphjin_env.training._log import read_batches

solve = Solver()


def tasks_of(batches):
    return [[group.task for group in batch.groups] for batch in batches]


def differs_on(chosen):
    ids = {task.task_id for task in chosen}
    return lambda state: "prose" if state.task_id in ids and state.repeat == 1 else solve(state)


def by_repeat(episode):
    return episode.reward - 0.1 * episode.repeat


def test_shaping_decides_the_rows_the_metrics_and_the_log(box, tasks, tmp_path):
    with Collector(Runner(box.url, solve), tasks[:2], 2, 2, reward=by_repeat, log=tmp_path / "log") as collector:
        batch = next(collector)
    assert [row["advantage"] for row in batch.rows()] == pytest.approx([0.05, -0.05] * 2)
    assert batch.metrics["groups_that_differ"] == 1
    assert batch.metrics["shaped_reward"] == pytest.approx(0.85)
    assert batch.metrics["reward"] == batch.metrics["pass_rate"] == 1
    assert next(read_batches(tmp_path / "log")).groups == batch.groups


def test_a_curriculum_goes_by_the_shaped_rewards(box, tasks):
    with Collector(Runner(box.url, solve), Curriculum(tasks[:1]), 2, 1, reward=by_repeat) as collector:
        next(collector)
    [[differed, _, _]] = collector.state_dict()["order"]["evidence"]
    assert differed == 1


@pytest.mark.parametrize(("suspect_reward", "expected"), [(0, -0.3), (-1, -1), (0.5, 0.5)])
def test_shaping_never_lifts_a_suspect_above_a_graded_attempt(box, tasks, suspect_reward, expected):
    def policy(state):
        return "x" * 2**20 if state.repeat == 1 else "prose"

    [group] = Runner(box.url, policy, suspect_reward=suspect_reward).run(tasks[:1], 3)
    assert training_rows([group], reward=by_repeat)[0]["shaped_reward"] == pytest.approx(expected)


@pytest.mark.parametrize("staleness", [0, 2])
def test_a_refill_takes_the_next_groups_that_differ_whatever_their_speed(sandbox, tasks, staleness):
    box, chosen = sandbox(8, step=True), tasks[:4]
    with Collector(Runner(box.url, solve), tasks[:8], 1, 1) as plain:
        drawn = [task for [task] in tasks_of(take(plain, 32))]

    def policy(state):
        time.sleep(random.uniform(0, 0.01))
        return differs_on(chosen)(state)

    with Collector(Runner(box.url, policy), tasks[:8], 2, 2, staleness, refill=20) as collector:
        batches = take(collector, 6)
    assert list(itertools.chain(*tasks_of(batches))) == [task for task in drawn if task in chosen][:12]
    assert max(batch.step - row["version"] for batch in batches for row in batch.rows()) <= staleness
    assert [batch.metrics["episodes"] for batch in batches] == [2 * batch.metrics["groups_played"] for batch in batches]
    assert sum(batch.metrics["groups_played"] for batch in batches) > 12


def test_ties_stay_in_a_batch_once_the_refills_are_spent(box, tasks, tmp_path):
    with Collector(Runner(box.url, solve), tasks[:8], 2, 2, refill=3, log=tmp_path / "log") as collector:
        batch = next(collector)
        assert box.worlds_in_use == 0
    [logged] = read_batches(tmp_path / "log")
    assert logged.replaced == [0, 1, 2]
    assert logged.groups[3:] == batch.groups


@pytest.fixture
def breaking(box, peer):
    """A server on which the tasks in `broken` answer 500. `resets` has the task id of each try."""

    def respond(request):
        if request.path == "/step/reset":
            proxy.resets.append(request.json["task_id"])
            if proxy.resets[-1] in [task.task_id for task in proxy.broken]:
                return 500, {"error": "prepare_failed"}
        return forward(request, box.url)

    proxy = peer(respond)
    proxy.broken, proxy.resets = [], []
    return proxy


@pytest.fixture
def no_backoff(monkeypatch):
    for module in "dispatcher", "worlds":
        monkeypatch.setattr(f"graphjin_env._core.scheduling.{module}.backoff", lambda _: 0)


@pytest.mark.usefixtures("no_backoff")
@pytest.mark.parametrize("order", [list, Curriculum])
@pytest.mark.parametrize("staleness", [0, 2])
def test_a_resume_is_exact_with_refills_and_broken_tasks(breaking, tasks, order, staleness):
    breaking.broken = tasks[5:7]

    def start():
        runner = Runner(breaking.url, differs_on(tasks[:3]), retries=0)
        return Collector(runner, order(tasks[:7]), 2, 2, staleness, refill=2)

    with start() as unbroken:
        expected = take(unbroken, 8)
    with start() as first:
        batches = take(first, 4)
    with start() as second:
        second.load_state_dict(json.loads(json.dumps(first.state_dict())))
        batches += take(second, 4)
    assert tasks_of(batches) == tasks_of(expected)


@pytest.mark.usefixtures("no_backoff")
def test_broken_tasks_are_set_aside_and_come_back_once_mended(breaking, tasks, caplog):
    breaking.broken = tasks[:2]
    with Collector(Runner(breaking.url, solve, retries=0), tasks[:6], n=1, groups=4) as collector:
        batches = take(collector, 12)
        assert [len(batch.rows()) for batch in batches] == [4] * 12
        assert batches[-1].metrics["tasks_set_aside"] == 2
        assert 2 <= breaking.resets.count(tasks[0].task_id) <= 4  # of 12 epochs
        assert caplog.text.count("aside, because") == 1
        breaking.broken = []
        assert take(collector, 12)[-1].metrics["tasks_set_aside"] == 0


@pytest.mark.parametrize("suspect_reward", [None, 0.0])
def test_a_run_in_which_every_prompt_overflows_stops_and_says_so(box, tasks, suspect_reward):
    def policy(_):
        raise PolicyError("it has 9,000 tokens", kind="context_overflow")

    collector = Collector(Runner(box.url, policy, suspect_reward=suspect_reward), tasks, n=2)
    with pytest.raises(RunAborted, match="context_overflow: it has 9,000 tokens"):
        take(collector, 4)


def test_only_a_completed_update_raises_the_version(box, tasks, caplog):
    with Collector(Runner(box.url, solve), tasks[:9], n=2, groups=1, staleness=1) as collector:
        for batch in itertools.islice(collector, 5):
            with contextlib.suppress(ConnectionError), collector.updating():
                raise ConnectionError
            assert {row["version"] for row in batch.rows()} == {0}
    assert batch.metrics["lag/max"] == 4
    assert caplog.text.count("past staleness=1") == 1


def test_nothing_that_a_user_does_to_a_batch_reaches_the_log(box, tasks, tmp_path):
    ids = itertools.count(1)

    def policy(state):
        return Completion(solve(state), prompt_token_ids=[7] * (300 + next(ids)), token_ids=[1])

    with Collector(Runner(box.url, policy), tasks[:2], n=1, groups=1, log=tmp_path / "log") as collector:
        for turn in next(collector).groups[0][0].turns:
            turn.completion.prompt_token_ids.extend([7] * 50)
        later = next(collector)
    assert list(read_batches(tmp_path / "log"))[1].groups == later.groups


@pytest.fixture
def databases(sandbox, tampered):
    """Two runners whose servers have other data and other tasks. The policy fails on the second."""

    def other_data(_, body):
        body.get("dataset", {}).update(catalog_hash="another")
        body.get("capabilities", {}).update(split="none")

    first = Runner(sandbox(step=True, split="auto:0.5", side="train").url, solve)
    second = Runner(tampered(sandbox(step=True, split="auto:0.5", side="eval"), other_data).url, lambda _: "prose")
    return first, second


def test_several_databases_share_one_order_state_and_log(databases, tmp_path):
    tasks = [task for runner in databases for task in runner.tasks()[:2]]
    with Collector(databases, tasks, n=2, groups=4, staleness=1, log=tmp_path / "log") as collector:
        batch = next(collector)
    assert {group.task for group in batch.groups} == set(tasks)
    assert batch.metrics["pass_rate/database/0"] == 1
    assert batch.metrics["pass_rate/database/1"] == 0
    records = [one["episode"] for one in jsonl((tmp_path / "log").read_text()) if one["record"] == "episode"]
    assert {(one["split_side"], one["passed"]) for one in records} == {("train", True), (None, False)}
    with pytest.raises(InvalidRequest, match="its servers and these differ"):
        Collector(databases[::-1], tasks).load_state_dict(collector.state_dict())


def test_databases_that_serve_the_same_task_take_turns(sandbox, tasks):
    runners = [Runner(sandbox(step=True).url, solve) for _ in range(2)]
    with Collector(runners, tasks[:1], n=1, groups=4) as collector:
        next(collector)
    assert [runner.state()["graded"] for runner in runners] == [2, 2]


def test_databases_must_agree_on_the_reward(box, sandbox, tasks):
    runners = [Runner(box.url, solve), Runner(sandbox(step=True).url, solve, reward_profile="benchmark")]
    with pytest.raises(InvalidRequest, match=r"differ in .*reward_profile"):
        Collector(runners, tasks)


def test_a_batched_policy_cannot_serve_several_databases(box, sandbox, tasks):
    policy = batched(lambda states: list(map(solve, states)))
    with pytest.raises(InvalidRequest, match="batched policy"):
        Collector([Runner(box.url, policy), Runner(sandbox(step=True).url, policy)], tasks)


def test_a_resume_sends_the_seeds_that_an_unbroken_run_would(box, tasks, peer):
    model = peer(lambda request: chat(str(request.json["seed"])))

    def start():
        return Collector(Runner(box.url, OpenAIPolicy(model.url, "m", seed=1, train=False)), tasks[:1], 2, 2, 1)

    def seeds(batches):
        return [row["completion"] for batch in batches for row in batch.rows()]

    with start() as unbroken:
        expected = seeds(take(unbroken, 4))
    with start() as first:
        sent = seeds(take(first, 2))
    with start() as second:
        second.load_state_dict(first.state_dict())
        sent += seeds(take(second, 2))
    assert sent == expected
    assert len(set(sent)) == len(sent)


@pytest.mark.usefixtures("no_backoff")
def test_a_run_whose_first_tasks_are_all_broken_goes_on(breaking, tasks):
    with Collector(Runner(breaking.url, solve), tasks[:20], 1, 1) as plain:
        breaking.broken = [task for [task] in tasks_of(take(plain, 4))]
    with Collector(Runner(breaking.url, solve), tasks[:20], n=8, groups=4) as collector:
        assert next(collector).metrics["tasks_set_aside"] == 4


def test_a_task_that_no_database_serves_is_refused(databases):
    with pytest.raises(InvalidRequest, match="none of the runners serves the task 'nope'"):
        Collector(databases, ["nope"])


def test_a_summarys_metrics_are_a_batchs_where_they_mean_the_same(box, tasks, tmp_path):
    def policy(state):
        return Completion(differs_on(tasks[:1])(state), 10, 5, finish_reason="stop")

    summary = measure(Runner(box.url, policy), tasks=tasks[:2], repeats=2).summary
    of_a_batch = metrics(Runner(box.url, policy).run(tasks[:2], 2))
    del of_a_batch["groups_that_differ"]
    assert of_a_batch.keys() <= summary.metrics.keys()
    of_a_batch = {name: figure for name, figure in of_a_batch.items() if not name.startswith("time/")}
    assert {name: summary.metrics[name] for name in of_a_batch} == of_a_batch


@pytest.mark.parametrize(("count", "expected"), [(5, 10), (0, None)])
def test_an_episode_adds_up_what_its_policy_sampled(box, tasks, count, expected):
    [[episode]] = Runner(box.url, lambda state: (solve(state), 0, count)).run(tasks[:1])
    assert episode.completion_tokens == expected
    assert Episode(mode="step").completion_tokens == 0


def test_a_stored_state_with_tasks_set_aside_opens(box, tasks):
    runner = Runner(box.url, solve)
    state = json.loads((SAMPLES / "collector-v1-set-aside.json").read_text()) | {
        "identity": runner.provenance["identity"]
    }
    collector = Collector(runner, tasks[:3])
    collector.load_state_dict(state)
    assert collector.state_dict() == state


@pytest.mark.parametrize("databases", [1, 2])
@pytest.mark.parametrize(("kind", "count"), [("policy_unavailable", 3), ("context_overflow", 6)])
def test_a_resume_goes_on_past_bad_tasks_as_the_unbroken_run_does(sandbox, tasks, monkeypatch, databases, kind, count):
    monkeypatch.setattr("graphjin_env._core.scheduling.dispatcher.backoff", lambda _: 0)
    urls, bad = [sandbox(2, step=True).url for _ in range(databases)], set()

    def policy(state):
        if state.task_id in bad:
            raise PolicyError("not this task", kind=kind)
        return solve(state)

    def collector(state=None):
        one = Collector([Runner(url, policy) for url in urls], tasks[:24], n=8, groups=1)
        if state:
            one.load_state_dict(state)
        return one

    with collector() as unbroken:
        take(unbroken, 2)
        state = unbroken.state_dict()
        with collector(state) as ahead:
            bad.update(task.task_id for [task] in tasks_of(take(ahead, count * databases)))
        expected = tasks_of(take(unbroken, 13))
    with collector(state) as resumed:
        assert tasks_of(take(resumed, 13)) == expected


@pytest.mark.parametrize("suspect_reward", [0, None])
def test_a_curriculum_treats_tasks_that_always_overflow_as_any_that_tie(box, tasks, suspect_reward):
    overflowing = {task.task_id for task in tasks[:2]}

    def policy(state):
        if state.task_id in overflowing:
            raise PolicyError("too long", kind="context_overflow")
        return solve(state)

    with Collector(Runner(box.url, policy, suspect_reward=suspect_reward), Curriculum(tasks[:8]), 2, 4) as collector:
        figures = [batch.metrics for batch in take(collector, 30)]
    assert sum(one["ungraded"] for one in figures) / sum(one["episodes"] for one in figures) < 0.33


def test_a_retry_does_not_send_the_seeds_of_the_attempt_that_it_replaces(box, tasks, peer):
    endpoint = peer(lambda _: (503, {}) if len(endpoint.requests) == 1 else chat("prose"))
    runner = Runner(box.url, OpenAIPolicy(endpoint.url, "m", seed=1, retries=0, train=False))
    with Collector(runner, tasks[:1], n=1, groups=1) as collector:
        next(collector)
    assert endpoint.requests[0].json["seed"] != endpoint.requests[1].json["seed"]
