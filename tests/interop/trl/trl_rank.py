"""One of the two ranks of a test. Each group of eight has four rows on each."""

import json
import os
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM
from trl_support import REFUSAL, WatchedTrainer, find_task, watch_batches

from graphjin_env.integrations.trl import Rollout

url, out, rank = sys.argv[1], Path(sys.argv[2]), int(os.environ["RANK"])
torch.distributed.init_process_group("gloo", init_method=(out / "store").as_uri(), rank=rank, world_size=2)
model = AutoModelForCausalLM.from_pretrained(out / "model")
sizes = watch_batches(model)
config = {"num_generations": 8, "max_completion_length": 24, "scale_rewards": "none", "learning_rate": 1e-4}
with Rollout(url) as rollout:
    trainer = WatchedTrainer(model, rollout, [find_task(url, REFUSAL)], out, max_steps=2, ddp_backend="gloo", **config)
    trainer.train()
result = {
    "largest_batch": max(sizes),
    "rewards": [row["episode"].reward for row in trainer.rows],
    "advantages": [row["advantage"] for row in trainer.rows],
    "weights": torch.nn.utils.parameters_to_vector(model.parameters()).double().sum().item(),
}
(out / f"rank-{rank}.json").write_text(json.dumps(result))
torch.distributed.destroy_process_group()
