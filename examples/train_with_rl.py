"""Teach a small model from the environment's rewards, in plain PyTorch. docs/reference/examples.md explains it.

    pip install . -r examples/requirements-train.txt
    python examples/train_with_rl.py runs/first

Run the same command again to go on from the last checkpoint. The sandbox's rewards are not GraphJin scores.
"""

from __future__ import annotations

import argparse
import random
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from graphjin_env import Completer, Runner, StepState, batched, training_rows
from graphjin_env.evaluation import compare, measure
from graphjin_env.integrations.transformers import pack_logprobs, transformers_policy
from graphjin_env.sandbox import Sandbox, Solver
from graphjin_env.training import Collector, Curriculum, pack

SERVER = {"step": True, "support_model": True, "split": "auto:0.8"}  # the support model leaves us only the executor
GIVE_UP = """{"javascriptCode": "final({status: 'error'})"}"""
PACK_TOKENS = 1024  # a few times the longest row, because attention costs the square of it
SHOWN = ("reward", "pass_rate", "groups_that_differ", "lag/mean", "seconds/step")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BF16 = DEVICE == "cuda" or bool(torch.cpu.get_capabilities().get("avx512_bf16"))  # it is slow where it is emulated


class Learner:
    """Float32 weights to train, and a faster copy to sample from, which stands where an inference server would."""

    def __init__(self, name: str) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(DEVICE).requires_grad_(False)
        dtype = torch.bfloat16 if BF16 else torch.float32
        self.sampler = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(DEVICE)
        layers = self.model.model.layers
        self.trained = layers[len(layers) // 2 :].requires_grad_(True)  # the upper half is enough, and saves time
        self.optimizer = torch.optim.Adam(self.trained.parameters(), fused=True)

    def policy(self, temperature: float) -> Completer:
        """The model gets one try at each task, because retries are slow on a CPU. Return `sample` to allow them."""
        options = {"max_new_tokens": 112, "temperature": temperature, "cache_implementation": "static"}
        sample, tried = transformers_policy(self.sampler, self.tokenizer, **options), set()

        def one_try(states: list[StepState]) -> list[Any]:
            new = {state.episode_id: state for state in states if state.episode_id not in tried}
            answers = dict(zip(new, sample.complete(list(new.values())), strict=True))
            tried.update(new)
            return [answers.get(state.episode_id, GIVE_UP) for state in states]

        return batched(one_try)

    def publish(self) -> None:
        self.sampler.load_state_dict(self.model.state_dict())

    def step(self, rows: list[dict[str, Any]], learning_rate: float) -> None:
        """Make each row's completion more likely, or less, in proportion to its advantage."""
        rows = [row for row in rows if row["advantage"]]
        if not rows:
            return
        tokens = sum(len(row["token_ids"]) for row in rows)
        for tree in pack(rows, max_tokens=PACK_TOKENS):  # what the rows share is computed once
            with torch.autocast(DEVICE, torch.bfloat16, enabled=BF16):
                logprobs = pack_logprobs(self.model, tree)
            weights = logprobs.new_tensor(tree["advantages"])
            if tree["logprobs"]:  # older weights may have sampled a row, which a capped importance ratio corrects
                weights *= (logprobs.detach() - logprobs.new_tensor(tree["logprobs"])).exp().clamp(max=2)
            (-(weights * logprobs).sum() / tokens).backward()
        torch.nn.utils.clip_grad_norm_(self.trained.parameters(), 1.0)
        self.optimizer.param_groups[0]["lr"] = learning_rate
        self.optimizer.step()
        self.optimizer.zero_grad()


def warm_start(learner: Learner, url: str, seed: int) -> None:
    """Imitate 32 of a teacher's episodes. A model that never passes gets no advantage to learn from."""
    with Runner(url, Solver()) as runner:
        groups = runner.run(random.Random(seed).sample(runner.tasks(), 32), n=1)
    rows = [row | {"advantage": 1.0} for row in training_rows(groups) if row["reward"] == 1]
    for row in rows:
        prompt = learner.tokenizer.apply_chat_template(row["messages"], add_generation_prompt=True, return_dict=True)
        row["prompt_token_ids"] = prompt["input_ids"]
        row["token_ids"] = [*learner.tokenizer.encode(row["completion"]), learner.tokenizer.eos_token_id]
    for number, row in enumerate(rows):
        learner.step([row], learning_rate=6e-4 * (1 - number / len(rows)))
    learner.optimizer.state.clear()
    learner.publish()


def evaluate(learner: Learner, step: int, args: argparse.Namespace) -> None:
    """Measure the held-out tasks. A log that was cut off is completed."""
    for name, temperature, repeats in ("sampled", 1, args.repeats), ("greedy", 0, 1):
        with Sandbox(pool=24, side="eval", **SERVER) as box, Runner(box.url, learner.policy(temperature)) as runner:
            label, log = f"{name}-step-{step}", args.out / f"{name}-{step}.jsonl"
            print(measure(runner, repeats=repeats, label=label, out=log, resume=True).summary)


def train(learner: Learner, args: argparse.Namespace) -> None:
    checkpoint = args.out / "checkpoint.pt"
    options = {"staleness": args.staleness, "seed": args.seed, "log": args.out / "train.jsonl"}
    with (
        Sandbox(pool=24 * (args.staleness + 1), side="train", **SERVER) as box,
        Runner(box.url, learner.policy(temperature=1)) as runner,
        Collector(runner, Curriculum(runner.tasks()), n=4, groups=6, **options) as collector,
    ):
        parts = {"weights": learner.trained, "optimizer": learner.optimizer, "collector": collector}

        def save() -> None:
            torch.save({name: part.state_dict() for name, part in parts.items()}, checkpoint.with_suffix(".new"))
            checkpoint.with_suffix(".new").replace(checkpoint)  # so that a crash leaves a whole checkpoint

        if checkpoint.exists():
            for name, state in torch.load(checkpoint).items():
                parts[name].load_state_dict(state)
            learner.publish()
        else:
            warm_start(learner, box.url, args.seed)
            evaluate(learner, 0, args)
            save()

        while collector.step < args.steps:
            batch = next(collector)
            learner.step([row for row in batch.rows(scale=True) if row["token_ids"]], learning_rate=5e-5)
            with collector.updating():
                learner.publish()
            save()
            print(f"step {batch.step}:", {name: round(batch.metrics.get(name, 0), 2) for name in SHOWN}, flush=True)
    evaluate(learner, collector.step, args)

    for name in "greedy", "sampled":
        logs = [args.out / f"{name}-{step}.jsonl" for step in (0, collector.step)]
        print(f"\n== {name}, before and after RL\n{compare(*logs)}")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, help="the folder for the checkpoint and the logs")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or folder (%(default)s)")
    parser.add_argument("--steps", type=int, default=20, help="of RL, in all (%(default)s)")
    parser.add_argument("--staleness", type=int, default=0, help="how many versions old a row may be (%(default)s)")
    parser.add_argument("--repeats", type=int, default=4, help="sampled attempts at each held-out task (%(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="(%(default)s)")
    return parser.parse_args()


if __name__ == "__main__":
    args = parse_arguments()
    args.out.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(args.seed)
    train(Learner(args.model), args)
