"""Step episodes as a verl agent loop, with one output for each turn, and the tasks as its dataset."""

from __future__ import annotations

import asyncio
import functools
import logging
import os
import secrets
from collections.abc import Iterable, Mapping
from typing import Any

from .. import (
    Completion,
    Episode,
    GraphJinError,
    InvalidRequest,
    PolicyError,
    Pool,
    StepState,
    Task,
    training_rows,
)
from . import figures, refuse_held_out, refuse_shared_tasks, require_reward, write_rows
from ._token_chat import (
    Recorded,
    TokenChat,
    check_settings,
    record_of,
    require_room_for_first_prompt,
    shared_pool,
    shared_runner,
)

try:
    from hydra.utils import get_class  # type: ignore[import-not-found]
    from omegaconf import OmegaConf  # type: ignore[import-not-found]
    from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput
    from verl.trainer.ppo.v1 import AgentLoopManagerTQ
    from verl.utils import tensordict_utils
    from verl.utils.import_utils import resolve_config_path
    from verl.workers.rollout.replica import TokenOutput
except ImportError as error:
    raise ImportError(f"{__name__} needs verl: pip install verl") from error

__all__ = ["GraphJinAgentLoop", "GraphJinManager", "write_dataset"]

log = logging.getLogger(__name__)

_IS_VALIDATION = "graphjin_is_validation"  # A column that the manager adds to each batch.
_NO_MANAGER = f"set +actor_rollout_ref.rollout.agent.agent_loop_manager_class={__name__}.GraphJinManager"

_groups: dict[str, list[asyncio.Task[Episode]]] = {}  # verl starts a group's episodes together, and keeps them apart.


def write_dataset(tasks: Iterable[Task], path: str | os.PathLike[str]) -> None:
    """Write a JSON line for each task. Its `prompt` is only for verl's logs: the server renders the real ones."""
    rows = [
        {
            "data_source": "graphjin",
            "prompt": [{"role": "user", "content": task.prompt}],
            "reward_model": {"style": "graphjin", "ground_truth": ""},
            "extra_info": {"index": index, "task_id": task.task_id},
        }
        for index, task in enumerate(tasks)
    ]
    write_rows(path, rows)


class GraphJinManager(AgentLoopManagerTQ):  # type: ignore[misc]
    """Checks each batch in the trainer's own process, because verl only logs an error from an agent loop.

    It also tells the loop whether a batch is for validation, which verl does not.
    """

    def __init__(self, config: Any, *arguments: Any, **options: Any) -> None:
        _check_config(config)
        super().__init__(config, *arguments, **options)
        loops = OmegaConf.load(resolve_config_path(self.rollout_config.agent.agent_loop_config_path))
        self._loops = {loop.name: loop for loop in loops if issubclass(get_class(loop["_target_"]), GraphJinAgentLoop)}
        for name, loop in self._loops.items():
            check_settings(f"the agent loop {name}", loop, own=["name", "_target_", "eval_url", "stage"])
            training_rows([], stage=loop.get("stage", "all"))  # It refuses an unknown stage.

    def generate_sequences(self, prompts: Any) -> None:
        is_validation = tensordict_utils.get(prompts, "validate", False)
        default = self.rollout_config.agent.default_agent_loop
        names = tensordict_utils.get(prompts, "agent_name", [default] * len(prompts))
        for name, extra_info in zip(names, tensordict_utils.get(prompts, "extra_info"), strict=True):
            if name in self._loops:
                _pool_for(extra_info, is_validation, self._loops[name])
        tensordict_utils.assign_non_tensor_data(prompts, _IS_VALIDATION, is_validation)
        del self.agent_loop_workers[1:]  # One worker plays every episode, so that its pools are an exact cap.
        super().generate_sequences(prompts)


class GraphJinAgentLoop(AgentLoopBase):  # type: ignore[misc]
    """Plays one episode of a row from `write_dataset`. verl makes one for each episode, from a YAML list:

        - name: graphjin
          _target_: graphjin_env.integrations.verl.GraphJinAgentLoop
          url: http://127.0.0.1:8090

    `url` is a server or a list of them, and `eval_url` serves the held-out tasks. `stage` is the one to train, or
    "all". Other keys go to the `Runner`.
    """

    def __init__(self, stage: str = "executor", **options: Any) -> None:
        super().__init__(**options)  # It ignores those that are ours.
        self._stage, self._options, rollout = stage, options, self.rollout_config
        context_length = rollout.prompt_length + rollout.response_length
        context_length = min(context_length, rollout.max_model_len or context_length)
        encode = self.continuous_token_builder.build_initial_tokens  # `ct_build_initial_tokens` cuts a long prompt.
        self._chat = TokenChat(self.tokenizer, encode, rollout.response_length, context_length, stop_ids=None)
        self._name = secrets.token_hex(16)

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> list[AgentLoopOutput]:
        """One output for each turn. An episode without a reward gives none, and raises if none of its group has one."""
        if _IS_VALIDATION not in row:
            raise InvalidRequest(_NO_MANAGER)
        group = _groups.setdefault(row["uid"], [])
        group.append(playing := asyncio.create_task(self._play(row, sampling_params)))
        try:
            episode = await playing
        finally:
            _groups.pop(row["uid"], None)
        results = await asyncio.gather(*group, return_exceptions=True)
        survivors = sum(isinstance(result, Episode) and result.training_reward is not None for result in results)
        try:
            require_reward(episode)
        except GraphJinError as error:
            if not survivors:
                raise
            log.warning("%s", error)
            return []
        trained = [turn.completion for turn in episode.turns if self._stage in (turn.stage, "all")]
        if not trained:  # It ended before the stage had a turn, and the baseline and validation must still count it.
            return [_output(episode, self._filler(row["global_steps"]), is_trained=False)]
        # verl would give a group's only survivor its whole reward as its advantage.
        has_baseline = survivors > 1 or len(group) == 1
        return [_output(episode, completion, is_trained=has_baseline) for completion in trained]

    async def _play(self, row: dict[str, Any], sampling_params: dict[str, Any]) -> Episode:
        pool = _pool_for(row["extra_info"], row[_IS_VALIDATION], self._options)
        policy = functools.partial(self._complete, sampling_params)
        runner = shared_runner(pool, policy, sampling_params, self._options, is_evaluation=row[_IS_VALIDATION])
        async with _admission(pool):
            [[episode]] = await runner.run_async([row["extra_info"]["task_id"]])
        require_room_for_first_prompt(episode, "raise data.max_prompt_length")
        return episode

    async def _complete(self, sampling_params: dict[str, Any], state: StepState) -> Completion:
        prompt = self._chat.prompt(state)
        options = {**sampling_params, "max_tokens": self._chat.max_new_tokens}
        request_id = f"{self._name}-{state.episode_id}"  # It keeps the turns on one server, for its prefix cache.
        output = await self.server_manager.generate(request_id, prompt_ids=prompt, sampling_params=options)
        if output.stop_reason in ("abort", "aborted"):
            raise PolicyError("the engine aborted the request")
        completion = self._chat.completion(prompt, output.token_ids, output.log_probs or None)
        return Recorded(**vars(completion), record=output)

    def _filler(self, step: int) -> Completion:
        token, logprobs = [self.tokenizer.eos_token_id], [0.0] if self.rollout_config.calculate_log_probs else None
        versions = {"min_global_steps": step, "max_global_steps": step}
        output = TokenOutput(token_ids=token, log_probs=logprobs, extra_fields=versions)
        return Recorded("", prompt_token_ids=token, record=output)


def _output(episode: Episode, completion: Completion, *, is_trained: bool) -> AgentLoopOutput:
    sampled = record_of(completion)
    extra_info = {name: float(value) for name, value in figures(episode).items()}
    return AgentLoopOutput(
        prompt_ids=completion.prompt_token_ids,
        response_ids=sampled.token_ids,
        response_mask=[int(is_trained)] * len(sampled.token_ids),
        response_logprobs=sampled.log_probs or None,
        routed_experts=sampled.routed_experts,
        reward_score=episode.training_reward,
        num_turns=len(episode.turns),
        metrics={},
        extra_fields={**sampled.extra_fields, "reward_extra_info": extra_info},
    )


@functools.cache
def _admission(pool: Pool) -> asyncio.Semaphore:
    """verl starts a whole batch at once, and each episode that we let in takes a thread."""
    return asyncio.Semaphore(2 * pool.capacity)


_tasks = functools.cache(Pool.tasks)


def _pool_for(extra_info: Mapping[str, Any], is_validation: bool, loop: Mapping[str, Any]) -> Pool:
    """Where a row is played. Validation may use either side, and training only `url`."""
    pools = {key: shared_pool(loop[key], loop.get("concurrency")) for key in ("url", "eval_url") if loop.get(key)}
    if not is_validation:
        refuse_held_out(pools["url"], "name it as `eval_url`, and its dataset as data.val_files")
        if held_out := pools.pop("eval_url", None):
            refuse_shared_tasks(_tasks(pools["url"]), _tasks(held_out))
    for pool in pools.values():
        if any(task.task_id == extra_info.get("task_id") for task in _tasks(pool)):
            return pool
    files = "data.val_files" if is_validation else "data.train_files"
    raise InvalidRequest(f"{files} has the task {extra_info.get('task_id')!r}, which is not on {' or '.join(pools)}")


def _check_config(config: Any) -> None:
    if not config.trainer.use_v1:
        raise InvalidRequest("set trainer.use_v1=true: the older trainer takes only one turn of an episode")
    if config.algorithm.adv_estimator != "grpo":
        raise InvalidRequest("set algorithm.adv_estimator=grpo: any other takes each turn for an episode of its own")
    if config.actor_rollout_ref.rollout.n < 2:
        raise InvalidRequest("set actor_rollout_ref.rollout.n to 2 or more: a lone episode has no baseline")
    if config.actor_rollout_ref.rollout.prompt_length <= 512:
        raise InvalidRequest("set data.max_prompt_length to 8192 or more: GraphJin's prompts start at 4,000 tokens")
