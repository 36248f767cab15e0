"""A collector and `load_weights` against a real server. The suites `vllm` and `sglang` both run these tests."""

import copy
import os
import shutil

import pytest
import torch

from graphjin_env import PolicyError, Runner, StepState
from graphjin_env.sandbox import Sandbox
from graphjin_env.training import Collector, load_weights

from . import tiny_model

TOLERANCE = 1e-4
STALENESS = 2
HELLO = StepState("step-1", observation={"messages": [{"role": "user", "content": "Hello"}]})


def train(policy, load, folder, *, wait=False, until=lambda batches: True):
    """Collect at least five batches, and then until the condition holds, with new weights after each.

    `load(folder, version)` gives them to the server. Returns the batches, and the model of each version's label.
    """
    models, batches = {"0": tiny_model.random_model(seed=0)}, []
    with (
        Sandbox(3, step=True, support_model=True) as box,
        Runner(box.url, policy) as runner,
        Collector(runner, runner.tasks(), n=2, groups=1, staleness=STALENESS) as collector,
    ):
        for batch in collector:
            batches.append(batch)
            if len(batches) >= 5 and until(batches):
                return batches, models
            assert len(batches) < 50, "the condition never held"
            model = models[str(collector.step)] = nudged(models[str(batch.step)])
            saved = tiny_model.save(model, folder / str(collector.step))
            with collector.updating(wait=wait):
                load(saved, collector.step)
    raise AssertionError("a collector has no last batch")


@torch.no_grad()
def nudged(model):
    """A copy in which every weight has changed."""
    model = copy.deepcopy(model)
    for weights in model.parameters():
        weights += 0.02 * torch.randn_like(weights)
    return model


def rows_of(batches):
    return [row for batch in batches for row in batch.rows()]


def spanning_rows(batches):
    return [row for row in rows_of(batches) if len(row["weight_versions"]) > 1]


@torch.no_grad()
def largest_gap(rows, models, temperature=1.0):
    """The most by which a sampled token's logprob differs from that of transformers, under the version of its span.

    Each version reads the whole row anew. So a row that spans an update passes only if the server has computed the
    prompt and the earlier tokens again under the new weights.
    """
    gaps = []
    for row in rows:
        expected = []
        for span in row["weight_versions"]:
            whole = tiny_model.logprobs(models[span["version"]], row["prompt_token_ids"], row["token_ids"], temperature)
            expected += whole[span["start"] : span["end"]].tolist()
        gaps += [abs(ours - theirs) for ours, theirs in zip(expected, row["logprobs"], strict=True)]
    return max(gaps)


def test_every_token_has_the_logprob_of_the_version_that_its_span_names(url, make_policy, tmp_path):
    policy = make_policy(train=True, max_tokens=32)
    batches, models = train(
        policy,
        lambda folder, version: load_weights(policy, folder, version),
        tmp_path,
        until=lambda batches: len(spanning_rows(batches)) >= 4,
    )
    assert largest_gap(rows_of(batches), models) < TOLERANCE
    for batch in batches:
        assert not any(episode.retried for group in batch.groups for episode in group), "a call in flight was lost"
        assert batch.metrics["rows_that_span_an_update"] == len(spanning_rows([batch])) / len(batch.rows())
        for row in batch.rows():
            versions = [int(span["version"]) for span in row["weight_versions"]]
            assert batch.step - STALENESS <= row["version"] <= min(versions)
            assert max(versions) <= batch.step


def sample(policy):
    """One completion, with the keys of a row."""
    return vars(policy(HELLO))


def test_a_server_without_lora_names_the_flags_and_goes_on(url, make_policy, tmp_path):
    policy = make_policy(train=True, max_tokens=8)
    tiny_model.with_adapter(tiny_model.random_model(seed=0), seed=1).save_pretrained(tmp_path)
    with pytest.raises(PolicyError, match="--enable-lora"):
        load_weights(policy, tmp_path, version=1)
    assert largest_gap([sample(policy)], {"0": tiny_model.random_model(seed=0)}) < TOLERANCE


def test_logprobs_are_those_at_the_temperature(url, make_policy):
    row = sample(make_policy(train=True, temperature=0.5, max_tokens=8))
    assert largest_gap([row], {"0": tiny_model.random_model(seed=0)}, temperature=0.5) < TOLERANCE


@pytest.mark.parametrize("seed", [-1, 7])
def test_no_seed_makes_a_groups_attempts_equal(url, make_policy, box, tasks, seed):
    with Runner(box.url, make_policy(train=True, seed=seed, max_tokens=4)) as runner:
        [group] = runner.run(tasks[:1], n=3)
    assert len({tuple(episode.turns[0].completion.token_ids) for episode in group}) == 3


@pytest.fixture(params=["missing", "empty", "cut short"])
def bad_folder(request, random_folder, tmp_path):
    folder = tmp_path / "bad"
    if request.param == "empty":
        folder.mkdir()
    if request.param == "cut short":
        shutil.copytree(random_folder, folder)
        os.truncate(folder / "model.safetensors", 100_000)
    return folder


def test_after_a_failed_load_the_server_goes_on_with_the_last_weights(make_policy, bad_folder, tmp_path):
    policy, model = make_policy(train=True, max_tokens=8, retries=0), tiny_model.random_model(seed=1)
    load_weights(policy, tiny_model.save(model, tmp_path / "good"), version=1)
    with pytest.raises(PolicyError, match="cannot load weights"):
        load_weights(policy, bad_folder, version=2)
    assert largest_gap([sample(policy)], {"1": model}) < TOLERANCE
