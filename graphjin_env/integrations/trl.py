"""Step episodes for TRL's `GRPOTrainer`: its dataset, its `rollout_func` and its reward function.

with Rollout(url) as rollout:
    dataset = task_dataset(Environment(url).tasks())
    GRPOTrainer(model, reward_funcs=graphjin_reward, train_dataset=dataset, rollout_func=rollout).train()
"""

from __future__ import annotations

import logging
import math
import random
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from typing import Any, Literal

from .. import Completer, Episode, Group, Pool, Runner, Task, by_stage, training_rows
from ..training import metrics
from . import refuse_held_out

try:
    from datasets import Dataset
    from transformers.integrations import is_deepspeed_zero3_enabled
    from trl import GRPOTrainer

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
            from ._trl_vllm import vllm_policy  # It needs vLLM, which TRL works without.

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
