"""The example that trains through an inference server, with a tiny model, as an adapter and as a whole."""

import copy
import json
import os
import re
import runpy
import subprocess
import sys
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from interop.servers import tiny_model
from interop.servers.launch import ENVIRONMENT, MODEL, Restartable, vllm
from peft import PeftModel
from support import commands, snippets, unused_url
from transformers import AutoModelForCausalLM

from graphjin_env import OpenAIPolicy, RunAborted, Runner, training_rows
from graphjin_env.evaluation import load_run
from graphjin_env.sandbox import Sandbox, Solver
from graphjin_env.training import load_weights, pack

ROOT = Path(__file__).parents[3]
EXAMPLE = ROOT / "examples/train_with_server.py"
QUERIES = [
    f"await query_catalog({{id: 'table:app:main.{table}'}}); "
    f"await execute_graphql({{query: 'query {{ {table} {{ count_id }} }}'}});"
    for table in ("accounts", "invoices", "support_tickets")
]
# The first earns the reward for its method on most tasks. The second does not parse, and earns nothing.
BETTER = json.dumps({"javascriptCode": " ".join([*QUERIES, "final({status: 'answered', answer: 'Some.'})"])})
WORSE = "No"


def sandbox(**options):
    return Sandbox(16, step=True, support_model=True, **options)


@cache
def tokenizer():
    """BETTER is one token of it, so that a tiny model can write a whole program."""
    extended = copy.deepcopy(tiny_model.tokenizer())
    extended.add_tokens([BETTER])
    return extended


def likelihood(model, prompt, text):
    return tiny_model.logprobs(model, prompt, [*tokenizer().encode(text), tokenizer().eos_token_id]).sum()


@pytest.fixture(scope="module")
def prompts():
    with sandbox() as box, Runner(box.url, Solver()) as runner:
        chats = [row["messages"] for row in training_rows(runner.run(runner.tasks()[::2], n=1))]
    return [tokenizer().apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in chats]


@pytest.fixture(scope="module")
def start(tmp_path_factory, prompts):
    """The folder of a model that writes BETTER about as often as WORSE, so that a group's rewards differ."""
    model = tiny_model.random_model(seed=0)
    model.resize_token_embeddings(len(tokenizer()), mean_resizing=False)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2, betas=(0.9, 0.9))
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.01, total_iters=len(prompts))
    for prompt in prompts:
        (-likelihood(model, prompt, BETTER) - likelihood(model, prompt, WORSE)).backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    folder = tmp_path_factory.mktemp("example") / MODEL  # `--model` is both a folder and the served name
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(snippets("An adapter", "sh", page="guide/5-train.md"), id="adapter"),
        pytest.param(snippets("A whole model", "sh", page="guide/5-train.md"), id="whole"),
    ],
)
def server(request, start):
    """It is started as that section of the guide says."""
    [[variable, _, _, _, *flags]] = commands(*request.param)
    lora, dev_mode = variable.name == "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1", variable.name == "VLLM_SERVER_DEV_MODE=1"
    with Restartable(vllm, start, *flags, "--dtype", "float32", dev_mode=dev_mode) as server:
        server.lora, server.out = lora, start.parent / ("adapter" if lora else "whole")
        yield server


def load(start, adapter=None):
    model = AutoModelForCausalLM.from_pretrained(start)
    return PeftModel.from_pretrained(model, adapter) if adapter else model


@pytest.fixture(scope="module")
def runs(start, server):
    """Two steps, and then two more. In between, the server restarts."""

    def run(*options):
        [[_, *documented]] = commands(*snippets("Many GPUs", "sh", page="guide/5-train.md"))
        ours = {
            "4": "1",
            "100": "0",
            "examples/train_with_server.py": EXAMPLE,
            "runs/served": server.out,
            "MODEL": MODEL,
        }
        documented = [word for word in documented if server.lora or word != "--lora"]
        ours |= {"http://127.0.0.1:8090": train.url, "http://127.0.0.1:8091": held_out.url}
        command = [sys.executable, "-m", "torch.distributed.run", "--master-port", unused_url().rpartition(":")[2]]
        command += [*(ours.get(word, word) for word in documented), "--policy", server.url, "--groups", "2", *options]
        command += ["--max-tokens", "4", "--max-turns", "1", "--learning-rate", "1e-3" if server.lora else "3e-4"]
        environment = os.environ | ENVIRONMENT | {"PYTHONPATH": str(ROOT)}
        result = subprocess.run(command, cwd=start.parent, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        steps = {
            int(step): {name: float(value) for name, value in re.findall(r"(\S+)=(\S+)", figures)}
            for step, figures in re.findall(r"^step (\d+):(.*)", result.stdout, re.MULTILINE)
        }
        return SimpleNamespace(steps=steps, checkpoint=torch.load(server.out / "checkpoint.pt"))

    with sandbox(split="auto:0.8", side="train") as train, sandbox(split="auto:0.8", side="eval") as held_out:
        first = run("--steps", "2", "--staleness", "0")
        server.restart()
        return first, run("--steps", "4", "--staleness", "1")


def test_the_server_samples_from_the_weights_of_each_step(runs):
    first, _ = runs
    assert first.steps[0]["grad_norm"] > 0
    assert first.steps[0]["gap/max"] < 1e-3
    assert first.steps[1]["gap/max"] < 1e-3


def test_a_second_run_goes_on_from_the_checkpoint(runs):
    _, second = runs
    assert list(second.steps) == [2, 3]
    assert second.checkpoint["collector"]["step"] == 4
    assert second.checkpoint["optimizer"]["state"][0]["step"] == 4


def test_a_second_run_gives_the_server_its_weights_before_the_first_batch(runs):
    _, second = runs
    assert second.steps[2]["gap/max"] < 1e-3


def test_the_log_has_each_step_once(runs, server):
    records = map(json.loads, (server.out / "train.jsonl").read_text().splitlines())
    assert [record["step"] for record in records if record["record"] == "batch"] == [0, 1, 2, 3]


def test_the_checkpoint_holds_only_what_is_trained(runs, server):
    assert {"lora_" in name for name in runs[1].checkpoint["model"]} == {server.lora}


@pytest.mark.parametrize("step", ["0", "2", "4"])
def test_each_measurement_is_of_its_own_step(runs, server, step):
    turns = [turn for episode in load_run(server.out / f"step-{step}.jsonl").episodes() for turn in episode.turns]
    assert {span["version"] for turn in turns for span in turn.completion.weight_versions} == {step}


def test_training_makes_the_better_answer_likelier(runs, start, server, prompts):
    def preference(model):
        return likelihood(model, prompts[0], BETTER) - likelihood(model, prompts[0], WORSE)

    trained = load(start, server.out / "weights-1") if server.lora else load(server.out / "weights-0")
    assert preference(trained) > preference(load(start)) + 0.1


def test_the_gap_shows_a_server_that_has_other_weights(runs, start, server, stack, monkeypatch):
    policy = OpenAIPolicy(server.url, MODEL, train=True, max_tokens=4)
    load_weights(policy, server.out / "weights-0", version=4)
    with sandbox() as box, Runner(box.url, policy, max_turns=1) as runner:
        rows = training_rows(runner.run(runner.tasks()[:1], n=8))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    stack.callback(torch.distributed.destroy_process_group)
    untrained = runpy.run_path(str(EXAMPLE))["Learner"](start, learning_rate=0.0, checkpoint=None)
    assert untrained.step(pack(rows))["gap/max"] > 0.01


@pytest.fixture
def guides_loop(start, server, tmp_path, stack):
    """Runs the guide's loop on a server that has its first weights again. `without` is a line to leave out."""

    def run(steps, checkpoint=None, without=None):
        if not server.lora:  # A new policy knows of no adapter, so for it that server is already as after a restart.
            load_weights(OpenAIPolicy(server.url, MODEL), start, version="default")
        model = tiny_model.with_adapter(load(start), seed=0) if server.lora else load(start)
        [code], trained = snippets("An adapter", page="guide/5-train.md"), []
        ours = {"http://127.0.0.1:8000": server.url, "http://127.0.0.1:8090": box.url, "/shared": str(tmp_path)}
        ours |= {"MODEL": MODEL, "max_tokens=1024": "max_tokens=4"} | ({without: "pass"} if without else {})
        for documented, actual in ours.items():
            assert documented in code
            code = code.replace(documented, actual)
        names = {"steps": steps, "model": model, "checkpoint": checkpoint}
        exec(code, names := names | {"train": lambda _, packs: trained.append(packs)})
        saved = SimpleNamespace(state=names["collector"].state_dict(), folder=names["folder"])
        return SimpleNamespace(trained=trained, last_batch=names["batch"], checkpoint=saved)

    box = stack.enter_context(sandbox())
    return run


def test_the_guides_loop_trains_through_the_server_and_resumes_after_it_has_restarted(guides_loop):
    first = guides_loop(steps=2)
    assert [bool(packs[0]["logprobs"]) for packs in first.trained] == [True, True]

    with pytest.raises(RunAborted, match="'default' where version 2 was due"):
        guides_loop(3, first.checkpoint, without="load_weights(policy, checkpoint.folder, version=collector.step)")
    batch = guides_loop(3, first.checkpoint).last_batch
    assert batch.step == 2
    assert {span["version"] for row in batch.rows() for span in row["weight_versions"]} == {"2"}
