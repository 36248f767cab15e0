"""examples/train_with_server.py under torchrun, through 5% faults, two restarts, a SIGTERM and a change of ranks."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
import torch
from model_server import ModelServer, tiny_model
from support import ROOT, unused_url

from graphjin_env import training_rows
from graphjin_env.evaluation import load_run
from graphjin_env.sandbox import Sandbox
from graphjin_env.training._log import read_batches

STEPS, LEARNING_RATE = 9, 1e-3
SERVER = {"step": True, "support_model": True, "split": "auto:0.8", "fault_rate": 0.05}


@contextlib.contextmanager
def torchrun(ranks, output, *arguments, restarts=3):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", ranks, "--max-restarts", restarts]
    command += ["--master-addr", "127.0.0.1", "--master-port", unused_url().rpartition(":")[2]]
    command += [ROOT / "examples/train_with_server.py", *arguments]
    variables = {
        "PYTHONPATH": str(ROOT),
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "ADMIN_KEY": "the-admin-key",
        "CUDA_VISIBLE_DEVICES": "",
    }
    with output.open("w") as file, subprocess.Popen(map(str, command), env=os.environ | variables, stdout=file) as job:
        try:
            yield job
        finally:
            job.terminate()


def wait_for_a_held_call(server, job):
    deadline = time.monotonic() + 600
    while not server.calls_held:
        assert job.poll() is None, "the job ended: its output says why"
        assert time.monotonic() < deadline, "the job is stuck"
        time.sleep(0.05)


def printed_steps(output):
    """Each step's figures, in the order printed."""
    return [
        {"step": int(step)} | {name: float(value) for name, value in re.findall(r"(\S+)=(\S+)", figures)}
        for step, figures in re.findall(r"(?m)^step (\d+):(.*)", output.read_text())
    ]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """There are checkpoints at steps 3, 6 and 9, and one thing goes wrong in the middle of a batch before each."""
    folder, address = tmp_path_factory.mktemp("ranks"), unused_url().removeprefix("http://")
    run = SimpleNamespace(out=folder / "run")
    tiny_model().save_pretrained(folder / "model")
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(contextlib.closing(ModelServer(folder / "model")))
        box = stack.enter_context(Sandbox(24, listen=address, **SERVER))
        held_out = stack.enter_context(Sandbox(8, side="eval", **SERVER))
        arguments = [run.out, "--model", folder / "model", "--policy", server.url, "--env", box.url]
        arguments += ["--held-out", held_out.url, "--steps", STEPS, "--save-every", 3, "--staleness", 1]
        arguments += ["--attempts", 4, "--groups", 6, "--pack-tokens", 128, "--learning-rate", LEARNING_RATE]
        arguments += ["--api-key-env", "ADMIN_KEY"]

        server.hold_calls(from_version=1)
        with torchrun(4, folder / "four.txt", *arguments) as job:
            wait_for_a_held_call(server, job)
            box.close()
            box = stack.enter_context(Sandbox(24, listen=address, seed=1, **SERVER))

            server.hold_calls(from_version=4)
            wait_for_a_held_call(server, job)
            server.restart()

            server.hold_calls(from_version=7)
            wait_for_a_held_call(server, job)
            run.held_before_sigterm = box.worlds_in_use
            job.send_signal(signal.SIGTERM)
            job.wait(timeout=600)
            run.held_after_sigterm = box.worlds_in_use

        server.hold_calls(from_version=None)
        with torchrun(2, folder / "two.txt", *arguments) as job:
            assert job.wait(timeout=600) == 0
        run.keys = {request.headers["Authorization"] for request in server.requests}
        run.held_at_the_end = box.worlds_in_use + held_out.worlds_in_use

    run.on_four, run.on_two = printed_steps(folder / "four.txt"), printed_steps(folder / "two.txt")
    run.checkpoint = torch.load(run.out / "checkpoint.pt")
    run.batches = {batch.step: batch for batch in read_batches(run.out / "train.jsonl")}  # a step's last copy counts
    return run


@pytest.fixture(scope="module")
def one_rank(run):
    """The same steps in this process, with a forward pass for each row of the log."""
    model, grad_norms = tiny_model(), []
    optimizer = torch.optim.Adam(model.parameters(), lr=LEARNING_RATE)
    for step in range(STEPS):
        rows = training_rows(run.batches[step].groups, scale=True)
        tokens = sum(len(row["token_ids"]) for row in rows)
        for row in rows:
            ids, count = torch.tensor(row["prompt_token_ids"] + row["token_ids"]), len(row["token_ids"])
            logprobs = model(ids[None, :-1]).logits[0, -count:].log_softmax(-1)[range(count), ids[-count:]]
            ratio = (logprobs.detach() - torch.tensor(row["logprobs"])).exp().clamp(max=2)
            (-row["advantage"] * (ratio * logprobs).sum() / tokens).backward()
        grad_norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        optimizer.step()
        optimizer.zero_grad()
    return SimpleNamespace(weights=model.state_dict(), grad_norms=grad_norms)


def distance(weights, others):
    return torch.cat([(weights[name] - others[name]).flatten() for name in weights]).norm()


def episodes(run):
    return [episode for batch in run.batches.values() for group in batch.groups for episode in group]


def test_the_weights_match_those_of_one_rank_on_the_same_rows(run, one_rank):
    travelled = distance(one_rank.weights, tiny_model().state_dict())
    assert distance(run.checkpoint["model"], one_rank.weights) < 1e-3 * travelled


def test_the_gradients_have_the_size_of_one_ranks(run, one_rank):
    """Adam hides a wrong scale from the weights."""
    grad_norms = {figures["step"]: figures["grad_norm"] for figures in run.on_four + run.on_two}
    assert list(grad_norms.values()) == pytest.approx(one_rank.grad_norms, rel=0.01)


def test_a_restart_of_the_environment_costs_no_step(run):
    assert [figures["step"] for figures in run.on_four[:4]] == [0, 1, 2, 3]


def test_after_a_restart_of_the_model_the_job_goes_on_by_itself(run):
    assert {figures["step"] for figures in run.on_four} >= {4, 5, 6}


def test_no_row_comes_from_the_restarted_models_first_weights(run):
    for step, batch in run.batches.items():
        labels = {span["version"] for row in training_rows(batch.groups) for span in row["weight_versions"]}
        assert labels <= {str(step - 1), str(step)}


def test_two_ranks_go_on_from_the_checkpoint_of_four(run):
    assert [figures["step"] for figures in run.on_two] == [6, 7, 8]


def test_each_start_gives_the_server_the_learners_weights(run):
    gaps = [figures["gap/max"] for figures in run.on_four + run.on_two if figures["lag/max"] == 0]
    assert len(gaps) >= 2
    assert max(gaps) < 1e-4


def test_faults_are_played_again(run):
    assert any(episode.retried for episode in episodes(run))
    assert sum(episode.graded for episode in episodes(run)) > 0.98 * STEPS * 4 * 6


@pytest.mark.parametrize("step", [0, 3, 6, 9])
def test_each_checkpoint_is_measured_on_the_held_out_tasks(run, step):
    measured = {episode.task_id for episode in load_run(run.out / f"step-{step}.jsonl").episodes() if episode.graded}
    assert len(measured) == 24
    assert measured.isdisjoint(episode.task_id for episode in episodes(run))


@pytest.mark.parametrize("step", [0, 3, 6, 9])
def test_each_measured_answer_names_its_checkpoints_weights(run, step):
    turns = [turn for episode in load_run(run.out / f"step-{step}.jsonl").episodes() for turn in episode.turns]
    assert {span["version"] for turn in turns for span in turn.completion.weight_versions} == {str(step)}


def test_the_named_key_goes_with_every_call_and_every_load(run):
    assert run.keys == {"Bearer the-admin-key"}


def test_sigterm_frees_every_world(run):
    assert run.held_before_sigterm > 0
    assert run.held_after_sigterm == 0


def test_no_world_is_held_at_the_end(run):
    assert run.held_at_the_end == 0


def test_a_server_that_also_has_the_held_out_tasks_is_refused(sandbox, stack, tmp_path, capfd):
    tiny_model().save_pretrained(tmp_path / "model")
    server = stack.enter_context(contextlib.closing(ModelServer(tmp_path / "model")))
    whole, held_out = sandbox(step=True), sandbox(side="eval", **SERVER)
    arguments = [tmp_path / "run", "--model", tmp_path / "model", "--policy", server.url, "--steps", 1]
    with torchrun(
        1, tmp_path / "out.txt", *arguments, "--env", whole.url, "--held-out", held_out.url, restarts=0
    ) as job:
        assert job.wait(timeout=600) != 0
    assert "24 tasks are on both servers" in capfd.readouterr().err
