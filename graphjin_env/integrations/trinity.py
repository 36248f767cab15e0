"""Step episodes as a Trinity-RFT workflow, with one experience for each turn."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Mapping
from typing import Any

from .. import Completion, Episode, GraphJinError, InvalidRequest, PolicyError, Pool, Runner, StepState
from ._token_chat import Recorded, record_of

try:
    from trinity.common.experience import Experience  # type: ignore[import-not-found]
    from trinity.common.workflows import Workflow  # type: ignore[import-not-found]
except ImportError as error:
    message = "graphjin_env.integrations.trinity needs Trinity-RFT: pip install trinity-rft"
    raise ImportError(message, name="trinity") from error

__all__ = ["GraphJinWorkflow"]

_RUNNER_OPTIONS = ("retries", "episode_timeout", "max_turns", "reward_profile", "suspect_reward")
_OPTIONS = ("url", "concurrency", *_RUNNER_OPTIONS)
_ADDED_BY_TRINITY = "checkpoint_job_dir"

# Trinity makes a workflow for each run and has no hook for clean-up, so a pool lasts as long as its process.
_pools: dict[tuple[tuple[str, ...], int | None], Pool] = {}
_pools_lock = threading.Lock()


class GraphJinWorkflow(Workflow):  # type: ignore[misc]
    """Plays one step episode of the task's `task_id`. Each turn is an experience with the episode's reward.

        default_workflow_type: graphjin_env.integrations.trinity.GraphJinWorkflow
        workflow_args: {url: "http://127.0.0.1:8090"}

    In `workflow_args`, `url` is a server or a list of them, and `concurrency` is how many worlds this process may hold.
    `retries`, `episode_timeout`, `max_turns`, `reward_profile` and `suspect_reward` mean what they do for a Runner.
    An episode without a reward raises a GraphJinError, which makes Trinity count the run as failed.
    """

    is_async = True
    can_repeat = False  # Trinity reports every run of a repeatable workflow as complete, even one without a grade.

    async def run_async(self) -> list[Any]:
        """The experiences of one episode, in order. Cancelling it frees the world."""
        options, row = self.task.workflow_args, self.task.raw_task or {}
        _check(options, row)
        pool = await asyncio.to_thread(_shared_pool, options["url"], options.get("concurrency"))
        for_runner = {name: options[name] for name in _RUNNER_OPTIONS if name in options}
        with Runner(pool, self._complete, **for_runner) as runner:
            [[episode]] = await runner.run_async([row["task_id"]])
        return _experiences(episode, is_eval=self.task.is_eval)

    async def _complete(self, state: StepState) -> Completion:
        sampling = {name: value for name, value in vars(self.task.rollout_args).items() if value is not None}
        sampling["n"] = 1  # Trinity's scheduler sets it to the size of the group.
        [experience] = await self.model.chat_async(state.messages, **sampling)
        if experience.truncate_status == "prompt_truncated":  # The model was not asked, and the text is a dummy.
            too_long = f"the {state.stage}'s prompt has more than model.max_prompt_tokens={experience.prompt_length}"
            raise PolicyError(too_long, kind="context_overflow")
        sampled = len(experience.tokens) - experience.prompt_length
        return Recorded(experience.response_text, experience.prompt_length, sampled, record=experience)


def _check(options: Mapping[str, Any], row: Mapping[str, Any]) -> None:
    if unknown := sorted(options.keys() - {*_OPTIONS, _ADDED_BY_TRINITY}):
        raise InvalidRequest(f"workflow_args has no option {', '.join(unknown)}; it takes {', '.join(_OPTIONS)}")
    if not options.get("url"):
        raise InvalidRequest("workflow_args needs the url of a step server")
    if not row.get("task_id"):
        raise InvalidRequest(f"each row of the taskset needs a task_id, and this one has {sorted(row)}")


def _shared_pool(url: str | list[str], concurrency: int | None) -> Pool:
    key = (url,) if isinstance(url, str) else tuple(url), concurrency
    with _pools_lock:
        if key not in _pools:
            _pools[key] = Pool(*key)
        return _pools[key]


def _experiences(episode: Episode, *, is_eval: bool) -> list[Any]:
    experiences = []
    for step, turn in enumerate(episode.turns):
        experience = record_of(turn.completion)
        experience.reward, experience.eid.step = episode.reward, step
        experience.info.update(task_id=episode.task_id, stage=turn.stage)
        experiences.append(experience)
    if episode.error and (episode.reward is None or not experiences):
        raise GraphJinError(f"{episode.task_id} has no grade: {episode.error}", kind=episode.error.kind)
    if not experiences:
        if not is_eval:
            raise GraphJinError(f"{episode.task_id} was graded before the model was asked, so it has nothing to train")
        experiences.append(Experience(tokens=[0, 0], reward=episode.reward))  # An evaluation keeps only its metrics.
    experiences[-1].metrics.update(
        reward=episode.reward,
        passed=float(episode.passed),
        suspect=float(not episode.graded),
        turns=len(episode.turns),
        retries=len(episode.retried),
    )
    return experiences
