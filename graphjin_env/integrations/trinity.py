"""Step episodes as a Trinity-RFT workflow, with one experience for each turn."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Mapping
from typing import Any

from .. import Completion, Episode, GraphJinError, InvalidRequest, PolicyError, Pool, Runner, StepState
from . import figures, refuse_held_out, require_reward
from ._token_chat import Recorded, check_settings, record_of, require_room_for_first_prompt, shared_pool, shared_runner

try:
    from trinity.buffer.reader.file_reader import FileReader  # type: ignore[import-not-found]
    from trinity.common.experience import Experience  # type: ignore[import-not-found]
    from trinity.common.workflows import Workflow  # type: ignore[import-not-found]
except ImportError as error:
    message = "graphjin_env.integrations.trinity needs Trinity-RFT: pip install trinity-rft"
    raise ImportError(message, name="trinity") from error

__all__ = ["GraphJinTaskset", "GraphJinWorkflow"]


class GraphJinTaskset(FileReader):  # type: ignore[misc]
    """Trinity's reader of task files, which first checks the taskset's `workflow_args`. Name it as the `storage_type`.

    An error here stops the explorer, while Trinity only logs one from a workflow.
    """

    def __init__(self, config: Any) -> None:
        _pool_for(config.workflow_args, is_eval=config.is_eval)
        super().__init__(config)


class GraphJinWorkflow(Workflow):  # type: ignore[misc]
    """Plays one step episode of the task's `task_id`. Each turn is an experience with the episode's reward.

        default_workflow_type: graphjin_env.integrations.trinity.GraphJinWorkflow
        workflow_args: {url: "http://127.0.0.1:8090"}

    In `workflow_args`, `url` is a server or a list of them, and `concurrency` is how many worlds this process may hold.
    Other keys go to the `Runner`.
    An episode without a reward raises a GraphJinError, which makes Trinity count the run as failed.
    """

    is_async = True
    can_repeat = False  # Trinity reports every run of a repeatable workflow as complete, even one without a grade.

    async def run_async(self) -> list[Any]:
        """The experiences of one episode, in order. Cancelling it frees the world."""
        options, row = self.task.workflow_args, self.task.raw_task or {}
        if not row.get("task_id"):
            raise InvalidRequest(f"each row of the taskset needs a task_id, and this one has {sorted(row)}")
        runner = await asyncio.to_thread(self._shared_runner, options)
        [[episode]] = await runner.run_async([row["task_id"]])
        require_room_for_first_prompt(episode, "raise model.max_prompt_tokens")
        experiences = _experiences(episode)
        if not (episode.turns or self.task.is_eval) and self.model.config.enable_return_routed_experts:
            raise GraphJinError(f"{episode.task_id} ended before the model's first reply, so it has no routed experts")
        return experiences

    def _shared_runner(self, options: Mapping[str, Any]) -> Runner:
        pool = _pool_for(options, is_eval=self.task.is_eval)
        sampling = {name: value for name, value in vars(self.task.rollout_args).items() if value is not None}
        sampling["n"] = 1  # Trinity's scheduler sets it to the size of the group.
        model = self.model.clone_with_isolated_history()
        model.enable_history = False  # It would keep every run's calls, and every probe's.
        policy = functools.partial(_complete, model, sampling)
        return shared_runner(pool, policy, [id(model.model), sampling], options, is_evaluation=self.task.is_eval)


async def _complete(model: Any, sampling: dict[str, Any], state: StepState) -> Completion:
    [experience] = await model.chat_async(state.messages, **sampling)
    if experience.truncate_status == "prompt_truncated":  # The model was not asked, and the text is a dummy.
        too_long = f"the {state.stage}'s prompt has more than model.max_prompt_tokens={experience.prompt_length}"
        raise PolicyError(too_long, kind="context_overflow")
    sampled = len(experience.tokens) - experience.prompt_length
    return Recorded(experience.response_text, experience.prompt_length, sampled, record=experience)


def _pool_for(options: Mapping[str, Any], *, is_eval: bool) -> Pool:
    check_settings("workflow_args", options, own=["checkpoint_job_dir"])  # Trinity adds that one.
    pool = shared_pool(options["url"], options.get("concurrency"))
    if not is_eval:
        refuse_held_out(pool, "list the taskset under `eval_tasksets`")
    return pool


def _experiences(episode: Episode) -> list[Any]:
    reward, experiences = require_reward(episode), []
    for step, turn in enumerate(episode.turns):
        experience = record_of(turn.completion)
        experience.reward, experience.eid.step = reward, step
        experience.info.update(task_id=episode.task_id, stage=turn.stage)
        experiences.append(experience)
    if not experiences:  # It ended before the model's first reply, and the baseline and the metrics must count it.
        experiences.append(Experience(tokens=[0, 0], logprobs=[0.0], action_mask=[False], reward=reward))
    metrics = {**figures(episode), "reward": reward, "turns": len(episode.turns), "retries": len(episode.retried)}
    experiences[-1].metrics.update({name: float(value) for name, value in metrics.items()})
    return experiences
