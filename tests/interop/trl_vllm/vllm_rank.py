"""One rank of a three-step run with the real vLLM. Its arguments are one JSON object."""

import json
import os
import sys
from functools import partial
from pathlib import Path

import torch
from interop.trl.trl_support import REFUSAL, WatchedTrainer, find_task
from trl.generation import vllm_generation
from weights_on_disk import send_weights_through

from graphjin_env.integrations.trl import Rollout

job, rank, ranks = json.loads(sys.argv[1]), int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
out = Path(job["out"])
torch.distributed.init_process_group("gloo", init_method=(out / "store").as_uri(), rank=rank, world_size=ranks)
config = {"num_generations": 8, "per_device_train_batch_size": 8 // ranks, "max_completion_length": 24}
config |= {"max_steps": 3, "learning_rate": 0.02, "temperature": 0.9, "scale_rewards": "none", "use_vllm": True}
if job["server"]:
    config |= {"vllm_mode": "server", "vllm_server_base_url": job["server"]}
    send_weights_through(out / "weights", job["model"])
else:
    config |= {"vllm_max_model_length": 4096, "vllm_gpu_memory_utilization": 0.05}
    on_a_cpu = {"enforce_eager": True, "kv_cache_memory_bytes": 10**8, "compilation_config": {"custom_ops": ["none"]}}
    vllm_generation.LLM = partial(vllm_generation.LLM, **on_a_cpu)

with Rollout(job["urls"], **job["options"]) as rollout:
    tasks = [find_task(job["urls"][0], REFUSAL)]
    trainer = WatchedTrainer(job["model"], rollout, tasks, out, ddp_backend="gloo", **config)
    if job["withholds_weights"]:
        trainer.vllm_generation.sync_weights()
        trainer.vllm_generation.sync_weights = lambda: None
    trainer.train()
result = {
    "gaps": [entry["sampling/sampling_logp_difference/mean"] for entry in trainer.state.log_history[:3]],
    "rewards": [row["episode"].reward for row in trainer.rows],
    "advantages": [row["advantage"] for row in trainer.rows],
}
(out / f"rank-{rank}.json").write_text(json.dumps(result))
torch.distributed.barrier()
os._exit(0)  # A colocated vLLM has threads that keep the process alive.
