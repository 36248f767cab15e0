"""A group of attempts at one task, and what a trainer takes from it."""

from __future__ import annotations

import copy
import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from ... import stats
from .episode import Episode, StepState, is_trained_as_suspect, usage
from .failures import InvalidRequest, require_finite
from .values import AGENT_STAGE, STEP_STAGES, Task, Turn, tally, was_withheld


@dataclass(frozen=True)
class GroupStatus:
    """`completed_runs` of `total_runs` have a reward. `metrics` has one dict for each run, completed or not."""

    completed_runs: int
    total_runs: int
    metrics: list[dict[str, Any]]
    message: str

    @property
    def ok(self) -> bool:
        return self.completed_runs == self.total_runs


class Group(list[Episode]):
    """The attempts at one task, in the order of their `repeat`."""

    def __init__(self, task: Task, episodes: Iterable[Episode] = ()) -> None:
        super().__init__(episodes)
        self.task = task

    @property
    def rewards(self) -> list[float | None]:
        return [episode.reward for episode in self]

    @property
    def status(self) -> GroupStatus:
        errors = [episode.error for episode in self if episode.error]
        retried = Counter(str(fault.kind) for episode in self for fault in episode.retried)
        message = f"{len(self) - len(errors)} of {len(self)} graded"
        if retried:
            message += f"; retried: {tally(retried)}"
        if errors:
            message += f"; ungraded: {tally(Counter(str(error.kind) for error in errors))} ({errors[0].message})"
        completed = sum(reward is not None for reward in self.rewards)
        return GroupStatus(completed, len(self), [_metrics(episode) for episode in self], message)


def group_advantages(group: Iterable[Episode | StepState | float | None], *, scale: bool = False) -> list[float]:
    """Each reward minus the mean of the group's rewards; with `scale`, over their sample standard deviation.

    An attempt without a reward gets 0 and stays out of the mean. An episode counts with its `training_reward`.
    """
    rewards: list[Any] = [
        item.training_reward if isinstance(item, Episode) else getattr(item, "reward", item) for item in group
    ]
    for reward in rewards:
        if reward is not None and not math.isfinite(reward):
            raise InvalidRequest(f"a reward must be a finite number or None, not {reward!r}")
    return stats.advantages([None if reward is None else float(reward) for reward in rewards], scale=scale)


def training_rows(
    groups: Iterable[Group],
    *,
    stage: str = "executor",
    scale: bool = False,
    reward: Callable[[Episode], float] | None = None,
) -> list[dict[str, Any]]:
    """One row for each turn of `stage` ("all" for every turn), with its episode's advantage.

    `scale` divides the advantages by the group's standard deviation. `reward` shapes them: it is called with each
    graded episode, as in `lambda episode: episode.reward - 0.01 * len(episode.turns)`. Its result is the row's
    `shaped_reward`, and the server's stays in `reward`. By default, a collector's shaping applies.

    A step episode's prompts are rendered anew, so its turns must not be joined into one sequence.
    An episode of `chat_agent` gives a row for each model call, whatever `stage` is.
    Episodes without a reward give no rows. A gamed episode is trained on as a suspect is.
    """
    if stage not in (*STEP_STAGES, "all"):
        raise InvalidRequest(f"stage must be one of {', '.join(STEP_STAGES)} or all, not {stage!r}")
    rows = []
    for index, group in enumerate(groups):
        if isinstance(group, Episode):
            raise InvalidRequest("training_rows takes a list of groups: pass [group]")
        rewards = _shaped_rewards(group, reward) if reward else [episode.training_reward for episode in group]
        for episode, earned, advantage in zip(group, rewards, group_advantages(rewards, scale=scale), strict=True):
            if episode.mode == "hosted" or (episode.mode == "external" and episode.graded and not episode.turns):
                kept = "only step episodes and those of `chat_agent` have turns to train on"
                raise InvalidRequest(f"{kept}, and this one is {episode.mode}")
            gamed = episode.gamed
            rows += [
                {
                    "task_id": episode.task_id,
                    "group": index,
                    "repeat": episode.repeat,
                    "turn": number,
                    "stage": turn.stage,
                    "messages": turn.messages,
                    "completion": turn.completion.text,
                    "reasoning": turn.completion.reasoning,
                    "tools": episode.tools or None,
                    "tool_calls": episode.chat[len(turn.messages)].get("tool_calls") if episode.chat else None,
                    "prompt_token_ids": copy.copy(turn.completion.prompt_token_ids),
                    "token_ids": copy.copy(turn.completion.token_ids),
                    "logprobs": copy.copy(turn.completion.logprobs),
                    "temperature": turn.completion.temperature,
                    "finish_reason": turn.completion.finish_reason,
                    "version": turn.version,
                    "weight_versions": turn.completion.weight_versions,
                    "reward": episode.reward,
                    "shaped_reward": earned,
                    "advantage": advantage,
                    "gamed": gamed,
                }
                for number, turn in enumerate(episode.turns)
                if earned is not None and _is_trained_on(turn, stage)
            ]
    return rows


def _is_trained_on(turn: Turn, stage: str) -> bool:
    return (stage in (turn.stage, "all") or turn.stage == AGENT_STAGE) and not was_withheld(turn.completion)


def shaped(group: Group, reward: Callable[[Episode], float]) -> Group:
    """The group, with a `shaped_reward` on each episode that has a reward."""
    rewards = zip(group, _shaped_rewards(group, reward), strict=True)
    return Group(group.task, [dataclasses.replace(episode, shaped_reward=its) for episode, its in rewards])


def is_informative(group: Group) -> bool:
    return stats.differ([episode.training_reward for episode in group])


def _shaped_rewards(group: Group, reward: Callable[[Episode], float]) -> list[float | None]:
    """Only honest grades are shaped. Shaping never lifts a suspect or a gamed episode above one of them."""
    shaped_grades = {
        position: require_finite("a shaped reward", reward(episode))
        for position, episode in enumerate(group)
        if episode.graded and not is_trained_as_suspect(episode)
    }

    def penalty_of(episode: Episode) -> float | None:
        if (given := episode.suspect_reward if episode.graded else episode.reward) is None:
            return None
        were_above = [after for position, after in shaped_grades.items() if (group[position].reward or 0.0) >= given]
        return min([given, *were_above])

    return [shaped_grades.get(position, penalty_of(episode)) for position, episode in enumerate(group)]


def _metrics(episode: Episode) -> dict[str, Any]:
    turns, prompt_tokens, completion_tokens = usage(episode)
    return {
        "reward": episode.reward,
        "turns": turns,
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "policy_seconds": episode.policy_ms / 1000,
        "environment_seconds": max(0.0, episode.latency_ms - episode.policy_ms) / 1000,
        "retries": len(episode.retried),
    }
