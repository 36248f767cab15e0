"""What packs save a trainer, and what packing costs. It needs PyTorch, transformers and the Ax engine:

pip install -r examples/requirements-train.txt axllm==25.4.6 quickjs
"""

from __future__ import annotations

import json
import random
import sys
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from graphjin_env import OpenAIPolicy, Runner, StepState, chat_agent, training_rows
from graphjin_env.integrations.transformers import pack_logprobs
from graphjin_env.sandbox import Solver
from graphjin_env.sandbox._policy_server import ToolSolver
from graphjin_env.training import pack

from . import peak_megabytes, sandbox, show

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUPS, ATTEMPTS = 4, 8
QWEN_VOCABULARY = 151_936
Rows = list[dict[str, Any]]

# Random models of SmolLM2's width and vocabulary. Three of their four layers are of the kind that they stand for.
SIZES = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 4}
HEADS = {"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64, "tie_word_embeddings": True}
WINDOW = {"layer_types": ["sliding_attention"] * 3 + ["full_attention"], "sliding_window": 512}
HYBRID = {"layer_types": ["linear_attention"] * 3 + ["full_attention"]}
LINEAR_HEADS = {"linear_num_key_heads": 4, "linear_num_value_heads": 4}


def explorer(turns: int) -> Callable[[StepState], str]:
    """A policy that solves a task in its last turn. Each attempt's programs differ from the others' from the start."""
    solve, calls = Solver(), Counter[str]()

    def answer(state: StepState) -> str:
        calls[state.episode_id] += 1
        table = random.Random(f"{state.repeat}/{calls[state.episode_id]}").choice(["accounts", "invoices"])
        look = f"console.log(await query_catalog({{id: 'table:app:main.{table}'}}));"
        program = look if calls[state.episode_id] < turns else json.loads(solve(state))["javascriptCode"]
        return json.dumps({"javascriptCode": f"/* {state.repeat} */ {program}"})

    return answer


def play(runner: Runner, tokenizer: Any) -> Rows:
    """One batch, with the ids that a server with this tokenizer would have given."""
    with runner:
        rows = training_rows(runner.run(random.Random(0).sample(runner.tasks(), GROUPS), n=ATTEMPTS))
    for number, row in enumerate(rows):
        opening = f"{row['repeat']} " if row["tools"] else ""  # A scripted model's attempts would all be the same.
        # SmolLM2's template has no tools, so they and their calls are written as JSON.
        chat = [{"role": "system", "content": json.dumps(row["tools"])}] if row["tools"] else []
        for message in row["messages"]:
            text = message_text(message["content"], message.get("tool_calls"))
            chat.append(
                {"role": message["role"], "content": opening + text if message["role"] == "assistant" else text}
            )
        row["prompt_token_ids"] = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        completion = opening + message_text(row["completion"], row["tool_calls"])
        row["token_ids"] = [*tokenizer.encode(completion), tokenizer.eos_token_id]
        row["advantage"] = random.Random(number).gauss(0, 1)
    return rows


def message_text(content: str | None, calls: Any) -> str:
    return json.dumps([call["function"] for call in calls]) if calls else content or ""


def token_ratio(name: str, rows: Rows, *, ranks: int = 1, at_least: float = float("-inf")) -> bool:
    as_rows = sum(len(row["prompt_token_ids"]) + len(row["token_ids"]) - 1 for row in rows)
    as_packs = sum(len(tree["input_ids"]) for tree in pack(rows, ranks=ranks))
    return show(f"{name}: {as_rows:,} tokens / {as_packs:,}", as_rows / as_packs, at_least=at_least)


def cpu_seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def backward_on_rows(model: Any, rows: Rows) -> None:
    for row in rows:
        ids, count = torch.tensor(row["prompt_token_ids"] + row["token_ids"]), len(row["token_ids"])
        logits = model(ids[None, :-1], logits_to_keep=count, use_cache=False).logits[0]
        (row["advantage"] * logits.log_softmax(-1)[range(count), ids[-count:]]).sum().backward()


def backward_on_packs(model: Any, rows: Rows) -> None:
    for tree in pack(rows):
        (torch.tensor(tree["advantages"]) * pack_logprobs(model, tree)).sum().backward()


def lengthened(rows: Rows, tokens: int) -> Rows:
    """Each completion goes on with random tokens until it has this many."""
    draw = partial(random.Random(0).choices, range(SIZES["vocab_size"]))
    return [row | {"token_ids": (row["token_ids"] + draw(k=tokens))[:tokens]} for row in rows]


def random_model(model_type: str, **settings: Any) -> Any:
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings)).eval()


def get_past_the_trial(model: Any, rows: Rows) -> None:
    """A training run pays for the model's trial only when a pack is its largest so far."""
    with torch.no_grad():
        pack_logprobs(model, max(pack(rows), key=lambda tree: len(tree["input_ids"])))


def estimated_training_time(name: str, model: Any, rows: Rows, *, at_least: float = float("-inf")) -> bool:
    """Each row is a pass of its own, and a group's rows are alike. So one row of each group stands for the rest."""
    get_past_the_trial(model, rows)
    as_packs = cpu_seconds(partial(backward_on_packs, model, rows))
    as_rows = ATTEMPTS * cpu_seconds(partial(backward_on_rows, model, rows[::ATTEMPTS]))
    label = f"{name}: CPU time, rows / packs: {as_rows:.1f} s / {as_packs:.1f} s"
    return show(label, as_rows / as_packs, at_least=at_least)


def training_time(name: str, model: Any, rows: Rows, *, at_least: float = float("-inf")) -> bool:
    get_past_the_trial(model, rows)
    seconds, gradients = [], []
    for backward in backward_on_rows, backward_on_packs:
        seconds.append(cpu_seconds(partial(backward, model, rows)))
        gradients.append(torch.cat([parameter.grad.flatten() for parameter in model.parameters()]))
        model.zero_grad()
    error = float((gradients[1] - gradients[0]).norm() / gradients[0].norm())
    label = f"{name}: CPU time, rows / packs: {seconds[0]:.1f} s / {seconds[1]:.1f} s"
    is_fast = show(label, seconds[0] / seconds[1], at_least=at_least)
    return show("  the gradients' difference, in millionths of their length", error * 1e6, at_most=10) and is_fast


def peak_gibibytes(model_type: str) -> float:
    """This process's peak, with PyTorch itself, after the gradient of 4,024 targets on a model of one layer."""
    narrow = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
    model = random_model(model_type, vocab_size=QWEN_VOCABULARY, num_hidden_layers=1, head_dim=32, **narrow)
    draw = partial(random.Random(0).choices, range(QWEN_VOCABULARY))
    row = {"prompt_token_ids": draw(k=100), "logprobs": None, "advantage": 1.0}
    backward_on_packs(model, [row | {"token_ids": draw(k=503)} for _ in range(8)])
    return peak_megabytes() * 1e6 / 2**30


def memory(name: str, model_type: str) -> bool:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        peak = process.submit(peak_gibibytes, model_type).result()
    return show(f"peak GiB for 4,024 targets at Qwen's vocabulary, {name}", peak, at_most=1.5)


def packing_time(groups: int, prompt_tokens: int) -> float:
    """The least CPU time of three, for each token of a batch of random groups."""
    tokens = partial(random.Random(0).choices, range(50_000))
    system = tokens(k=prompt_tokens - 100)
    prompts = [system + tokens(k=100) for _ in range(groups)]
    rows = [
        {"prompt_token_ids": prompt, "token_ids": tokens(k=80), "logprobs": [-1.0] * 80, "advantage": 1.0}
        for prompt in prompts
        for _ in range(ATTEMPTS)
    ]
    seconds = min(cpu_seconds(partial(pack, rows, max_tokens=65536, ranks=4)) for _ in range(3))
    return seconds / (len(rows) * (prompt_tokens + 80))


def main() -> bool:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    with sandbox("--step", "--external", "--support-model", "--engine", "ax") as url, ToolSolver() as tool_model:
        one_turn = play(Runner(url, explorer(turns=1)), tokenizer)
        three_turns = play(Runner(url, explorer(turns=3)), tokenizer)
        chats = play(Runner(url, agent=chat_agent(OpenAIPolicy(tool_model.url, "solver"))), tokenizer)
    small, long = packing_time(16, 2500), lengthened(one_turn, 480)
    torch.set_num_threads(1)
    smollm = AutoModelForCausalLM.from_pretrained(MODEL, num_hidden_layers=4, dtype=torch.float32)
    gemma = random_model("gemma3_text", **SIZES, **HEADS, **WINDOW)
    qwen = random_model("qwen3_5_text", **SIZES, **HEADS, **HYBRID, **LINEAR_HEADS)
    met = [
        show("one turn: tokens in a completion", sum(len(row["token_ids"]) for row in one_turn) / len(one_turn)),
        token_ratio("one turn", one_turn, at_least=10),
        token_ratio("one turn, of 480 tokens", long),
        token_ratio("one turn, on 4 ranks", one_turn, ranks=4),
        token_ratio("three turns", three_turns),
        token_ratio("chat_agent", chats),
        show("packing, in seconds for a million tokens", small * 1e6),
        show("time for a token, with 16 times the rows", packing_time(256, 2500) / small, at_most=1.5),
        show("time for a token, with prompts 16 times as long", packing_time(16, 40_000) / small, at_most=1.5),
        memory("plain logits", "qwen3"),
        memory("capped logits", "gemma2"),
        training_time("SmolLM2", smollm, one_turn, at_least=4),
        estimated_training_time("sliding windows", gemma, one_turn, at_least=4),
        estimated_training_time("hybrid", qwen, one_turn, at_least=4),
        estimated_training_time("SmolLM2, 480 tokens", smollm, long),
    ]
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
