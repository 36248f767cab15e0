"""Train a small model on the environment: measure, SFT, measure, GRPO, measure, compare.

    pip install . -r examples/requirements-train.txt
    python examples/train_small_model.py

With no arguments it runs on a CPU against the sandbox, whose rewards are not GraphJin scores.
docs/reference/examples.md describes it.
"""

from __future__ import annotations

import argparse
import contextlib
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase, set_seed
from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

from graphjin_env import Completer, Environment, GraphJinError, OpenAIPolicy, Pool, Runner, by_stage, sft
from graphjin_env.evaluation import Run, compare, measure, report
from graphjin_env.integrations.transformers import transformers_policy
from graphjin_env.integrations.trl import Rollout, graphjin_reward, task_dataset
from graphjin_env.sandbox import Sandbox, Solver
from graphjin_env.training import require_training_side

GPU = torch.cuda.is_available()
TRAINING = {
    "use_cpu": not GPU,
    "bf16": GPU,
    "activation_checkpointing": GPU,  # it trades time for memory, and a CPU is short of time
    "per_device_train_batch_size": 2,
    "save_strategy": "no",
    "report_to": "none",
}


def main() -> None:
    args = parse_arguments()
    teacher: Completer = Solver()
    if args.teacher_url:
        teacher = OpenAIPolicy(args.teacher_url, args.teacher_model, api_key_env=args.teacher_api_key_env)
    with contextlib.ExitStack() as stack:
        train_url = args.train_url or stack.enter_context(sandbox("train")).url
        eval_url = args.eval_url or stack.enter_context(sandbox("eval")).url
        if seen := set(Environment(train_url).tasks()) & set(Environment(eval_url).tasks()):
            sys.exit(f"{len(seen)} tasks are on both servers: start them with one split, on its train and eval sides")
        with Pool(train_url) as pool:
            require_training_side(pool)
        args.out.mkdir(parents=True)

        base = evaluate(args.model, "base", eval_url, teacher, args)
        records = collect(train_url, teacher, args)
        after_sft = train_sft(args.model, records, args)
        tuned = evaluate(after_sft, "sft", eval_url, teacher, args)
        after_grpo = train_grpo(after_sft, train_url, teacher, args)
        final = evaluate(after_grpo, "grpo", eval_url, teacher, args)

    for before, after in (base, tuned), (tuned, final), (base, final):
        print(f"\n== {before.summary.label} against {after.summary.label}\n{compare(before, after)}")
    report([base, tuned, final], args.out / "report.html")
    print(f"\nThe model is in {after_grpo}, and the report is {args.out / 'report.html'}")


def sandbox(side: str) -> Sandbox:
    """With a support model, only the executor stage is left to the policy."""
    return Sandbox(pool=12, step=True, support_model=True, split="auto:0.8", side=side)


def evaluate(checkpoint: str, label: str, url: str, teacher: Completer, args: argparse.Namespace) -> Run:
    """The checkpoint plays the executor. If the server asks for other stages, the teacher answers them."""
    with stage(f"measure {label} on the held-out tasks"):
        set_seed(args.seed)
        model, tokenizer = load(checkpoint)
        policy = transformers_policy(model, tokenizer, max_new_tokens=args.max_new_tokens, temperature=args.temperature)
        with Runner(url, by_stage(teacher, executor=policy)) as runner:
            run = measure(runner, repeats=args.repeats, label=label, out=args.out / f"{label}.jsonl")
        print(run.summary)
    if not run.summary.graded:
        sys.exit("no episode was graded, so there is nothing to compare")
    return run


def collect(url: str, teacher: Completer, args: argparse.Namespace) -> Path:
    """Turn the teacher's passing episodes into one record for each executor turn."""
    episodes, records = Path(args.out, "teacher.jsonl"), Path(args.out, "records.jsonl")
    with stage("collect the teacher's episodes on the training tasks"), Runner(url, teacher) as runner:
        measure(runner, repeats=args.repeats, label="teacher", out=episodes)
        print(sft.convert(episodes, records, format="prompt-completion", stage="executor", dedupe=True))
    return records


def train_sft(checkpoint: str, records: Path, args: argparse.Namespace) -> str:
    config = SFTConfig(
        str(args.out / "sft"),
        num_train_epochs=args.sft_epochs,
        learning_rate=args.sft_learning_rate,
        warmup_steps=3,
        max_length=None,  # the default drops rows with long prompts
        seed=args.seed,
        **TRAINING,
    )
    with stage("SFT"):
        model, tokenizer = load(checkpoint)
        trainer = SFTTrainer(model, config, train_dataset=Dataset.from_json(str(records)), processing_class=tokenizer)
        trainer.train()
        trainer.save_model()
    return str(config.output_dir)


def train_grpo(checkpoint: str, url: str, teacher: Completer, args: argparse.Namespace) -> str:
    config = GRPOConfig(
        str(args.out / "grpo"),
        max_steps=args.grpo_steps,
        learning_rate=args.grpo_learning_rate,
        num_generations=4,
        gradient_accumulation_steps=6,  # 12 episodes a step: three tasks, four times each
        max_completion_length=args.max_new_tokens,
        logging_steps=1,
        seed=args.seed,
        **TRAINING,
    )
    with stage("GRPO"), Rollout(url, helper=teacher) as rollout:
        model, tokenizer = load(checkpoint)
        trainer = GRPOTrainer(
            model,
            reward_funcs=graphjin_reward,
            args=config,
            train_dataset=task_dataset(Environment(url).tasks()),
            processing_class=tokenizer,
            rollout_func=rollout,
        )
        trainer.train()
        trainer.save_model()
    return str(config.output_dir)


def load(checkpoint: str) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """In float32: small updates are lost in bfloat16 weights."""
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    return model.to("cuda" if GPU else "cpu"), AutoTokenizer.from_pretrained(checkpoint)


@contextlib.contextmanager
def stage(title: str) -> Iterator[None]:
    print(f"\n== {title}", flush=True)
    started = time.monotonic()
    yield
    print(f"({time.monotonic() - started:.0f} s)", flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a chat model's name or folder (%(default)s)")
    add("--out", type=Path, default=Path("runs", time.strftime("%Y%m%d-%H%M%S")), help="a new folder (runs/DATE-TIME)")
    add("--train-url", help="a step server with the training tasks (the sandbox)")
    add("--eval-url", help="a step server with the held-out tasks (the sandbox)")
    add("--teacher-url", help="an OpenAI-compatible endpoint (the scripted solver)")
    add("--teacher-model", help="the model to ask it for")
    add("--teacher-api-key-env", help="the variable with its key (OPENAI_API_KEY, for OpenAI and this machine)")
    add("--repeats", type=int, default=1, help="attempts at each task, when measuring and collecting (%(default)s)")
    add("--temperature", type=float, default=0.0, help="when measuring; GRPO samples at 1 (%(default)s)")
    add("--max-new-tokens", type=int, default=112, help="in one completion (%(default)s)")
    add("--sft-epochs", type=float, default=1, help="(%(default)s)")
    add("--sft-learning-rate", type=float, default=3e-4, help="(%(default)s)")
    add("--grpo-steps", type=int, default=8, help="(%(default)s)")
    add("--grpo-learning-rate", type=float, default=1e-5, help="(%(default)s)")
    add("--seed", type=int, default=0, help="(%(default)s)")
    args = parser.parse_args()
    if bool(args.train_url) != bool(args.eval_url):
        parser.error("give --train-url and --eval-url together")
    if bool(args.teacher_url) != bool(args.teacher_model):
        parser.error("give --teacher-url and --teacher-model together")
    if args.train_url and not args.teacher_url:
        parser.error("your own servers need --teacher-url: the scripted solver knows only the sandbox's tasks")
    if args.sft_epochs <= 0 or args.grpo_steps < 1:
        parser.error("--sft-epochs and --grpo-steps must be above 0")
    if args.out.exists():
        parser.error(f"{args.out} exists; name a new folder with --out")
    return args


if __name__ == "__main__":
    try:
        main()
    except GraphJinError as error:
        sys.exit(f"error: {error}")
