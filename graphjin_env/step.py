"""Step episodes: the server runs the agent, and asks us for each completion."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import operator
from typing import Any

from ._model import _json
from ._model._checks import require_count
from ._model._completion import Turn
from ._model._episode import Episode, StepState, episode_from_reply
from ._model._group import Group, group_advantages
from ._model._values import Task
from ._policies._openai import OpenAIPolicy
from ._policies._policy import Batched, Completer, as_completion, awaited, check_callable, leaves, map_leaves, route
from ._protocol._endpoint import DEFAULT_TIMEOUT, Endpoint, check_reward_profile, sized_request
from ._protocol._hold import Hold, acquire
from ._scheduling._attempt import Attempt
from ._scheduling._collection import Collection
from ._scheduling._faults import FINAL_KINDS
from ._scheduling._fleet import Fleet
from ._scheduling._scheduler import Scheduler
from .errors import (
    EpisodeGone,
    EpisodeTimeout,
    FailureKind,
    GraphJinError,
    IncompleteGroup,
    InvalidRequest,
    NothingAwaiting,
    RunAborted,
    StepError,
)

__all__ = [
    "Completer",
    "EpisodeGone",
    "EpisodeTimeout",
    "NothingAwaiting",
    "StepEnvironment",
    "StepError",
    "StepState",
    "group_advantages",
    "group_rollout",
    "run_episode",
]

_MAX_TURNS = 32


class StepEnvironment(Endpoint):
    """A server started with --step. An episode holds its world until it is done or abandoned."""

    _mode = "step"

    def reset(self, task: Task | str, *, reward_profile: str | None = None) -> StepState:
        """Start an episode, waiting for a free world. A forbidden request can come back already done."""
        body = _json.dumps(self._start_request(task, reward_profile))
        return acquire(self, "/step", "/step/reset", body, _parse_state)

    def step(
        self, episode_id: str, completion: str, *, prompt_tokens: int = 0, completion_tokens: int = 0
    ) -> StepState:
        """Answer the waiting prompt.

        If this raises, abandon the episode. A second copy of a step would be taken as the answer to the next prompt.
        """
        if not isinstance(completion, str):
            raise InvalidRequest(f"a completion must be a str, not {type(completion).__name__}")
        request = {
            "episode_id": episode_id,
            "completion": completion,
            "prompt_tokens": operator.index(prompt_tokens),
            "completion_tokens": operator.index(completion_tokens),
        }
        return self._call("POST", "/step", _parse_state, sized_request(request, "completion"))

    def abandon(self, episode_id: str) -> None:
        """Give an episode's world back. An episode that is already gone is not an error."""
        self._delete("/step", episode_id)

    def _play(self, attempt: Attempt, *, policy: Completer, reward_profile: str | None, max_turns: int) -> Episode:
        state = first = self.reset(attempt.task, reward_profile=reward_profile)
        with Hold(self, "/step", first.episode_id) as hold:
            attempt.begin(first.episode_id)
            while not state.done:
                if state.observation is None:
                    raise self._error(FailureKind.BAD_REPLY, f"{first.episode_id} is not done and has no observation")
                if len(attempt.turns) == max_turns:
                    raise self._error(FailureKind.MAX_TURNS, f"the episode was not done after max_turns={max_turns}")
                messages = [dict(message) for message in state.messages]  # the policy may change its own
                completion = as_completion(
                    attempt.ask(route(policy, state.stage), dataclasses.replace(state, repeat=attempt.repeat))
                )
                attempt.turns.append(Turn(state.stage, messages, completion))
                with hold.requesting():
                    state = self.step(
                        first.episode_id,
                        completion.text,
                        prompt_tokens=completion.prompt_tokens,
                        completion_tokens=completion.completion_tokens,
                    )
                    hold.check_task(first.task_id, state.task_id)
            hold.forget()
        # With a support model the server answers these two stages itself. Without one, it has no provider to fail.
        has_provider = not any(turn.stage in ("distiller", "responder") for turn in attempt.turns)
        return episode_from_reply(state.raw, "step", has_provider=has_provider)

    def _error(self, kind: FailureKind, message: str) -> GraphJinError:
        return GraphJinError(f"{self.base_url}: {message}", url=self.base_url, kind=kind)


def run_episode(
    steps: StepEnvironment | str,
    task: Task | str,
    complete_fn: Completer | None = None,
    *,
    reward_profile: str | None = None,
    max_turns: int = _MAX_TURNS,
    complete: Completer | None = None,
) -> Episode:
    """Play one step episode on the calling thread. It is never retried, and its world always goes back."""
    policy = _the_policy(complete_fn, complete)
    max_turns = require_count("max_turns", max_turns)
    steps = steps if isinstance(steps, StepEnvironment) else StepEnvironment(steps)
    attempt = Attempt(steps._identify(task))
    return attempt.stamp(steps._play(attempt, policy=policy, reward_profile=reward_profile, max_turns=max_turns))


def group_rollout(
    base_url: str | Endpoint,
    task: Task | str,
    n: int,
    complete_fn: Completer | None = None,
    *,
    concurrency: int | None = None,
    reward_profile: str | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    retries: int = 2,
    partial: bool = False,
    complete: Completer | None = None,
) -> Group:
    """Play n step episodes of one task, on at most the server's pool.

    A plain function is called one attempt at a time on this thread, unless `concurrency` says otherwise.
    A fault is retried as a new episode. One that remains raises IncompleteGroup, unless `partial` is set.
    """
    policy = _the_policy(complete_fn, complete)
    n = require_count("n", n)
    check_reward_profile(reward_profile)
    if concurrency in (None, 1) and any(map(_is_plain, leaves(policy))):
        policy, concurrency = map_leaves(policy, _on_calling_thread), 1
    steps = StepEnvironment(base_url, timeout)
    order = steps._identify(task), range(1, n + 1)
    play = functools.partial(StepEnvironment._play, policy=policy, reward_profile=reward_profile, max_turns=_MAX_TURNS)
    scheduler = Scheduler(Fleet([steps], reward_profile), play, "step", concurrency=concurrency, retries=retries)
    with Collection(scheduler, [order]) as collection:
        try:
            [group] = collection.groups()
        except RunAborted as aborted:
            if not isinstance(collection.error, GraphJinError):
                raise  # the policy's own, from a Runner inside it
            if aborted.kind in FINAL_KINDS:
                raise aborted.__cause__ or aborted from None
            group = aborted.unfinished[0] if aborted.unfinished else collection.filled(order, {})
    faults = [episode.error for episode in group if episode.error and not episode.error.suspect]
    if faults and not partial:
        raise IncompleteGroup(group.status.message, group, url=steps.base_url, kind=faults[0].kind)
    return group


def _the_policy(complete_fn: Completer | None, complete: Completer | None) -> Completer:
    policy = complete if complete_fn is None else complete_fn
    if policy is None or (complete is not None and complete_fn is not None):
        raise TypeError("give the policy once, as complete_fn")
    check_callable("complete_fn", policy)
    return policy


def _is_plain(policy: Completer) -> bool:
    """Whether it may be a model in this process, which is rarely thread-safe."""
    is_async = inspect.iscoroutinefunction(policy) or inspect.iscoroutinefunction(type(policy).__call__)
    return not (is_async or isinstance(policy, (Batched, OpenAIPolicy)))


def _on_calling_thread(policy: Completer) -> Completer:
    return Batched(lambda states: [awaited(policy(states[0]))], 1) if _is_plain(policy) else policy


def _parse_state(reply: dict[str, Any]) -> StepState:
    state = StepState.from_json(reply)
    if not state.done and not state.episode_id:
        raise ValueError("it has no `episode_id`")
    return state
