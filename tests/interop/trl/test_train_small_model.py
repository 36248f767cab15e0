"""The example, with a tiny model and with servers given by URL."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import forward
from trl_support import random_model, sandbox, tokenizer

from graphjin_env.evaluation import load_run
from graphjin_env.sandbox import PolicyServer

ROOT = Path(__file__).parents[3]


@pytest.fixture
def example(tmp_path, peer):
    def example(train, held_out):
        with PolicyServer() as policy:
            teacher = peer(lambda request: forward(request, policy.url))
            example.sent_to_teacher = teacher.requests
            command = [sys.executable, ROOT / "examples/train_small_model.py", "--model", tmp_path / "tiny"]
            command += ["--train-url", train.url, "--eval-url", held_out.url]
            command += [
                "--teacher-url",
                teacher.url,
                "--teacher-model",
                "policy",
                "--teacher-api-key-env",
                "TEACHER_KEY",
            ]
            command += ["--sft-epochs", "1", "--grpo-steps", "1", "--max-new-tokens", "4"]
            environment = os.environ | {"PYTHONPATH": str(ROOT), "OPENAI_API_KEY": "unused", "TEACHER_KEY": "its-own"}
            return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600)

    return example


def test_it_runs_every_stage_and_writes_under_runs(example, tmp_path):
    random_model().save_pretrained(tmp_path / "tiny")
    tokenizer().save_pretrained(tmp_path / "tiny")
    with sandbox(split="auto:0.95") as train, sandbox(split="auto:0.95", side="eval") as held_out:
        result = example(train, held_out)
    assert result.returncode == 0, result.stderr
    (out,) = (tmp_path / "runs").iterdir()
    assert [load_run(out / f"{label}.jsonl").summary.graded for label in ("base", "sft", "grpo")] == [6, 6, 6]
    assert all((out / name).is_file() for name in ("records.jsonl", "grpo/model.safetensors", "report.html"))
    assert result.stdout.count("indistinguishable") == 3
    assert {request.headers["Authorization"] for request in example.sent_to_teacher} == {"Bearer its-own"}


def test_it_refuses_to_measure_on_tasks_that_it_trains_on(example):
    with sandbox() as train, sandbox(split="auto:0.8", side="eval") as held_out:
        result = example(train, held_out)
    assert result.returncode == 1
    assert "24 tasks are on both servers" in result.stderr


def test_it_refuses_servers_that_were_swapped(example):
    with sandbox(split="auto:0.8") as train, sandbox(split="auto:0.8", side="eval") as held_out:
        result = example(held_out, train)
    assert result.returncode == 1
    assert "GJ_ENV_SIDE=train" in result.stderr
