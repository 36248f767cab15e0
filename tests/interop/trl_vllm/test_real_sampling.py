"""`GRPOTrainer` with the real vLLM, as a server and colocated, on one rank and on two."""

import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import mean

import pytest
from support import ROOT, unused_url

HERE = Path(__file__).parent
NEAR_ZERO = {"server": 1e-4, "colocate": 0.04}  # Colocated, vLLM computes in bfloat16 and the trainer in float32.


@pytest.fixture
def train(start, tmp_path, request, stack):
    """Runs three steps, and returns each rank's results."""

    def train(mode, boxes, ranks=1, withholds_weights=False, **options):
        job = {"model": str(start), "out": str(tmp_path), "urls": [box.url for box in boxes], "options": options}
        job |= {
            "server": mode == "server" and request.getfixturevalue("server"),
            "withholds_weights": withholds_weights,
        }
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, [ROOT, ROOT / "tests", HERE.parent / "servers/vllm_on_cpu"])),
            "WORLD_SIZE": str(ranks),
            "LOCAL_WORLD_SIZE": str(ranks),
            "MASTER_PORT": unused_url().rpartition(":")[2],
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        }
        processes = []
        for rank in map(str, range(ranks)):
            command = [sys.executable, HERE / "vllm_rank.py", json.dumps(job)]
            processes.append(subprocess.Popen(command, env=environment | {"RANK": rank, "LOCAL_RANK": rank}))
            stack.callback(processes[-1].kill)
        assert [process.wait(900) for process in processes] == [0] * ranks
        assert not any(box.worlds_in_use for box in boxes)
        return [json.loads((tmp_path / f"rank-{rank}.json").read_text()) for rank in range(ranks)]

    return train


def worlds(sandbox, count, **options):
    return sandbox(count, step=True, support_model=True, **options)


def has_learned(result):
    """Whether the first or the second step had a gradient. Either group alone may tie by chance."""
    before_the_last_step = result["advantages"][: 2 * len(result["advantages"]) // 3]
    return any(abs(advantage) > 1e-3 for advantage in before_the_last_step)


@pytest.mark.parametrize("mode", ["server", "colocate"])
def test_one_rank_samples_from_each_steps_weights_and_no_fault_enters_a_baseline(train, sandbox, mode):
    [result] = train(mode, [worlds(sandbox, 2, fault_rate=0.3, faults=["outage", "500"])], retries=0)
    assert max(result["gaps"]) < NEAR_ZERO[mode]
    assert None in result["rewards"]
    assert {0.9, 1.0} <= set(result["rewards"][:16])
    assert has_learned(result)
    for first in 0, 8, 16:
        rewards = result["rewards"][first : first + 8]
        baseline = mean([reward for reward in rewards if reward is not None] or [0])
        expected = [0 if reward is None else reward - baseline for reward in rewards]
        assert result["advantages"][first : first + 8] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("mode", ["server", "colocate"])
def test_two_ranks_sample_from_each_steps_weights(train, sandbox, mode):
    first, _ = train(mode, [worlds(sandbox, 1), worlds(sandbox, 3)], ranks=2)
    assert has_learned(first)
    assert max(first["gaps"]) < NEAR_ZERO[mode]


@pytest.mark.parametrize("mode", ["server", "colocate"])
def test_the_gap_shows_weights_that_were_withheld(train, sandbox, mode):
    [result] = train(mode, [worlds(sandbox, 4)], withholds_weights=True)
    assert result["gaps"][0] < NEAR_ZERO[mode]
    assert max(result["gaps"]) > 2 * NEAR_ZERO["colocate"]
