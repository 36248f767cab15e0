"""The RL example and its control, with tiny models. docs/reference/figures.md has the figures of full runs."""

import copy
import json
import os
import runpy
import subprocess
import sys

import pytest
import torch
from support import commands, snippets
from trl_support import BETTER, REFUSAL, WORSE, likelihood, random_model, sandbox, tokenizer, undecided_model

from benchmarks.rl_control import EXAMPLE, shuffled_rows
from graphjin_env import Runner, training_rows
from graphjin_env.evaluation import load_run
from graphjin_env.sandbox import Solver
from graphjin_env.training import Collector

ROOT = EXAMPLE.parents[1]


def saved(model, folder):
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def test_it_runs_and_the_same_command_goes_on_from_the_checkpoint(tmp_path):
    model = random_model()
    model.generation_config.eos_token_id = list(range(0, len(tokenizer()), 2))  # so that its completions are short
    _, [script, _] = commands(*snippets("A model in your process", "sh", page="guide/5-train.md"))
    command = [sys.executable, ROOT / script, tmp_path / "run", "--model", saved(model, tmp_path / "tiny")]

    def run(steps):
        options = ["--repeats", "1", "--staleness", "1", "--steps", str(steps)]
        environment = os.environ | {"PYTHONPATH": str(ROOT)}
        result = subprocess.run(command + options, env=environment, capture_output=True, text=True, timeout=600)
        assert result.returncode == 0, result.stderr
        return result.stdout, torch.load(tmp_path / "run/checkpoint.pt")

    (first, before), (second, after) = run(1), run(2)
    assert ("step 0:" in first, "step 0:" in second, "step 1:" in second) == (True, False, True)
    assert (before["collector"]["step"], after["collector"]["step"]) == (1, 2)
    # No reward differs, so only the warm start has changed the weights, and the second run must have loaded them.
    torch.testing.assert_close(after["weights"], before["weights"], rtol=0, atol=0)
    assert not torch.equal(after["weights"]["0.mlp.up_proj.weight"], model.model.layers[0].mlp.up_proj.weight)
    assert "sampled, before and after RL" in second
    records = [json.loads(line) for line in (tmp_path / "run/train.jsonl").read_text().splitlines()]
    assert [record["step"] for record in records if record["record"] == "batch"] == [0, 1]
    logs = [f"run/{name}-{step}.jsonl" for name in ("sampled", "greedy") for step in (0, 1, 2)]
    assert [load_run(tmp_path / log).summary.graded for log in logs] == [24] * 6


def test_steps_move_the_sampler_towards_the_higher_reward(tmp_path):
    learner = runpy.run_path(str(EXAMPLE))["Learner"](saved(undecided_model(), tmp_path))

    def preference():
        sampler = copy.deepcopy(learner.sampler).float()
        return (likelihood(sampler, BETTER) - likelihood(sampler, WORSE)).item()

    before = preference()
    with sandbox(pool=16) as box, Runner(box.url, learner.policy(1)) as runner:
        rows = training_rows(runner.run([REFUSAL], n=16), scale=True)
    for _ in range(5):
        learner.step([row for row in rows if row["completion"] in (BETTER, WORSE)], learning_rate=3e-3)
    assert preference() == pytest.approx(before)
    learner.publish()
    assert preference() > before + 0.1


def test_the_control_keeps_the_advantages_and_gives_them_to_other_rows():
    with sandbox() as box, Runner(box.url, Solver(0.5)) as runner, Collector(runner, runner.tasks()) as collector:
        batch = next(collector)
    true, shuffled = ([row["advantage"] for row in rows] for rows in (batch.rows(), shuffled_rows(batch)))
    assert true != shuffled
    assert sorted(true) == sorted(shuffled)
