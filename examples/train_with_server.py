"""Train a model in PyTorch while vLLM or SGLang samples its episodes. docs/training.md has the figures of a run.

    VLLM_SERVER_DEV_MODE=1 CUDA_VISIBLE_DEVICES=0 vllm serve MODEL --host 127.0.0.1
    CUDA_VISIBLE_DEVICES=1 python examples/train_with_server.py runs/served --model MODEL

For SGLang, start it with --admin-api-key, and put that key in OPENAI_API_KEY. The server reads new weights from the
run's folder, so it must see that folder under the same path. Run the same command again to go on from the checkpoint.

The model must already pass now and then, because attempts that all earn the same reward give no gradient.
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from graphjin_env import OpenAIPolicy, Runner
from graphjin_env.sandbox import Sandbox
from graphjin_env.training import Collector, load_weights

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SHOWN = ("reward", "pass_rate", "groups_that_differ", "lag/max", "gap/mean", "gap/max", "grad_norm", "seconds/step")


def policy_loss(logprobs: torch.Tensor, sampler_logprobs: torch.Tensor, advantages: torch.Tensor) -> torch.Tensor:
    """A policy gradient, summed over sampled tokens. The capped ratio corrects for a sampler with older weights."""
    ratio = (logprobs.detach() - sampler_logprobs).exp().clamp(max=2)
    return -(ratio * advantages * logprobs).sum()


def learner_logprobs(model: torch.nn.Module, row: dict[str, Any]) -> torch.Tensor:
    """The logprob of each token that the server sampled. The ids are the server's: tokenising again can change them."""
    ids = torch.tensor(row["prompt_token_ids"] + row["token_ids"], device=DEVICE)
    count = len(row["token_ids"])
    with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
        logits = model(ids[None, :-1], logits_to_keep=count, use_cache=False).logits[0]
    return -torch.nn.functional.cross_entropy(logits.float(), ids[-count:], reduction="none")


def learn(model: torch.nn.Module, optimizer: torch.optim.Optimizer, rows: list[dict[str, Any]]) -> dict[str, float]:
    """Take one optimizer step, and return the gap between the sampler's logprobs and the learner's.

    Watch that gap. At a lag of 0 it should be rounding alone. If it is more, the server did not sample from the model
    that is being trained: it has other weights, an old cache or other sampling options.
    """
    tokens = sum(len(row["token_ids"]) for row in rows)
    gaps = []
    for row in rows:
        logprobs = learner_logprobs(model, row)
        sampler_logprobs, advantage = logprobs.new_tensor(row["logprobs"]), logprobs.new_tensor(row["advantage"])
        (policy_loss(logprobs, sampler_logprobs, advantage) / tokens).backward()
        gaps.append((logprobs.detach() - sampler_logprobs).abs())
    grad_norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)
    optimizer.step()
    optimizer.zero_grad()
    gap = torch.cat(gaps)
    return {"gap/mean": gap.mean().item(), "gap/max": gap.max().item(), "grad_norm": grad_norm.item()}


def save_checkpoint(parts: dict[str, Any], path: Path) -> None:
    """Write beside the old checkpoint and then replace it, so that a crash leaves a whole one."""
    unfinished = path.with_suffix(".new")
    torch.save({name: part.state_dict() for name, part in parts.items()}, unfinished)
    unfinished.replace(path)


def train(env_urls: list[str], args: argparse.Namespace) -> None:
    checkpoint, weights, log = args.out / "checkpoint.pt", args.out / "weights", args.out / "train.jsonl"
    # The weights are float32, because small updates are lost in bfloat16. The server rounds its copy as it loads it.
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), lr=args.learning_rate, fused=True)
    # train=True samples from the model's own distribution, and asks for token ids, logprobs and weights versions.
    policy = OpenAIPolicy(args.policy, args.model, train=True, max_tokens=args.max_tokens)

    with (
        # An episode that the model ruins, by running out of turns or of context, earns 0. A fault is played again.
        Runner(env_urls, policy, max_turns=args.max_turns, suspect_reward=0.0) as runner,
        Collector(runner, runner.tasks(), n=args.n, groups=args.groups, staleness=args.staleness, log=log) as collector,
    ):
        parts = {"model": model, "optimizer": optimizer, "collector": collector}
        if checkpoint.exists():
            for name, state in torch.load(checkpoint, map_location="cpu").items():
                parts[name].load_state_dict(state)
            optimizer.param_groups[0]["lr"] = args.learning_rate  # the checkpoint brought its own
        else:
            save_checkpoint(parts, checkpoint)  # only the run that began a log may continue it

        # The server may hold any weights by now, so it gets ours before the first batch.
        model.save_pretrained(weights)
        load_weights(policy, weights, version=collector.step)

        while collector.step < args.steps:
            batch = next(collector)  # above staleness 0, the next batches are played while we train on this one
            rows = [row for row in batch.rows(scale=True) if row["token_ids"]]
            metrics = batch.metrics | (learn(model, optimizer, rows) if rows else {})

            model.save_pretrained(weights)
            with collector.updating(wait=False):  # calls in flight pause, and go on under the new weights
                load_weights(policy, weights, version=collector.step)

            if collector.step % args.save_every == 0 or collector.step == args.steps:
                save_checkpoint(parts, checkpoint)
            shown = [f"{name}={metrics[name]:.3g}" for name in SHOWN if name in metrics]
            print(f"step {batch.step}:", *shown, flush=True)  # or hand all the metrics to your tracker


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, help="the folder for the checkpoint, the newest weights and the log")
    parser.add_argument("--model", required=True, help="the name or folder that the inference server was started with")
    parser.add_argument("--policy", default="http://127.0.0.1:8000", help="the inference server (%(default)s)")
    parser.add_argument("--env", nargs="+", help="GraphJin servers in step mode (by default, a sandbox)")
    parser.add_argument("--steps", type=int, default=100, help="in all (%(default)s)")
    parser.add_argument("--n", type=int, default=8, help="attempts at each task (%(default)s)")
    parser.add_argument("--groups", type=int, default=4, help="tasks in a batch (%(default)s)")
    parser.add_argument("--staleness", type=int, default=2, help="how many versions old a row may be (%(default)s)")
    parser.add_argument("--max-tokens", type=int, default=1024, help="in a completion (%(default)s)")
    parser.add_argument("--max-turns", type=int, default=16, help="completions in an episode (%(default)s)")
    parser.add_argument("--learning-rate", type=float, default=1e-6, help="(%(default)s)")
    parser.add_argument("--save-every", type=int, default=10, help="steps between checkpoints (%(default)s)")
    return parser.parse_args()


if __name__ == "__main__":
    args = parse_arguments()
    args.out.mkdir(parents=True, exist_ok=True)
    if args.env:
        train(args.env, args)
    else:  # the sandbox's rewards are not GraphJin scores
        worlds = args.n * args.groups * (args.staleness + 1)
        with Sandbox(worlds, step=True, support_model=True, split="auto:0.8", side="train") as box:
            train([box.url], args)
