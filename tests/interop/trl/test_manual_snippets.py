"""The manual's code for TRL and transformers, with a tiny model in place of the one that it names."""

import pytest
from support import snippets
from trl import GRPOConfig, GRPOTrainer
from trl_support import REFUSAL, find_task, random_model, sandbox, tokenizer

from graphjin_env.integrations.trl import Rollout, graphjin_reward, task_dataset


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random_model().save_pretrained("tiny")
    tokenizer().save_pretrained("tiny")

    def run(code):
        exec(code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(tmp_path / "tiny")), names := {})
        return names

    return run


def test_the_trainer_takes_a_step_on_graded_episodes(run):
    state = run(snippets("TRL", page="guide/6-frameworks.md")[0])["trainer"].state
    assert (state.global_step, state.log_history[-1]["graphjin/ungraded"]) == (1, 0)


def test_the_second_reward_function_scores_only_the_rows_that_are_trained(run):
    [code] = snippets("TRL")
    brevity = run(code)["brevity"]
    config = GRPOConfig("out", max_steps=1, max_completion_length=6, use_cpu=True, bf16=False)
    with sandbox() as box, Rollout(box.url) as rollout:
        trainer = GRPOTrainer(
            "tiny",
            args=config,
            train_dataset=task_dataset([find_task(box.url, REFUSAL)]),
            rollout_func=rollout,
            reward_funcs=[graphjin_reward, brevity],
        )
        trainer.train()
    assert trainer.state.log_history[-1]["rewards/brevity/mean"] == pytest.approx(-0.02)
    assert brevity(episode=[None], episode_reward=[None]) == [None]


def test_the_policy_gives_rows_with_token_ids(run):
    [code] = snippets("A transformers model", page="reference/policies.md")
    rows = run(code)["rows"]
    assert {row["repeat"] for row in rows} == {1, 2, 3, 4}
    assert all(len(row["token_ids"]) == len(row["logprobs"]) > 0 for row in rows)


def test_the_loop_over_packs_gives_the_model_a_gradient(run):
    names = run(snippets("A transformers model", page="reference/policies.md")[0])
    rows = [row | {"advantage": 1.0} for row in names["rows"]]
    exec(*snippets("Packs", page="guide/5-train.md"), {"rows": rows, "model": names["model"], "rank": 0, "ranks": 1})
    assert names["model"].lm_head.weight.grad.any()
