"""A Collector on a RayRunner."""

import os
import signal
import time

import pytest
from support import eventually, forward

from graphjin_env import Completion, InvalidRequest, OpenAIPolicy, WorkQueue
from graphjin_env.evaluation import report
from graphjin_env.integrations.ray import RayRunner
from graphjin_env.sandbox import PolicyServer, Solver
from graphjin_env.training import Collector


@pytest.fixture
def boxes(sandbox):
    return [sandbox(2, step=True), sandbox(2, step=True)]


@pytest.fixture
def on_ray(boxes, stack):
    return lambda policy, **options: stack.enter_context(RayRunner([box.url for box in boxes], policy, **options))


def signed(label=0, seconds=0.0):
    """A solver that writes its process id and a label into each completion's token ids."""
    solver = Solver()

    def policy(state):
        time.sleep(seconds)
        return Completion(solver(state), token_ids=[os.getpid(), label])

    return policy


def test_its_queue_has_every_member_of_a_work_queue(on_ray):
    members = [name for name in [*dir(WorkQueue), "aborted"] if not name.startswith("_")]
    with on_ray(Solver()).queue() as queue:
        assert [name for name in members if not hasattr(queue, name)] == []


@pytest.mark.parametrize("wait", [True, False])
@pytest.mark.parametrize("staleness", [0, 2])
def test_batches_come_from_every_actor_within_the_staleness(on_ray, boxes, tmp_path, staleness, wait):
    runner, rows = on_ray(signed(seconds=0.01)), []
    with Collector(runner, runner.tasks(), n=2, groups=4, staleness=staleness, log=tmp_path / "log.jsonl") as collector:
        for batch, _ in zip(collector, range(4), strict=False):
            assert [group.rewards for group in batch.groups] == [[1.0, 1.0]] * 4
            assert all(batch.step - staleness <= row["version"] <= batch.step for row in batch.rows())
            assert batch.step or batch.metrics["worlds_in_use"] > 0
            rows += batch.rows()
            with collector.updating(wait=wait):
                pass
    assert len({row["token_ids"][0] for row in rows}) == 2
    assert [box.worlds_in_use for box in boxes] == [0, 0]
    report([tmp_path / "log.jsonl"], tmp_path / "report.html")


def test_the_actors_play_ahead_while_the_trainer_has_a_batch(on_ray, tmp_path):
    def note(episode):
        (tmp_path / f"{os.getpid()}-{episode.episode_id}").touch()

    runner = on_ray(Solver(), on_episode=note)
    with Collector(runner, runner.tasks(), n=4, groups=4, staleness=2) as collector:
        next(collector)
        eventually(lambda: len(list(tmp_path.iterdir())) == 3 * 4 * 4)


def test_no_policy_call_runs_inside_updating(on_ray, tmp_path):
    solver, updating = Solver(), tmp_path / "updating"

    def policy(state):
        time.sleep(0.02)
        assert not updating.exists()
        return solver(state)

    runner = on_ray(policy)
    with Collector(runner, runner.tasks(), n=4, groups=2, staleness=4) as collector:
        for _ in range(3):
            next(collector)
            with collector.updating():
                updating.touch()
                time.sleep(0.1)
                updating.unlink()
        assert next(collector).metrics["pass_rate"] == 1


@pytest.mark.parametrize("staleness", [0, 1])
def test_a_policy_that_is_replaced_inside_updating_samples_the_rows_of_its_version(on_ray, staleness):
    runner = on_ray(signed(0, 0.01))
    with Collector(runner, runner.tasks(), n=2, groups=4, staleness=staleness) as collector:
        for _ in range(4):
            rows = next(collector).rows()
            assert [row["token_ids"][1] for row in rows] == [row["version"] for row in rows]
            with collector.updating():
                runner.set_policy(signed(collector.step, 0.01))
    assert max(row["version"] for row in rows) >= 2


def test_outside_updating_the_policy_cannot_be_replaced(on_ray):
    runner = on_ray(Solver())
    with Collector(runner, runner.tasks(), n=1, groups=1) as collector:
        next(collector)
        with pytest.raises(InvalidRequest, match="inside `updating"):
            runner.set_policy(Solver())


def test_training_goes_on_when_an_actor_dies(on_ray):
    runner = on_ray(signed())
    with Collector(runner, runner.tasks(), n=2, groups=4, staleness=1) as collector:
        os.kill(next(collector).rows()[0]["token_ids"][0], signal.SIGKILL)
        for _ in range(3):
            with collector.updating():
                pass
            assert [group.rewards for group in next(collector).groups] == [[1.0, 1.0]] * 4


def test_a_resumed_collector_sends_the_same_seeds(on_ray, stack, peer):
    model = stack.enter_context(PolicyServer())
    proxy = peer(lambda request: forward(request, model.url))
    runner = on_ray(OpenAIPolicy(proxy.url, "policy", seed=1))

    def seeds_of_next_batch(collector):
        proxy.requests.clear()
        next(collector)
        return sorted(request.json["seed"] for request in proxy.requests)

    with Collector(runner, runner.tasks()[:4], n=2, groups=4) as collector:
        first = seeds_of_next_batch(collector)
        state, second = collector.state_dict(), seeds_of_next_batch(collector)
    with Collector(runner, runner.tasks()[:4], n=2, groups=4) as resumed:
        resumed.load_state_dict(state)
        assert seeds_of_next_batch(resumed) == second != first
