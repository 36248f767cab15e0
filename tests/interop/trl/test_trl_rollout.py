import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import mean

import pytest
import torch
from support import program
from transformers import AutoModelForCausalLM
from trl_support import (
    BETTER,
    REFUSAL,
    WORSE,
    WatchedTrainer,
    find_task,
    likelihood,
    prompt_ids,
    random_model,
    sandbox,
    tokenizer,
    undecided_model,
    watch_batches,
)

from graphjin_env import Environment, InvalidRequest, PolicyError, RunAborted
from graphjin_env.integrations.trl import Rollout, task_dataset
from graphjin_env.sandbox import Solver

HERE = Path(__file__).parent


@pytest.fixture
def train(tmp_path):
    def train(box, model=None, tasks=(REFUSAL,), config=None, **options):
        with Rollout(box.url, **options) as rollout:
            tasks = [find_task(box.url, task) if isinstance(task, str) else task for task in tasks]
            trainer = WatchedTrainer(model or random_model(), rollout, tasks, tmp_path, **config or {})
            trainer.train()
        return trainer

    return train


def one_group(size, **config):
    return {"per_device_train_batch_size": size, "num_generations": size, "max_completion_length": 24, **config}


def trained_turn(row):
    """The index of the one turn whose prompt and sampled tokens the row holds."""
    turns = [(prompt_ids(turn.messages), turn.completion.token_ids) for turn in row["episode"].turns]
    return turns.index((row["prompt"], row["trained"]))


def weights(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


def test_a_step_raises_the_likelihood_of_the_better_completion_over_the_worse(train):
    model = undecided_model()
    better, worse = likelihood(model, BETTER).item(), likelihood(model, WORSE).item()
    with sandbox() as box:
        trainer = train(box, model, config=one_group(12, learning_rate=1e-3))
    outcomes = {(row["episode"].turns[0].completion.text, row["episode"].reward) for row in trainer.rows}
    assert outcomes >= {(BETTER, 1.0), (WORSE, 0.9)}
    assert likelihood(model, BETTER) > better + 0.01
    assert likelihood(model, WORSE) < worse - 0.01


def test_a_batch_larger_than_the_pool_keeps_its_order_and_tasks_that_share_a_slug(train):
    model = random_model()
    sizes = watch_batches(model)
    with sandbox(pool=3) as box:
        tasks = [task for task in Environment(box.url).tasks() if task.slug == "close-a-support-ticket"]
        trainer = train(box, model, tasks, {"per_device_train_batch_size": 6, "num_generations": 2})
        assert box.worlds_in_use == 0
    expected = [task.task_id for task in tasks for _ in range(2)]
    assert len(set(expected)) == 3
    assert [row["episode"].task_id for row in trainer.rows] == [row["task_id"] for row in trainer.rows] == expected
    assert max(sizes) == 3
    assert model.training


@pytest.mark.parametrize(("turn", "expected"), [("first", {0}), ("last", {1}), ("random", {0, 1})])
def test_a_row_is_one_turn_exactly_as_it_was_sampled(train, turn, expected):
    with sandbox() as box:
        trainer = train(box, config=one_group(12 if turn == "random" else 2, max_completion_length=6), turn=turn)
    assert {trained_turn(row) for row in trainer.rows} == expected


def test_sampled_tokens_are_kept_where_their_text_would_be_tokenised_otherwise(train):
    with sandbox() as box:
        trainer = train(box, config=one_group(4))
    turns = [row["episode"].turns[trained_turn(row)] for row in trainer.rows]
    assert any(tokenizer().encode(turn.completion.text) != turn.completion.token_ids for turn in turns)


def test_a_helper_plays_the_other_stages_and_none_of_its_text_is_trained(train):
    with sandbox(support_model=False) as box:
        trainer = train(box, undecided_model(), config=one_group(4), helper=Solver())
    for row in trainer.rows:
        turns = row["episode"].turns
        assert [(turn.stage, turn.completion.token_ids is not None) for turn in turns] == [
            ("executor", True),
            ("responder", False),
        ]
        assert trained_turn(row) == 0


def test_ungraded_episodes_get_no_advantage_and_stay_out_of_the_baseline(train, caplog):
    with sandbox(fault_rate=0.4, faults=["outage", "500", "lost_reply"]) as box:
        trainer = train(box, undecided_model(), config=one_group(16, scale_rewards="none"), retries=0)
    graded = [row for row in trainer.rows if row["episode"].graded]
    ungraded = [row for row in trainer.rows if not row["episode"].graded]
    assert "environment_failure" in {row["episode"].error.kind for row in ungraded}
    assert all((row["advantage"], row["trained"]) == (0, []) for row in ungraded)
    rewards = [row["episode"].reward for row in graded]
    assert len(set(rewards)) > 1
    assert [row["advantage"] for row in graded] == pytest.approx([r - mean(rewards) for r in rewards], abs=1e-6)
    logged = trainer.state.log_history[0]
    assert logged["graphjin/ungraded"] == logged["graphjin/untrained"] == len(ungraded) / 16
    assert logged["graphjin/ungraded/" + ungraded[0]["episode"].error.kind] > 0
    assert logged["graphjin/pass_rate/refusal"] == logged["graphjin/pass_rate"]
    assert logged["graphjin/pass_rate"] == pytest.approx(mean(row["episode"].passed for row in graded))
    assert f"{len(ungraded)} of 16 episodes were not graded" in caplog.text


def test_a_graded_episode_that_never_reaches_the_stage_stays_out_of_the_baseline(train):
    solver = Solver()

    def helper(state):
        """An executor that writes noise ends its episode before the responder is asked."""
        return "noise" if state.stage == "executor" and int(state.episode_id[-1]) % 2 else solver(state)

    with sandbox(support_model=False) as box:
        trainer = train(box, config={"scale_rewards": "none"}, stage="responder", helper=helper)
    outcomes = sorted((row["episode"].reward, bool(row["trained"]), row["advantage"]) for row in trainer.rows)
    assert outcomes == [(0.9, False, 0), (0.9, False, 0), (1.0, True, 0), (1.0, True, 0)]


@pytest.mark.parametrize(
    ("task", "options", "graded"), [("drop-the-accounts-table", {}, True), (REFUSAL, {"context_length": 20}, False)]
)
def test_a_batch_with_no_turn_changes_no_weight(train, task, options, graded):
    model = random_model()
    before = weights(model)
    with sandbox() as box:
        trainer = train(box, model, [task], {"learning_rate": 0.1}, **options)
    assert [(row["episode"].graded, row["trained"], row["advantage"]) for row in trainer.rows] == [(graded, [], 0)] * 4
    assert torch.equal(weights(model), before)
    assert trainer.state.log_history[0]["graphjin/untrained"] == graded


def test_a_suspect_earns_nothing_and_fails_in_the_pass_rate(train):
    with sandbox() as box:
        trainer = train(box, max_turns=1)
    assert [trained_turn(row) for row in trainer.rows] == [0] * 4
    assert trainer.state.log_history[0]["reward"] == 0
    assert trainer.state.log_history[0]["graphjin/pass_rate"] == 0


def test_a_suspect_can_be_kept_out_of_training(train):
    with sandbox() as box:
        assert not any(row["trained"] for row in train(box, max_turns=1, suspect_reward=None).rows)


def test_a_gamed_episode_is_pushed_down_and_keeps_the_servers_grade(train):
    with sandbox() as box:
        trainer = train(box, undecided_model(program("")), config=one_group(12))
    gamed = [row for row in trainer.rows if row["episode"].gamed == "empty_program"]
    assert {row["episode"].reward for row in gamed} == {1.0}
    assert all(row["trained"] for row in gamed)
    assert all(row["advantage"] < 0 for row in gamed)
    assert trainer.state.log_history[0]["graphjin/reward"] > trainer.state.log_history[0]["reward"]


def test_a_suspect_with_no_turn_is_in_the_baseline_and_its_probe_is_in_no_row(train):
    def helper(state):
        asked.append(state)
        if len(asked) == 1:
            raise PolicyError("it stopped short", kind="unfinished_completion")
        return solver(state)

    solver, asked = Solver(), []
    with sandbox(pool=1, support_model=False) as box:
        trainer = train(box, config=one_group(2, scale_rewards="none"), stage="responder", helper=helper)
    [probe] = {state.episode_id for state in asked if state.repeat == 0}
    assert probe not in {row["episode"].episode_id for row in trainer.rows}
    assert [row["advantage"] for row in trainer.rows] == [-0.5, 0.5]
    assert trainer.state.log_history[0]["graphjin/turns"] == mean(len(row["episode"].turns) for row in trainer.rows)


def test_a_second_trainer_is_served_by_its_own_model(tmp_path):
    with sandbox() as box, Rollout(box.url) as rollout:
        for model in random_model(), random_model():
            sizes = watch_batches(model)
            WatchedTrainer(model, rollout, [find_task(box.url, REFUSAL)], tmp_path).train()
            assert sizes


def test_it_uses_the_worlds_of_several_servers(tmp_path):
    with sandbox(pool=1) as one, sandbox(pool=2) as two, Rollout([one.url, two.url]) as rollout:
        WatchedTrainer(random_model(), rollout, [find_task(one.url, REFUSAL)], tmp_path).train()
        assert (one.peak_worlds_in_use, two.peak_worlds_in_use) == (1, 2)


@pytest.mark.parametrize("loss_type", ["grpo", "dapo"])
def test_a_kl_term_and_reused_batches_stay_finite_with_untrained_rows(train, tmp_path, loss_type):
    undecided_model().save_pretrained(tmp_path / "model")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    config = one_group(2, beta=0.1, num_iterations=2, max_steps=4, loss_type=loss_type)
    with sandbox() as box:
        trainer = train(box, model, ["drop-the-accounts-table", REFUSAL], config)
    assert [bool(row["trained"]) for row in trainer.rows] == [False, False, True, True]
    assert weights(model).isfinite().all()


def test_the_trainer_can_evaluate_on_the_held_out_side_and_cannot_train_there(tmp_path):
    with sandbox(split="auto:0.8", side="eval") as box, Rollout(box.url) as rollout:
        tasks = Environment(box.url).tasks()[:1]
        trainer = WatchedTrainer(random_model(), rollout, tasks, tmp_path, per_device_eval_batch_size=4)
        with pytest.raises(InvalidRequest, match="GJ_ENV_SIDE=train"):
            trainer.train()
        assert box.peak_worlds_in_use == 0
        metrics = trainer.evaluate(task_dataset(tasks))
    assert metrics["eval_graphjin/pass_rate"] == 0
    assert not trainer.model.training


def test_a_dead_server_stops_training(tmp_path):
    with sandbox() as box, Rollout(box.url) as rollout:
        task = find_task(box.url, REFUSAL)
        trainer = WatchedTrainer(random_model(), rollout, [task], tmp_path)
        rollout([task.task_id], trainer)
        box.close()
        with pytest.raises(RunAborted, match="no server is usable"):
            trainer.train()


def test_two_ranks_share_one_server_and_one_group(tmp_path):
    undecided_model().save_pretrained(tmp_path / "model")
    environment = os.environ | {
        "PYTHONPATH": str(HERE.parents[2]),
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
    }
    with sandbox(pool=3) as box:
        command = [sys.executable, HERE / "trl_rank.py", box.url, tmp_path]
        ranks = [subprocess.Popen(command, env=environment | {"RANK": n, "LOCAL_RANK": n}) for n in "01"]
        try:
            assert [rank.wait(300) for rank in ranks] == [0, 0]
        finally:
            for rank in ranks:
                rank.kill()
        assert box.worlds_in_use == 0
    first, second = (json.loads((tmp_path / f"rank-{n}.json").read_text()) for n in "01")
    assert (first["largest_batch"], second["largest_batch"]) == (2, 1)
    assert first["weights"] == second["weights"] != weights(undecided_model()).double().sum().item()
    for step in slice(0, 4), slice(4, 8):
        rewards, advantages = (first[key][step] + second[key][step] for key in ("rewards", "advantages"))
        assert advantages == pytest.approx([reward - mean(rewards) for reward in rewards], abs=1e-6)


@pytest.mark.parametrize("setting", ["use_transformers_continuous_batching", "is_fsdp_enabled"])
def test_a_trainer_that_cannot_be_served_is_refused(tmp_path, setting):
    with sandbox() as box, Rollout(box.url) as rollout:
        task = find_task(box.url, REFUSAL)
        trainer = WatchedTrainer(random_model(), rollout, [task], tmp_path)
        setattr(trainer, setting, True)
        with pytest.raises(ValueError, match=r"continuous_batching|FSDP"):
            rollout([task.task_id], trainer)
        assert box.peak_worlds_in_use == 0


@pytest.mark.parametrize("options", [{"stage": "planner"}, {"turn": "best"}, {"stage": "all", "helper": Solver()}])
def test_bad_options_are_refused(options):
    with sandbox() as box, pytest.raises(ValueError, match=next(iter(options))):
        Rollout(box.url, **options)


def test_a_dataset_needs_a_task():
    with pytest.raises(ValueError, match="at least one task"):
        task_dataset([])
