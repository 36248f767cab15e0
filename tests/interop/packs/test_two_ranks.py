"""Two ranks with packs of different sizes get the gradient of all the rows. Each rank runs this file."""

import datetime
import json
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from support import ROOT
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from benchmarks.architectures import distance, gradient_of_rows, rows, tiny
from graphjin_env.integrations import _pack_logprobs
from graphjin_env.integrations.transformers import pack_logprobs
from graphjin_env.training import pack


def checkpointed(kind, **settings):
    model = tiny(kind, **settings).train()
    model.gradient_checkpointing_enable()
    return model


def with_lora(kind, names):
    return get_peft_model(checkpointed(kind), LoraConfig(target_modules=names, init_lora_weights=False))


def sharded(model):
    for part in *model.model.layers, model.lm_head, model:
        fully_shard(part)
    return model


def looking_for_unused_parameters(model):
    return DistributedDataParallel(model, find_unused_parameters=True)


CASES = {
    "window and tied head": (lambda: checkpointed("gemma3_text", tie_word_embeddings=True), DistributedDataParallel),
    "hybrid": (lambda: checkpointed("qwen3_5_text"), DistributedDataParallel),
    "hybrid with LoRA": (lambda: with_lora("qwen3_5_text", "all-linear"), DistributedDataParallel),
    "LoRA on the head": (lambda: with_lora("lfm2", ["in_proj", "lm_head"]), looking_for_unused_parameters),
    "sharded": (lambda: checkpointed("qwen3_5_text"), sharded),
}


def gradient_error(build, wrap):
    """The second rank's first pack has no targets, and its second is its largest."""
    expected, model = gradient_of_rows(build(), rows()), wrap(build())
    packs = [*pack(rows()[:9]), *pack([]), *pack(rows()[9:10]), *pack(rows()[10:])]
    for tree in packs[dist.get_rank() :: 2]:
        (2 * torch.tensor(tree["advantages"]) * pack_logprobs(model, tree)).sum().backward()
    gradients = [torch.zeros_like(one) if one.grad is None else one.grad for one in model.parameters()]
    return distance(
        torch.cat([(one.full_tensor() if wrap is sharded else one).flatten() for one in gradients]), expected
    )


@pytest.fixture(scope="module")
def errors(tmp_path_factory):
    store = tmp_path_factory.mktemp("ranks") / "store"
    variables = {"PYTHONPATH": f"{ROOT}:{ROOT / 'tests'}", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    options = {"env": os.environ | variables | {"CUDA_VISIBLE_DEVICES": ""}, "stdout": subprocess.PIPE}
    ranks = [subprocess.Popen([sys.executable, __file__, rank, store.as_uri()], **options) for rank in "01"]
    return [json.loads(output) for output, _ in [rank.communicate() for rank in ranks]]


@pytest.mark.parametrize("case", CASES)
def test_each_rank_gets_the_gradient_of_all_the_rows(errors, case):
    assert max(of_a_rank[case] for of_a_rank in errors) < 1e-5


if __name__ == "__main__":
    _pack_logprobs._LOGITS_AT_ONCE = 2000
    dist.init_process_group("gloo", sys.argv[2], datetime.timedelta(minutes=5), world_size=2, rank=int(sys.argv[1]))
    print(json.dumps({name: gradient_error(*case) for name, case in CASES.items()}))
    dist.destroy_process_group()
