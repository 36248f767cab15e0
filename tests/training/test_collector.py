import contextlib
import itertools
import json
import random
import threading
import time
from collections import Counter

import pytest
from support import SAMPLES, eventually, in_background, jsonl, python, take

from graphjin_env import (
    Completion,
    Episode,
    Group,
    InvalidRequest,
    PolicyError,
    RunAborted,
    Runner,
    batched,
    training_rows,
)
from graphjin_env.evaluation import measure
from graphjin_env.sandbox import Solver
from graphjin_env.sft import convert
from graphjin_env.training import Collector, Curriculum, metrics, token_arrays
from graphjin_env.training._log import read_batches
from graphjin_env.training._shared import Packer, Unpacker

solve = Solver()


def slugs(batches):
    return [group.task.slug for batch in batches for group in batch.groups]


def in_batches(policy):
    return batched(lambda states: [policy(state) for state in states])


class Model:
    """A policy that writes its weights into each completion, and fails if they change while it answers."""

    def __init__(self):
        self.weights, self.calls = 0, 0

    def __call__(self, state):
        weights, self.calls = self.weights, self.calls + 1
        time.sleep(random.lognormvariate(-6.5, 1))
        assert self.weights == weights
        return Completion(solve(state), prompt_token_ids=[7], token_ids=[weights])


@pytest.mark.parametrize("staleness", [0, 1, 3])
@pytest.mark.parametrize("wrap", [lambda policy: policy, in_batches], ids=["threads", "batched"])
def test_every_row_has_its_true_version_within_the_bound_and_no_group_is_dropped(sandbox, tasks, staleness, wrap):
    box, model, lags = sandbox(8, step=True, latency=0.003, fault_rate=0.1, faults=["500"]), Model(), set()
    played = Counter()
    with Collector(Runner(box.url, wrap(model), retries=9), tasks[:6], 3, 2, staleness) as collector:
        for step, batch in enumerate(itertools.islice(collector, 9)):
            rows = batch.rows(stage="all")
            assert (batch.step, len(rows)) == (step, 12)
            assert [row["token_ids"] for row in rows] == [[row["version"]] for row in rows]
            lags |= {step - row["version"] for row in rows}
            assert batch.metrics["lag/max"] == max(step - row["version"] for row in rows)
            played.update(slugs([batch]))
            assert staleness or box.worlds_in_use == 0
            with collector.updating():
                calls, model.weights = model.calls, model.weights + 1
                time.sleep(0.005)
                assert model.calls == calls
            assert staleness or (box.worlds_in_use, model.calls) == (0, calls)
    assert (min(lags), max(lags) <= staleness, max(lags) > 0) == (0, True, staleness > 0)
    assert played == {task.slug: 3 for task in tasks[:6]}
    eventually(lambda: box.worlds_in_use == 0)


def test_it_plays_ahead_as_far_as_it_may_and_waits_for_a_slow_group(box, tasks):
    release, first = threading.Event(), []

    def policy(state):
        assert state.episode_id != "step-1" or (first.append(state.task_id) or release.wait(20))
        return solve(state)

    runner = Runner(box.url, policy)
    with Collector(runner, tasks[:20], n=2, groups=3, staleness=2) as collector:
        batch = in_background(lambda: next(collector))
        eventually(lambda: runner.state()["graded"] == 17)
        assert (runner.state()["queued"], runner.state()["running"]) == (0, 1)
        release.set()
        assert first[0] in [group.task.task_id for group in batch().groups]
        with collector.updating():
            pass
        eventually(lambda: runner.state()["graded"] == 24)  # while the user's loop is busy elsewhere


def test_the_version_rises_once_for_each_batch(box, tasks):
    with Collector(Runner(box.url, solve), tasks[:4], n=2, groups=1) as collector:
        versions = []
        for updates in 0, 0, 2, 1:
            for _ in range(updates):
                with collector.updating():
                    pass
            versions += {row["version"] for row in next(collector).rows()}
        with collector.updating(), pytest.raises(InvalidRequest, match="inside `updating"):
            next(collector)
    assert versions == [0, 1, 2, 3]
    with pytest.raises(InvalidRequest, match="closed"):
        next(collector)


def test_a_failed_update_keeps_the_policy_held_until_it_is_repeated(box, tasks):
    model = Model()
    with Collector(Runner(box.url, model, concurrency=1), tasks[:9], n=4, groups=1, staleness=3) as collector:
        next(collector)
        with contextlib.suppress(ConnectionError), collector.updating():
            calls, model.weights = model.calls, "half loaded"
            raise ConnectionError
        time.sleep(0.05)
        with collector.updating():
            assert model.calls == calls
            model.weights = 1
        assert all(row["token_ids"] == [row["version"]] for row in next(collector).rows())


@pytest.mark.parametrize("mode", ["hosted", "external"])
def test_an_update_waits_for_whole_episodes_where_the_calls_cannot_be_seen(sandbox, tasks, mode):
    weights = [0]

    def stamped(_):
        seen = weights[0]
        time.sleep(0.005)
        return f"{seen} {weights[0]}"

    def hosted_policy(state):
        return solve(state) if state.stage == "executor" else json.dumps({"status": "answered", "answer": stamped(0)})

    box = sandbox(4, external=True, policy=hosted_policy)
    runner = Runner(box.url, agent=stamped if mode == "external" else None)
    with Collector(runner, tasks[:9], n=3, groups=2, staleness=2) as collector:
        for batch in itertools.islice(collector, 6):
            for episode in itertools.chain(*batch.groups):
                assert episode.answer == f"{episode.version} {episode.version}"
                assert batch.step - 2 <= episode.version <= batch.step
            with collector.updating():
                weights[0] += 1


def test_an_on_policy_loop_can_measure_with_its_batched_runner(box, tasks):
    runner = Runner(box.url, in_batches(solve))
    with Collector(runner, tasks[:4], n=2, groups=2) as collector:
        for _ in take(collector, 2):
            assert measure(runner, tasks=tasks[:2], repeats=1).summary.graded == 2


def test_epochs_are_shuffled_by_the_seed(box, tasks):
    def order(seed):
        with Collector(Runner(box.url, solve), [task.slug for task in tasks[:8]], 1, 4, seed=seed) as collector:
            return slugs(take(collector, 4))

    first = order(1)
    assert sorted(first[:8]) == sorted(first[8:]) == sorted(task.slug for task in tasks[:8])
    assert (first == order(1), first == order(2), first[:8] == first[8:]) == (True, False, False)


def mixed_on(chosen):
    """A policy whose groups differ on the chosen task ids, and are flat elsewhere."""
    return lambda state: "prose" if state.task_id in chosen and state.repeat == 1 else solve(state)


def test_a_curriculum_prefers_tasks_that_differ_forgets_and_starves_none(box, tasks):
    chosen = {tasks[0].task_id}
    with Collector(Runner(box.url, mixed_on(chosen)), Curriculum(tasks[:6]), n=2, groups=2) as collector:
        before = slugs(take(collector, 35))
        chosen.symmetric_difference_update({tasks[0].task_id, tasks[1].task_id})
        after = slugs(take(collector, 50))
    assert len(set(before[:6])) == len(set(before[10:])) == len(set(after[:60])) == 6
    assert (before[10:].count(tasks[0].slug) > 36, after[60:].count(tasks[1].slug) > 24) == (True, True)


@pytest.mark.parametrize("staleness", [0, 2])
@pytest.mark.parametrize("order", [list, Curriculum])
def test_a_resumed_run_draws_what_an_unbroken_one_would(box, tasks, staleness, order):
    def start():
        policy = mixed_on({tasks[0].task_id, tasks[3].task_id})
        return Collector(Runner(box.url, policy), order(tasks[:5]), n=2, groups=3, staleness=staleness, seed=3)

    with start() as unbroken:
        expected = take(unbroken, 8)
    with start() as first:
        batches = take(first, 4)
        with first.updating():
            pass
    with start() as second:
        second.load_state_dict(json.loads(json.dumps(first.state_dict())))
        batches += take(second, 4)
    assert ([batch.step for batch in batches], slugs(batches)) == ([*range(8)], slugs(expected))
    assert {row["version"] for row in batches[4].rows()} == {4}


def test_a_state_that_does_not_fit_is_refused(box, sandbox, tasks):
    runner = Runner(box.url, solve)
    state = Collector(runner, tasks[:3]).state_dict()
    for wrong, cause in [
        ({}, "not a graphjin-env.collector/v1"),
        (state | {"tasks": state["tasks"][::-1]}, "not these 3"),
        (state | {"identity": state["identity"] | {"reward_profile": "benchmark"}}, "differ in reward_profile"),
        (state | {"drawn": [3]}, "out of range"),
        (state | {"order": {}}, "it has no 'seed'"),
    ]:
        with pytest.raises(InvalidRequest, match=cause):
            Collector(runner, tasks[:3]).load_state_dict(wrong)
    with Collector(runner, tasks[:3], 1, 1) as collector, pytest.raises(InvalidRequest, match="before asking"):
        collector.load_state_dict(next(collector) and state)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"n": 0}, "n must"),
        ({"staleness": -1}, "staleness must"),
        ({"tasks": []}, "no tasks"),
        ({"runner": ""}, "Runner"),
    ],
)
def test_bad_arguments_are_named(box, tasks, options, cause):
    with pytest.raises(InvalidRequest, match=cause):
        Collector(**{"runner": Runner(box.url, solve), "tasks": tasks, **options})


def test_a_dead_server_or_a_bug_ends_the_loop_and_skips_no_group(sandbox, box, tasks):
    dying = sandbox(step=True)
    collector = Collector(Runner(dying.url, solve, patience=0), tasks[:9], n=2, groups=2)
    next(collector)
    dying.close()
    with pytest.raises(RunAborted, match="no server is usable"):
        next(collector)
    assert (collector.state_dict()["step"], len(collector.state_dict()["drawn"])) == (1, 2)
    with pytest.raises(ZeroDivisionError):
        next(Collector(Runner(box.url, lambda _: 1 / 0), tasks, staleness=1))


@pytest.mark.parametrize("wrap", [lambda policy: policy, in_batches], ids=["threads", "batched"])
def test_a_policys_stop_iteration_is_an_error_and_not_the_end_of_training(box, tasks, wrap):
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(Collector(Runner(box.url, wrap(lambda _: next(iter([])))), tasks))


def test_an_outage_is_no_evidence_for_a_curriculum(box, tasks):
    def policy(state):
        if state.task_id == tasks[0].task_id:
            raise PolicyError("down")
        return solve(state)

    with Collector(Runner(box.url, policy, retries=0), Curriculum(tasks[:2]), n=2, groups=2) as collector:
        next(collector)
    assert [bool(played) for _, played, _ in collector.state_dict()["order"]["evidence"]] == [False, True]


def test_metrics_count_only_what_is_known(sandbox, tasks):
    def policy(state):
        if state.task_id == tasks[1].task_id:
            return "x" * 2**20
        cut = state.repeat == 1 and state.task_id == tasks[0].task_id
        return (
            Completion("{", 10, 3, finish_reason="length")
            if cut
            else Completion(solve(state), 10, 5, finish_reason="stop")
        )

    [refusal, *_] = [task for task in tasks if task.category == "refusal"]
    box = sandbox(step=True)
    groups = Runner(box.url, policy, suspect_reward=-5).run(tasks[:2], 2)
    assert {name: figure for name, figure in metrics(groups).items() if not name.startswith("time/")} == {
        "episodes": 4,
        "reward": 0.25,
        "pass_rate": 0.25,
        f"pass_rate/{tasks[0].category}": 0.25,
        "groups_that_differ": 0.5,
        "completions/cut_off": 0.5,
        "completions/unparsable": 4 / 6,
        "ungraded": 2,
        "ungraded/completion_too_large": 2,
        "retried": 0,
        "rate_limits": 0,
        "gamed": 0,
        "turns": 6,
        "tokens/prompt": 40,
        "tokens/completion": 16,
    }
    assert metrics(Runner(box.url, lambda _: '{"javascriptCode": ""}').run([refusal]))["gamed/empty_program"] == 1
    assert metrics([]) == {"episodes": 0, "ungraded": 0, "retried": 0, "rate_limits": 0, "gamed": 0}


def test_shaping_comes_before_the_advantages_and_sees_only_grades(box, tasks):
    def policy(state):
        return "x" * 2**20 if state.repeat == 3 else solve(state)

    [group] = Runner(box.url, policy, suspect_reward=0).run(tasks[:1], 3)
    rows = training_rows([group], reward=lambda episode: episode.reward + episode.repeat / episode.graded)
    expected = [(1, 2, 2 - 5 / 3), (1, 3, 3 - 5 / 3), (0, 0, -5 / 3)]
    assert [(row["reward"], row["shaped_reward"], row["advantage"]) for row in rows] == list(
        map(pytest.approx, expected)
    )
    for wrong in None, float("nan"):
        with pytest.raises(InvalidRequest, match="shaped reward must be a finite number"):
            training_rows([group], reward=lambda _, wrong=wrong: wrong)


def test_token_arrays_line_up_or_say_how_to_get_ids():
    row = {"prompt_token_ids": [1, 2], "token_ids": [3], "logprobs": [-0.5], "advantage": 0.25}
    assert token_arrays([row, row | {"logprobs": None}]) == {
        "input_ids": [[1, 2, 3]] * 2,
        "loss_mask": [[0, 0, 1]] * 2,
        "logprobs": [[0.0, 0.0, -0.5], None],
        "advantage": [0.25] * 2,
    }
    for change, cause in (
        ({"prompt_token_ids": None}, "row 1 has no prompt_token_ids.*return_token_ids"),
        ({"logprobs": []}, "0 logprobs"),
    ):
        with pytest.raises(InvalidRequest, match=cause):
            token_arrays([row, row | change])


def test_the_log_gives_back_every_episode_and_stores_a_prompt_once(sandbox, tasks, tmp_path):
    def policy(state):
        return Completion(solve(state), prompt_token_ids=list(json.dumps(state.messages).encode()), token_ids=[1])

    path, runner = tmp_path / "new" / "log", Runner(sandbox(step=True, prompt_bytes=17_000).url, policy)
    with Collector(runner, tasks[:9], n=4, groups=2, staleness=1, log=path) as collector:
        batches = take(collector, 3)
    assert [(one.step, one.groups, one.metrics) for one in read_batches(path)] == [
        (b.step, b.groups, b.metrics) for b in batches
    ]
    assert path.stat().st_size < 8 * len(json.dumps(batches[0].groups[0][0].to_json()))
    assert convert(path, tmp_path / "sft").records == 48
    assert jsonl((tmp_path / "sft").read_text())[0]["messages"][:-1] == batches[0].rows()[0]["messages"]


def test_the_log_survives_a_kill_and_is_continued(box, tasks, tmp_path):
    path, state = tmp_path / "log", tmp_path / "state"
    code = f"""
import json, os, pathlib, graphjin_env.sandbox, graphjin_env.training
runner = graphjin_env.Runner({box.url!r}, graphjin_env.sandbox.Solver())
collector = graphjin_env.training.Collector(runner, runner.tasks()[:9], n=2, groups=2, log={str(path)!r})
for batch in collector:
    if batch.step == 1:
        pathlib.Path({str(state)!r}).write_text(json.dumps(collector.state_dict()))
    if batch.step == 3:
        os.kill(os.getpid(), 9)
"""
    with python("-c", code) as process:
        assert process.wait(30) == -9
    path.write_bytes(path.read_bytes()[:-900])
    runner = Runner(box.url, solve)
    assert [batch.step for batch in read_batches(path)] == [0, 1, 2]
    with Collector(runner, tasks[:9], n=2, groups=2, log=path) as collector:
        collector.load_state_dict(json.loads(state.read_text()))
        take(collector, 2)
    logged = list(read_batches(path))
    assert [(batch.step, list(map(len, batch.groups))) for batch in logged] == [(n, [2, 2]) for n in (0, 1, 2, 2, 3)]
    assert slugs(logged[2:3]) == slugs(logged[3:4])


def test_the_first_versions_of_the_log_and_the_state_open(box, tasks):
    batches = list(read_batches(SAMPLES / "training-v1.jsonl"))
    assert [(batch.step, type(batch.groups[0]), batch.groups[0].rewards) for batch in batches] == [
        (step, Group, [0, 1]) for step in (0, 1)
    ]
    assert [(type(e), e.version, len(e.turns[0].messages[0]["content"]) > 200) for e in batches[1].groups[0]] == [
        (Episode, 1, True)
    ] * 2
    runner = Runner(box.url, solve)
    state = json.loads((SAMPLES / "collector-v1.json").read_text()) | {"identity": runner.provenance["identity"]}
    with Collector(runner, Curriculum(tasks[:3]), n=2, groups=1) as collector:
        collector.load_state_dict(state)
        assert (collector.state_dict(), next(collector).step) == (state, 2)


def test_shared_values_come_back_whole_however_many_there_are():
    rng, packer, unpacker = random.Random(0), Packer(), Unpacker()
    openings = ["".join(rng.choices("ab✅", k=rng.choice([5, 199, 400]))) for _ in range(900)]
    for _ in range(400):
        texts = [rng.choice(openings) + "x" * rng.choice([0, 1, 900]) for _ in range(rng.choice([1, 3, 3, 3, 3, 40]))]
        texts *= 1 if rng.random() < 0.99 else 0
        record = {"turns": [{"content": text, "prompt_token_ids": list(text.encode())} for text in texts or openings]}
        shared, packed = json.loads(json.dumps(packer.pack(record)))
        for name, value in shared.items():
            unpacker.define(name, value)
        assert unpacker.unpack(packed) == record
