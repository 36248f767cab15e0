"""Step episodes: the server runs the agent, and asks us for each completion."""

from __future__ import annotations

import inspect
import operator
from typing import SupportsIndex

from ._core.episodes.attempt import Attempt
from ._core.episodes.session import MAX_TURNS, StepSession, send_reset, send_step
from ._core.policies.openai import OpenAIPolicy
from ._core.policies.policy import Batched, Completer, awaited, check_callable, leaves, map_leaves
from ._core.scheduling.faults import FINAL_KINDS
from ._core.scheduling.queue import cancelled
from ._core.transport.endpoint import DEFAULT_TIMEOUT, BaseEnvironment, check_reward_profile, own_endpoint
from ._core.types.episode import Episode, StepState
from ._core.types.failures import require_count
from ._core.types.group import Group, group_advantages
from ._core.types.values import Task
from .errors import (
    EpisodeGone,
    EpisodeTimeout,
    IncompleteGroup,
    NothingAwaiting,
    RunAborted,
    StepError,
)
from .runner import Runner

__all__ = [
    "Completer",
    "EpisodeGone",
    "EpisodeTimeout",
    "NothingAwaiting",
    "StepEnvironment",
    "StepError",
    "StepSession",
    "StepState",
    "group_advantages",
    "group_rollout",
    "run_episode",
]


class StepEnvironment(BaseEnvironment):
    """A server started with --step. An episode holds its world until it is done or abandoned.

    `base_url` is its URL, or another environment object. `timeout` is the seconds that one request may take,
    including a wait for a free world. `headers` go with every request, for a proxy in front of the server.
    """

    def reset(self, task: Task | str, *, reward_profile: str | None = None) -> StepState:
        """The bare request that starts an episode. You must then give its world back, so prefer `Pool.step`."""
        return send_reset(self._endpoint, task, reward_profile)

    def step(
        self, episode_id: str, completion: str, *, prompt_tokens: int = 0, completion_tokens: int = 0
    ) -> StepState:
        """The bare request that answers the waiting prompt.

        If this raises, abandon the episode. A second copy of a step would be taken as the answer to the next prompt.
        """
        return send_step(self._endpoint, episode_id, completion, prompt_tokens, completion_tokens)

    def abandon(self, episode_id: str) -> None:
        """Give an episode's world back. An episode that is already gone is not an error."""
        self._endpoint.delete("/step", episode_id)


def run_episode(
    env: StepEnvironment | str,
    task: Task | str,
    complete_fn: Completer | None = None,
    *,
    reward_profile: str | None = None,
    max_turns: int = MAX_TURNS,
    complete: Completer | None = None,
) -> Episode:
    """Play one step episode on the calling thread. It is never retried, and its world always goes back.

    `complete_fn` is the policy. `reward_profile` is "rl" or "benchmark". The episode is ended if it asks for more than
    `max_turns` completions.
    """
    policy = _the_policy(complete_fn, complete)
    max_turns = require_count("max_turns", max_turns)
    env = env if isinstance(env, StepEnvironment) else StepEnvironment(env)
    endpoint = own_endpoint(env)
    endpoint.announce_wait()
    attempt = Attempt(endpoint.identify(task), reward_profile=reward_profile)
    with StepSession(endpoint, attempt, max_turns=max_turns) as session:
        while not session.state.done:
            session.send(policy(session.state))
    return session.episode


def group_rollout(
    base_url: str | BaseEnvironment,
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
    A fault is retried as a new episode, up to `retries` times. One that remains raises IncompleteGroup, unless
    `partial` is set. `timeout` is the seconds that one request may take.
    """
    policy = _the_policy(complete_fn, complete)
    n = require_count("n", n)
    check_reward_profile(reward_profile)
    if isinstance(concurrency, SupportsIndex):
        concurrency = max(1, operator.index(concurrency))  # As in GraphJin's own client.
    if concurrency in (None, 1) and any(map(_is_plain, leaves(policy))):
        policy, concurrency = map_leaves(policy, _on_calling_thread), 1
    server = StepEnvironment(base_url, timeout)  # It closes its own connections when it is dropped.
    task = own_endpoint(server).identify(task)
    runner = Runner(server, policy, concurrency=concurrency, retries=retries, reward_profile=reward_profile)
    with runner.queue() as queue:
        queue.submit(task, n)
        try:
            done = queue.get()
            assert done
            group = done[1]
        except RunAborted as aborted:
            if aborted is not queue.aborted:
                raise  # The policy raised this, from a Runner of its own.
            if aborted.kind in FINAL_KINDS:
                raise aborted.__cause__ or aborted from None
            never_ended = Group(task, [cancelled(task, repeat + 1, "step", aborted) for repeat in range(n)])
            group = aborted.unfinished[0] if aborted.unfinished else never_ended
    faults = [episode.error for episode in group if episode.error and not episode.error.suspect]
    if faults and not partial:
        raise IncompleteGroup(group.status.message, group, url=server.base_url, kind=faults[0].kind)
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
