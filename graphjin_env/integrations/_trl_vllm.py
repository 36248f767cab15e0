"""A policy that samples from a `GRPOTrainer`'s vLLM.

TRL's own `vllm_generation.generate` will not do: the ranks must call it together, and episodes differ in length.
"""

from __future__ import annotations

import logging
import math
import secrets
from functools import partial
from typing import Any

import requests
from trl import GRPOTrainer
from trl.generation.vllm_client import VLLMClient
from vllm import SamplingParams

from .. import Completer, Completion, PolicyError, StepState, batched
from ._token_chat import TokenChat, template_encoder

log = logging.getLogger(__name__)

_REFUSED_OPTIONS = {
    "seed": "it would make a group's attempts equal",
    "n": "a turn is one completion",
    "stop": "a reply must end at a stop token, so use stop_token_ids",
    "structured_outputs": "each stage of an episode has a format of its own",
}
_PENALTIES = {"repetition_penalty": 1.0, "frequency_penalty": 0.0, "presence_penalty": 0.0, "logit_bias": None}


def vllm_policy(trainer: GRPOTrainer, tokenizer: Any, batch_size: int | None, context_length: int | None) -> Completer:
    engine, sampling = trainer.vllm_generation, _sampling_options(trainer)
    if engine.mode == "server":
        client = VLLMClient(engine.server_base_url, engine.server_host, engine.server_port)
        model = client.get_server_info()["model_config"]
        longest, logprobs_mode = model["max_model_len"], model["logprobs_mode"]
    elif engine.tensor_parallel_size > 1 or engine.enable_sleep_mode:
        raise ValueError("Rollout cannot use a colocated vLLM with tensor parallelism or sleep mode: use a server")
    else:
        model = engine.llm.llm_engine.model_config
        longest, logprobs_mode = model.max_model_len, model.logprobs_mode
    if trainer.vllm_importance_sampling_correction:
        _check_for_bias(sampling, trainer.temperature, logprobs_mode)
    context_length = min(longest, context_length or longest)
    if sampling["max_tokens"] >= context_length:
        raise ValueError(f"max_completion_length leaves no room for a prompt in a context of {context_length} tokens")
    encode = template_encoder(tokenizer, trainer.chat_template_kwargs)
    stop_ids = [*trainer.eos_token_ids, *sampling["stop_token_ids"]]
    chat = TokenChat(tokenizer, encode, sampling["max_tokens"], context_length, stop_ids)
    if engine.mode == "server":
        return partial(_ask_server, client, chat, sampling)
    return batched(partial(chat.answer_all, generate=partial(_ask_colocated, engine.llm, sampling)), batch_size)


def _sampling_options(trainer: GRPOTrainer) -> dict[str, Any]:
    """All are given, because vLLM takes one that is left out from the checkpoint's own config."""
    engine = trainer.vllm_generation
    options = {
        "temperature": engine.temperature,
        "top_p": engine.top_p,
        "top_k": engine.top_k,
        "min_p": engine.min_p or 0.0,
        "repetition_penalty": engine.repetition_penalty,
        "max_tokens": engine.max_completion_length,
        **engine.generation_kwargs,
        "logprobs": 0,  # Only the sampled token's.
    }
    for name, reason in _REFUSED_OPTIONS.items():
        if name in options:
            raise ValueError(f"drop {name} from generation_kwargs: {reason}")
    if engine.structured_outputs_regex is not None:
        raise ValueError(f"drop vllm_structured_outputs_regex: {_REFUSED_OPTIONS['structured_outputs']}")
    return options


def _check_for_bias(sampling: dict[str, Any], trainers_temperature: float, logprobs_mode: str) -> None:
    """TRL weighs each row by the ratio of its own probabilities to vLLM's, and drops a row whose ratio is large."""
    way_out = "or set vllm_importance_sampling_correction=False"
    if sampling["top_p"] < 1 or sampling["top_k"] > 0 or sampling["min_p"] > 0:
        cause = "a rollout_func cannot tell TRL which tokens they left, so its importance ratio would be biased"
        raise ValueError(f"top_p, top_k and min_p filter the tokens, and {cause}: leave them off, {way_out}")
    changed = [name for name, neutral in _PENALTIES.items() if sampling.get(name, neutral) != neutral]
    if logprobs_mode != "processed_logprobs" and (changed or sampling["temperature"] != 1):
        remedy = f"start vLLM with --logprobs-mode processed_logprobs, {way_out}"
        raise ValueError(f"vLLM's logprobs leave out the temperature and the penalties, which biases TRL: {remedy}")
    if sampling["temperature"] != trainers_temperature:
        changed.append("the temperature in generation_kwargs")
    if changed:
        log.warning("vLLM applies %s and the trainer does not, so their logprobs will differ", " and ".join(changed))


def _ask_server(client: VLLMClient, chat: TokenChat, sampling: dict[str, Any], state: StepState) -> Completion:
    prompt = chat.prompt(state)
    seed = secrets.randbits(31)  # Without one, a server's data-parallel engines draw the same numbers.
    try:
        reply = client.generate([prompt], generation_kwargs={**sampling, "seed": seed})
    except requests.RequestException as error:  # TRL raises a plain Exception for a refusal, which ends the run.
        raise PolicyError(f"vLLM at {client.base_url} failed: {error}") from error
    [tokens], [logprobs] = reply["completion_ids"], reply["logprobs"] or [[]]
    return chat.completion(prompt, tokens, [math.nan if chosen is None else chosen for (chosen,) in logprobs])


def _ask_colocated(llm: Any, sampling: dict[str, Any], prompts: list[list[int]]) -> list[tuple[list[int], list[float]]]:
    results = llm.generate([{"prompt_token_ids": ids} for ids in prompts], SamplingParams(**sampling), use_tqdm=False)
    samples = []
    for result in results:
        [output] = result.outputs
        logprobs = [step[token].logprob for token, step in zip(output.token_ids, output.logprobs, strict=True)]
        samples.append((list(output.token_ids), logprobs))
    return samples
