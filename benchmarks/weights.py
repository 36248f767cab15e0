"""One update of a real vLLM, as a LoRA adapter and as a whole model. It needs the vllm suite's environment:

.ci/interop vllm && HF_HUB_OFFLINE=1 .venv-interop/vllm/bin/python -m benchmarks.weights
"""

from __future__ import annotations

import importlib
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from graphjin_env import OpenAIPolicy, StepState
from graphjin_env.training import load_weights

from . import show

MODEL, RANK, UPDATES = "HuggingFaceTB/SmolLM2-135M-Instruct", 16, 5
HELLO = StepState("step-1", observation={"messages": [{"role": "user", "content": "Hello"}]})


class Update(NamedTuple):
    saving: float
    loading: float
    megabytes: float

    @property
    def seconds(self) -> float:
        return self.saving + self.loading


def update(policy: OpenAIPolicy, model: Any, folder: Path) -> Update:
    began = time.perf_counter()
    model.save_pretrained(folder)
    saved = time.perf_counter()
    load_weights(policy, folder, version=folder.name)
    loaded = time.perf_counter()
    assert {span["version"] for span in policy(HELLO).weight_versions or ()} == {folder.name}
    return Update(saved - began, loaded - saved, sum(file.stat().st_size for file in folder.iterdir()) / 1e6)


def median_update(policy: OpenAIPolicy, model: Any) -> Update:
    with tempfile.TemporaryDirectory() as folder:
        updates = [update(policy, model, Path(folder, str(version))) for version in range(UPDATES)]
    return Update(*map(statistics.median, zip(*updates, strict=True)))


def main() -> bool:
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    launch = importlib.import_module("interop.servers.launch")  # It runs vLLM on a CPU, on loopback.
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="bfloat16")
    with launch.vllm(MODEL, "--dtype", "bfloat16", "--enable-lora", "--max-loras", 3, "--max-lora-rank", RANK) as url:
        policy = OpenAIPolicy(url, launch.MODEL, max_tokens=1)
        whole = median_update(policy, model)
        adapter = median_update(policy, get_peft_model(model, LoraConfig(r=RANK, target_modules="all-linear")))
    for name, one in ("whole model", whole), ("adapter", adapter):
        show(f"{name}: megabytes", one.megabytes)
        show(f"{name}: seconds to save", one.saving)
        show(f"{name}: seconds to load", one.loading)
    return all(
        [
            show("bytes of a whole model / an adapter's", whole.megabytes / adapter.megabytes, at_least=10),
            show("time of a whole model / an adapter's", whole.seconds / adapter.seconds, at_least=2),
        ]
    )


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
