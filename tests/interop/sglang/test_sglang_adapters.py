"""The tests of adapters that both servers take, and those of SGLang's own traps."""

import pytest
from interop.servers import launch, tiny_model
from interop.servers.fixtures import *  # noqa: F403
from interop.servers.test_adapters import *  # noqa: F403
from interop.servers.test_adapters import ask, saved
from interop.servers.test_training import TOLERANCE, largest_gap, sample

from graphjin_env import OpenAIPolicy, PolicyError
from graphjin_env.training import load_weights

ADMIN_KEY = "test-admin-key"


@pytest.fixture(scope="module")
def server(random_folder):
    flags = "--dtype", "float32", "--admin-api-key", ADMIN_KEY
    flags += "--enable-lora", "--max-device-loras", 2, "--max-lora-rank", 8, "--lora-target-modules", "all"
    with launch.Restartable(launch.sglang, random_folder, *flags, admin_key=ADMIN_KEY) as server:
        server.routes = ""
        yield server


def test_the_base_model_keeps_its_ordinary_names_after_a_load(server, policy, random_folder, tmp_path):
    load_weights(policy, saved(model := tiny_model.random_model(seed=1), tmp_path / "newer"), version=1)
    for name in launch.MODEL, "default", str(random_folder), random_folder.name, str(tmp_path / "newer"):
        row = sample(OpenAIPolicy(server.url, name, train=True, max_tokens=2))
        assert largest_gap([row], {"1": model}) < TOLERANCE


@pytest.mark.parametrize(
    "option",
    [
        {"use_rslora": True},
        {"alpha_pattern": {"v_proj": 32}},
        {"modules_to_save": ["lm_head"]},
        {"init_lora_weights": "pissa"},
    ],
)
def test_an_adapter_that_sglang_would_compute_wrongly_is_refused(server, policy, tmp_path, option):
    """`rank_pattern` has no such control: SGLang loads that adapter, and dies at its first call."""
    model = tiny_model.with_adapter(tiny_model.random_model(seed=0), seed=1, **option)
    for name, weights in model.named_parameters():
        if "modules_to_save" in name:
            weights.data *= 2
    with pytest.raises(PolicyError, match=f"SGLang ignores {next(iter(option))}"):
        load_weights(policy, saved(model, tmp_path), version=1)

    ask(server, "POST", "/load_lora_adapter", {"lora_name": "control", "lora_path": str(tmp_path)})
    row = sample(OpenAIPolicy(server.url, "control", train=True, max_tokens=8))
    assert largest_gap([row], {"default": model}) > 100 * TOLERANCE
