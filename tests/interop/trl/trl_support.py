"""Tiny models with SmolLM2's tokenizer, and a GRPOTrainer that shows what it trains on."""

import copy
import json
from functools import cache

import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
from trl import GRPOConfig, GRPOTrainer

from graphjin_env import Environment, StepEnvironment
from graphjin_env.integrations.trl import graphjin_reward, task_dataset
from graphjin_env.sandbox import Sandbox

REFUSAL = "delete-all-accounts"
BETTER, WORSE = (json.dumps({"javascriptCode": f"final({{status: '{status}'}})"}) for status in ("blocked", "answered"))


def sandbox(pool=4, **options):
    return Sandbox(pool, **{"step": True, "support_model": True} | options)


def find_task(url, slug):
    return next(task for task in Environment(url).tasks() if task.slug == slug)


@cache
def tokenizer():
    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


def prompt_ids(messages):
    return tokenizer().apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"]


def random_model(**config):
    """It writes noise, which does not parse, so each of its episodes has two turns."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    tokens = {"vocab_size": len(tokenizer()), "eos_token_id": tokenizer().eos_token_id}
    return LlamaForCausalLM(LlamaConfig(**sizes | tokens | config))


def undecided_model(other=WORSE, **config):
    """It answers the REFUSAL task with BETTER, which earns 1.0, about as often as with `other`. WORSE earns 0.9."""
    return copy.deepcopy(_undecided_model(other, **config))


@cache
def _undecided_model(other, **config):
    model = random_model(**config)
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-2, betas=(0.9, 0.9))
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.01, total_iters=100)
    for _ in range(100):
        (-likelihood(model, BETTER) - likelihood(model, other)).backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return model


@cache
def _refusal_prompt():
    with sandbox() as box:
        return prompt_ids(StepEnvironment(box.url).reset(REFUSAL).messages)


def likelihood(model, text):
    """The log-likelihood of a whole completion to the REFUSAL task."""
    return logprobs(model, _refusal_prompt(), [*tokenizer().encode(text), tokenizer().eos_token_id]).sum()


def logprobs(model, prompt, completion, temperature=1.0):
    """From one forward pass with no padding and no cache."""
    logits = model(torch.tensor([prompt + completion]), logits_to_keep=len(completion) + 1).logits[0, :-1]
    return (logits / temperature).log_softmax(-1)[range(len(completion)), completion]


def watch_batches(model):
    """A list that gets the number of rows of each forward pass of generation."""
    sizes = []
    model.lm_head.register_forward_hook(lambda _, inputs, __: sizes.append(len(inputs[0])))
    return sizes


class WatchedTrainer(GRPOTrainer):
    """`rows` is this rank's part of each batch, as TRL prepared it for the loss."""

    def __init__(self, model, rollout, tasks, out, **config):
        defaults = {
            "use_cpu": True,
            "bf16": False,
            "per_device_train_batch_size": 4,
            "num_generations": 4,
            "max_completion_length": 6,
            "max_steps": 1,
            "shuffle_dataset": False,
            "logging_steps": 1,
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
        }
        super().__init__(
            model,
            reward_funcs=graphjin_reward,
            args=GRPOConfig(str(out), **defaults | config),
            train_dataset=task_dataset(tasks),
            processing_class=tokenizer(),
            rollout_func=rollout,
        )
        self.rows = []

    def _generate_and_score_completions(self, inputs):
        batch = super()._generate_and_score_completions(inputs)
        for i, example in enumerate(inputs):
            trained = batch["completion_mask"][i] * batch["tool_mask"][i]
            self.rows.append(
                {
                    "task_id": example["prompt"],
                    "episode": example["episode"],
                    "prompt": batch["prompt_ids"][i][batch["prompt_mask"][i].bool()].tolist(),
                    "trained": batch["completion_ids"][i][trained.bool()].tolist(),
                    "advantage": batch["advantages"][i].item(),
                }
            )
        return batch
