"""Train a model on any number of GPUs while vLLM or SGLang samples its episodes. See docs/guide/5-train.md.

    VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 CUDA_VISIBLE_DEVICES=0 vllm serve MODEL --host 127.0.0.1 \\
        --enable-lora --max-loras 3 --max-lora-rank 16
    CUDA_VISIBLE_DEVICES=1,2,3,4 torchrun --nproc-per-node 4 --max-restarts 100 \\
        examples/train_with_server.py runs/served --model MODEL --lora

Without --lora it trains every weight, and vLLM needs VLLM_SERVER_DEV_MODE=1.

Rank 0 collects the episodes, and every rank trains on its share of them. The same command goes on from the checkpoint,
with any number of ranks. The ranks and the server must all see the run's folder under the same path.
For SGLang, start it with --admin-api-key, and name the variable that holds that key with --api-key-env.

The model must already pass now and then, because attempts that all earn the same reward give no gradient.
"""

from __future__ import annotations

import argparse
import os
import signal
import sys
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM

from graphjin_env import OpenAIPolicy, Runner
from graphjin_env.evaluation import measure
from graphjin_env.integrations.transformers import pack_logprobs
from graphjin_env.sandbox import Sandbox
from graphjin_env.training import Collector, load_weights, pack

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SHOWN = ("reward", "pass_rate", "groups_that_differ", "lag/max", "gap/mean", "gap/max", "grad_norm", "seconds/step")


def policy_loss(logprobs: torch.Tensor, sampler_logprobs: torch.Tensor, advantages: torch.Tensor) -> torch.Tensor:
    """A policy gradient, summed over sampled tokens. The capped ratio corrects for a sampler with older weights."""
    ratio = (logprobs.detach() - sampler_logprobs).exp().clamp(max=2)
    return -(ratio * advantages * logprobs).sum()


class Learner:
    """One rank's copy of the model and the optimizer."""

    def __init__(self, name: str, learning_rate: float, checkpoint: dict[str, Any] | None, lora_rank: int = 0) -> None:
        # What is trained is float32, because small updates are lost in bfloat16. The server rounds its own copy.
        dtype = torch.bfloat16 if lora_rank and DEVICE == "cuda" else torch.float32
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(DEVICE)
        if lora_rank:
            from peft import LoraConfig, get_peft_model

            config = LoraConfig(r=lora_rank, lora_alpha=32, target_modules="all-linear")
            self.model = get_peft_model(self.model, config)  # it makes the adapter float32
        self.optimizer = torch.optim.Adam([one for one in self.model.parameters() if one.requires_grad], fused=True)
        if checkpoint:
            self.model.load_state_dict(self.model.state_dict() | checkpoint["model"])
            self.optimizer.load_state_dict(checkpoint["optimizer"])
        self.optimizer.param_groups[0]["lr"] = learning_rate
        self.parallel = DistributedDataParallel(self.model)

    def state_dict(self) -> dict[str, torch.Tensor]:
        """The weights that are trained."""
        weights = self.model.state_dict(keep_vars=True)
        return {name: tensor.detach() for name, tensor in weights.items() if tensor.requires_grad}

    def step(self, packs: list[dict[str, Any]]) -> dict[str, float]:
        """Take one optimizer step with the other ranks. Return the gap between the sampler's logprobs and ours.

        Watch that gap. At a lag of 0 it should be rounding alone. If it is more, the server did not sample from the
        model that is being trained: it has other weights, an old cache or other sampling options.
        """
        rank, ranks = dist.get_rank(), dist.get_world_size()
        tokens = sum(len(tree["targets"]) for tree in packs)
        if not tokens:
            return {}
        gaps = []
        for tree in packs[rank::ranks]:
            with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
                logprobs = pack_logprobs(self.parallel, tree)
            sampler_logprobs = logprobs.new_tensor(tree["logprobs"])
            loss = policy_loss(logprobs, sampler_logprobs, logprobs.new_tensor(tree["advantages"]))
            (loss * ranks / tokens).backward()  # the ranks' gradients are averaged, and we want their sum
            gaps += (logprobs.detach() - sampler_logprobs).abs().tolist()
        grad_norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0, error_if_nonfinite=True)
        self.optimizer.step()
        self.optimizer.zero_grad()

        gaps_by_rank = [None] * ranks
        dist.all_gather_object(gaps_by_rank, gaps)
        gaps = [gap for of_a_rank in gaps_by_rank for gap in of_a_rank]
        return {"gap/mean": sum(gaps) / tokens, "gap/max": max(gaps), "grad_norm": grad_norm.item()}


def join_the_other_ranks() -> None:
    if DEVICE == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    store, rank, ranks = next(dist.rendezvous("env://"))
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if DEVICE == "cuda" else "gloo",
        # After a restart, torchrun's store still has the addresses of the ranks that ended.
        store=dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store),
        rank=rank,
        world_size=ranks,
        timeout=timedelta(hours=6),  # the others wait while rank 0 collects, measures or waits for a server
    )


def from_rank_0(value: Any = None) -> Any:
    """Every rank calls this, and gets the value that rank 0 gave."""
    values = [value]
    dist.broadcast_object_list(values, src=0)
    return values[0]


def save_checkpoint(parts: dict[str, Any], path: Path) -> None:
    """Write beside the old checkpoint and then replace it, so that a crash leaves a whole one."""
    unfinished = path.with_suffix(".new")
    torch.save({name: part.state_dict() for name, part in parts.items()}, unfinished)
    unfinished.replace(path)


def lead(learner: Learner, collector_state: dict[str, Any] | None, args: argparse.Namespace) -> None:
    """Rank 0's loop. It alone talks to the environment and to the inference server."""
    policy = OpenAIPolicy(args.policy, args.model, api_key_env=args.api_key_env, max_tokens=args.max_tokens)
    batches = {"n": args.attempts, "groups": args.groups, "staleness": args.staleness}
    with (
        Runner(args.env, policy, max_turns=args.max_turns) as runner,
        Runner(args.held_out, policy, max_turns=args.max_turns) as held_out,
        Collector(runner, runner.tasks(), log=args.out / "train.jsonl", **batches) as collector,
    ):
        if seen := set(runner.tasks()) & set(held_out.tasks()):
            sys.exit(f"{len(seen)} tasks are on both servers: start them with one split, on its train and eval sides")
        parts = {"model": learner, "optimizer": learner.optimizer, "collector": collector}

        def publish(*, measuring: bool) -> None:
            # The server may read a folder again: the last model if a load fails, and any adapter that is in use.
            folder = args.out / f"weights-{collector.step % (args.staleness + 2 if args.lora else 2)}"
            learner.model.save_pretrained(folder)
            with collector.updating(wait=False):  # calls in flight go on
                load_weights(policy, folder, version=collector.step)
                if measuring:
                    label = f"step-{collector.step}"
                    run = measure(held_out, label=label, out=args.out / f"{label}.jsonl", resume=True)
                    print(run.summary, flush=True)

        if collector_state:
            collector.load_state_dict(collector_state)
        publish(measuring=True)  # the server may hold any weights by now

        while collector.step < args.steps:
            batch = next(collector)  # above staleness 0, the next batches are played while we train on this one
            packs = pack(batch.rows(scale=True), max_tokens=args.pack_tokens, ranks=dist.get_world_size())
            metrics = batch.metrics | learner.step(from_rank_0(packs))
            shown = [f"{name}={metrics[name]:.3g}" for name in SHOWN if name in metrics]
            print(f"step {batch.step}:", *shown, flush=True)  # or hand all the metrics to your tracker

            saving = collector.step % args.save_every == 0 or collector.step == args.steps
            if saving:
                save_checkpoint(parts, args.out / "checkpoint.pt")
            publish(measuring=saving)
    from_rank_0(None)


def follow(learner: Learner) -> None:
    """The loop of every other rank."""
    while packs := from_rank_0():
        learner.step(packs)


def main(args: argparse.Namespace) -> None:
    path = args.out / "checkpoint.pt"
    checkpoint = torch.load(path, map_location="cpu", mmap=True) if path.exists() else None
    learner = Learner(args.model, args.learning_rate, checkpoint, args.lora_rank if args.lora else 0)
    if dist.get_rank() > 0:
        follow(learner)
        return

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a job that is stopped frees its worlds
    args.out.mkdir(parents=True, exist_ok=True)
    collector_state = checkpoint["collector"] if checkpoint else None
    if args.env:
        lead(learner, collector_state, args)
    else:  # the sandbox's rewards are not GraphJin scores
        worlds = args.attempts * args.groups * (args.staleness + 1)
        server = {"step": True, "support_model": True, "split": "auto:0.8"}
        with Sandbox(worlds, side="train", **server) as train, Sandbox(worlds, side="eval", **server) as held_out:
            args.env, args.held_out = train.url, held_out.url
            lead(learner, collector_state, args)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, help="the folder for the checkpoint, the newest weights and the logs")
    parser.add_argument("--model", required=True, help="the name or folder that the inference server was started with")
    parser.add_argument("--policy", default="http://127.0.0.1:8000", help="the inference server (%(default)s)")
    parser.add_argument("--api-key-env", help="the variable with its key (OPENAI_API_KEY, if it is on this machine)")
    parser.add_argument("--env", nargs="+", help="GraphJin servers in step mode (by default, a sandbox)")
    parser.add_argument("--held-out", nargs="+", help="those that serve the other side of the split")
    parser.add_argument("--lora", action="store_true", help="train a LoRA adapter, and not every weight")
    parser.add_argument("--lora-rank", type=int, default=16, help="at most the server's --max-lora-rank (%(default)s)")
    parser.add_argument("--steps", type=int, default=100, help="in all (%(default)s)")
    parser.add_argument("--attempts", type=int, default=8, help="at each task (%(default)s)")
    parser.add_argument("--groups", type=int, default=4, help="tasks in a batch (%(default)s)")
    parser.add_argument("--staleness", type=int, default=2, help="how many versions old a row may be (%(default)s)")
    parser.add_argument("--max-tokens", type=int, default=1024, help="in a completion (%(default)s)")
    parser.add_argument("--max-turns", type=int, default=16, help="completions in an episode (%(default)s)")
    parser.add_argument("--pack-tokens", type=int, default=16384, help="in one forward pass (%(default)s)")
    parser.add_argument("--learning-rate", type=float, help="(1e-5 with --lora, and 1e-6 without)")
    parser.add_argument("--save-every", type=int, default=10, help="steps between measured checkpoints (%(default)s)")
    args = parser.parse_args()
    if args.learning_rate is None:
        args.learning_rate = 1e-5 if args.lora else 1e-6
    if bool(args.env) != bool(args.held_out):
        parser.error("--env and --held-out go together")
    return args


if __name__ == "__main__":
    args = parse_arguments()
    join_the_other_ranks()
    main(args)
    dist.destroy_process_group()
