"""OpenAIPolicy against a real inference server and a real model."""

import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import fetch, unused_url

from graphjin_env import OpenAIPolicy, Runner

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def endpoint():
    url = unused_url()
    command = [Path(sys.executable).with_name("transformers"), "serve", MODEL, "--device", "cpu", "--dtype", "float32"]
    with subprocess.Popen([*command, "--host", "127.0.0.1", "--port", url.rpartition(":")[2]]) as server:
        try:
            while True:
                assert server.poll() is None, "the server ended"
                try:
                    fetch(url, "GET", "/health")
                    break
                except OSError:
                    time.sleep(0.5)
            yield url
        finally:
            server.kill()


def test_a_real_models_episodes_are_graded(endpoint, sandbox, tasks):
    box = sandbox(step=True, support_model=True)
    [group] = Runner(box.url, OpenAIPolicy(endpoint, MODEL, temperature=0.8, max_tokens=12)).run(tasks[:1], 2)
    completions = [turn.completion for episode in group for turn in episode.turns]
    assert (group.status.ok, group.rewards) == (True, [0, 0])  # no program fits in 12 tokens
    assert all(c.text and c.prompt_tokens > 100 and 0 < c.completion_tokens <= 12 for c in completions)
    assert "length" in {completion.finish_reason for completion in completions}


def test_the_command_line(endpoint, cli, tmp_path):
    result = cli("debug", "--sandbox", "--out", tmp_path, "--policy", endpoint, "--model", MODEL, "--max-tokens", 8)
    assert (result.code, "cannot parse this completion" in result.out) == (0, True)


def test_a_wrong_path_stops_the_run(endpoint, cli):
    result = cli("rollout", "--sandbox", "--policy", endpoint + "/v2", "--model", MODEL)
    assert (result.code, "404" in result.err) == (1, True)
