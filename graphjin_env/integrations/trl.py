"""Step episodes for TRL's `GRPOTrainer`: its dataset, its `rollout_func` and its reward function.

with Rollout(url) as rollout:
    dataset = task_dataset(Environment(url).tasks())
    GRPOTrainer(model, reward_funcs=graphjin_reward, train_dataset=dataset, rollout_func=rollout).train()
"""

from __future__ import annotations

import logging
import math
import random
import secrets
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, Literal

from .. import (
    Completer,
    Completion,
    Episode,
    Group,
    PolicyError,
    Pool,
    Runner,
    StepState,
    Task,
    batched,
    by_stage,
    training_rows,
)
from ..training import metrics
from . import refuse_held_out
from ._token_chat import TokenChat, template_encoder

try:
    from datasets import Dataset
    from transformers.integrations import is_deepspeed_zero3_enabled
    from trl import GRPOTrainer
    from trl.generation.vllm_client import VLLMClient

    from .transformers import transformers_policy
except ImportError as error:
    raise ImportError(f"{__name__} needs TRL and PyTorch: pip install torch trl") from error

__all__ = ["Rollout", "graphjin_reward", "task_dataset"]

log = logging.getLogger(__name__)

_TOTALS = ("ungraded", "untrained", "retries", "retried", "gamed", "turns", "tokens")
_LEFT_TO_TRL = ("episodes", "groups_that_differ")  # a rank may have only a part of each group
_Row = dict[str, Any]
_PICKS: dict[str, Callable[[list[_Row]], _Row]] = {
    "random": random.choice,  # the trainer seeds this generator, and saves it in checkpoints
    "first": itemgetter(0),
    "last": itemgetter(-1),
}
_REFUSED_OPTIONS = {
    "seed": "it would make a group's attempts equal",
    "n": "a turn is one completion",
    "stop": "a reply must end at a stop token, so use stop_token_ids",
    "structured_outputs": "each stage of an episode has a format of its own",
}
_PENALTIES = {"repetition_penalty": 1.0, "frequency_penalty": 0.0, "presence_penalty": 0.0, "logit_bias": None}


def task_dataset(tasks: Iterable[Task]) -> Dataset:
    """One row a task. `prompt` is the task's id, because TRL passes only that column to a `rollout_func`."""
    rows = [
        {
            "prompt": task.task_id,
            "slug": task.slug,
            "question": task.prompt,
            "category": task.category,
            "difficulty": task.difficulty,
            "writes": task.writes,
        }
        for task in tasks
    ]
    if not rows:
        raise ValueError("a dataset needs at least one task")
    return Dataset.from_list(rows)


class Rollout:
    """A `rollout_func` that plays one episode for each row with the trainer's model, and returns one turn of it.

    `turn` picks among the episode's turns of `stage`. `helper` answers the other stages; without one, the model does.
    `concurrency` is the most worlds that this rank may hold. By default the ranks divide them. `batch_size` and
    `context_length` are those of `transformers_policy`. Other keywords go to the `Runner`.

    With `use_vllm`, it samples from the trainer's vLLM, which may be a server or colocated.
    """

    def __init__(
        self,
        url_or_urls: str | Sequence[str],
        *,
        stage: str = "executor",
        turn: Literal["random", "first", "last"] = "random",
        helper: Completer | None = None,
        concurrency: int | None = None,
        batch_size: int | None = None,
        context_length: int | None = None,
        **runner_options: Any,
    ) -> None:
        training_rows([], stage=stage)  # refuses an unknown stage
        if turn not in _PICKS:
            raise ValueError(f"turn must be one of {', '.join(_PICKS)}, not {turn!r}")
        if stage == "all" and helper is not None:
            raise ValueError("stage='all' leaves no stage for a helper")
        self._urls = url_or_urls
        self._stage, self._pick, self._helper = stage, _PICKS[turn], helper
        self._concurrency, self._batch_size, self._context_length = concurrency, batch_size, context_length
        self._runner_options = runner_options
        self._trainer: GRPOTrainer | None = None
        self._runner: Runner | None = None
        self._pool: Pool | None = None

    def __call__(self, prompts: list[str], trainer: GRPOTrainer) -> dict[str, list[Any]]:
        """TRL has already repeated each prompt `num_generations` times. No world is held when this returns."""
        if trainer.use_vllm:
            trainer.accelerator.wait_for_everyone()  # Rank 0 may still be sending the new weights.
        if self._runner is None or trainer is not self._trainer:
            self.close()
            self._runner, self._trainer = self._connect(trainer), trainer
        if trainer.model.training:
            refuse_held_out(self._runner, "call the trainer's `evaluate`")
        groups = self._runner.run(prompts)
        rows = [self._row(group, filler=trainer.eos_token_ids[0]) for group in groups]
        if errors := [episode.error for (episode,) in groups if episode.error]:
            kinds = dict(Counter(str(error.kind) for error in errors))
            log.warning("%d of %d episodes were not graded: %s; %s", len(errors), len(rows), kinds, errors[0].message)
        return {column: [row[column] for row in rows] for column in rows[0]}

    def close(self) -> None:
        """Close the connections. It can be called twice, and a later batch connects again."""
        if self._pool is not None:
            self._pool.close()
        self._pool = self._runner = self._trainer = None

    def __enter__(self) -> Rollout:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _connect(self, trainer: GRPOTrainer) -> Runner:
        _check_trainer(trainer)
        policy = self._policy(trainer)
        if self._helper is not None:
            policy = by_stage(self._helper, **{self._stage: policy})
        share = {"rank": trainer.accelerator.process_index, "ranks": trainer.accelerator.num_processes}
        profile = self._runner_options.get("reward_profile")
        self._pool = Pool(self._urls, self._concurrency, profile, **(share if self._concurrency is None else {}))
        return Runner(self._pool, policy, **self._runner_options)

    def _policy(self, trainer: GRPOTrainer) -> Completer:
        tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
        if trainer.use_vllm:
            return vllm_policy(trainer, tokenizer, self._batch_size, self._context_length)
        return transformers_policy(
            trainer.accelerator.unwrap_model(trainer.model),
            tokenizer,
            batch_size=self._batch_size,
            context_length=self._context_length,
            chat_template_kwargs=trainer.chat_template_kwargs,
            **trainer.generation_kwargs,
        )

    def _row(self, group: Group, filler: int) -> _Row:
        (episode,) = group
        turns = training_rows([group], stage=self._stage)
        # TRL needs tokens in every row. With nothing to train on, they are masked.
        blank = {"prompt_token_ids": [filler], "token_ids": [filler], "logprobs": [0.0]}
        turn: _Row = self._pick(turns) if turns else blank
        return {
            "prompt_ids": turn["prompt_token_ids"],
            "completion_ids": turn["token_ids"],
            "logprobs": turn["logprobs"] or [math.nan] * len(turn["token_ids"]),  # TRL corrects nothing for a NaN.
            "env_mask": [1 if turns else 0] * len(turn["token_ids"]),
            # A grade that the stage had no part in stays out of the baseline. A suspect may have ended inside it.
            "episode_reward": episode.training_reward if turns or episode.error else None,
            "episode": episode,
            "episode_task": group.task,
        }


def graphjin_reward(
    episode: list[Episode],
    episode_reward: list[float | None],
    log_metric: Callable[[str, float], None],
    episode_task: list[Task] | None = None,
    **_: Any,
) -> list[float | None]:
    """The reward to train on for each row of a `Rollout`. TRL leaves a None out of the baseline, with no advantage."""
    tasks = episode_task or [Task(played.task_id) for played in episode]
    figures = metrics(Group(task, [played]) for task, played in zip(tasks, episode, strict=True))
    figures |= {"retries": figures["retried"], "untrained": episode_reward.count(None)}
    for name, value in figures.items():
        if name not in _LEFT_TO_TRL:  # TRL averages over ranks and steps, so a total is logged for each episode
            log_metric(f"graphjin/{name}", value / len(episode) if name.startswith(_TOTALS) else value)
    return episode_reward


def _check_trainer(trainer: GRPOTrainer) -> None:
    if trainer.get_tp_size() > 1:
        raise ValueError("under tensor parallelism the ranks need equal rows, and each plays episodes of its own")
    if trainer.use_vllm:
        return
    if trainer.use_transformers_continuous_batching:
        raise ValueError("Rollout calls model.generate or vLLM: turn off use_transformers_continuous_batching")
    if trainer.is_fsdp_enabled or is_deepspeed_zero3_enabled():
        raise ValueError(
            "a sharded model (FSDP, ZeRO-3) would hang, because the ranks do not call generate equally often: "
            "set use_vllm=True"
        )


def vllm_policy(trainer: GRPOTrainer, tokenizer: Any, batch_size: int | None, context_length: int | None) -> Completer:
    """TRL's own `vllm_generation.generate` will not do: the ranks must call it together, and episodes differ."""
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
    except OSError as error:  # Those of `requests`. TRL raises a plain Exception for a refusal, which ends the run.
        raise PolicyError(f"vLLM at {client.base_url} failed: {error}") from error
    [tokens], [logprobs] = reply["completion_ids"], reply["logprobs"] or [[]]
    return chat.completion(prompt, tokens, [math.nan if chosen is None else chosen for (chosen,) in logprobs])


def _ask_colocated(llm: Any, sampling: dict[str, Any], prompts: list[list[int]]) -> list[tuple[list[int], list[float]]]:
    from vllm import SamplingParams  # TRL works without vLLM.

    results = llm.generate([{"prompt_token_ids": ids} for ids in prompts], SamplingParams(**sampling), use_tqdm=False)
    samples = []
    for result in results:
        [output] = result.outputs
        logprobs = [step[token].logprob for token, step in zip(output.token_ids, output.logprobs, strict=True)]
        samples.append((list(output.token_ids), logprobs))
    return samples
