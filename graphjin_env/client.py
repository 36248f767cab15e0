"""Hosted episodes: the server calls the policy, and we get the grade."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from ._core.episodes.attempt import Attempt
from ._core.transport.endpoint import BaseEnvironment, Endpoint, as_tasks, check_reward_profile
from ._core.types import strict_json
from ._core.types.episode import Episode, episode_from_reply
from ._core.types.failures import require_count
from ._core.types.group import group_advantages
from ._core.types.server_info import HOSTED_ON_STEP, Health, serves
from ._core.types.values import Task
from .errors import EnvironmentError_, GraphJinError, InvalidRequest

__all__ = ["Environment", "EnvironmentError_", "Episode", "Task", "group_advantages"]

_TRAJECTORY_STAGES = ("executor", "distiller", "responder", "all")


class Environment(BaseEnvironment):
    """A server that runs whole episodes against the model that its GJ_AGENT_* variables name.

    `base_url` is its URL, or another environment object. `timeout` is the seconds that a whole episode may take,
    including its wait for a free world. `headers` go with every request, for a proxy in front of the server.
    """

    _first_health: dict[str, Any] | None = None

    def run(
        self,
        task: Task | str | None = None,
        *,
        include_trajectory: bool = False,
        include_response: bool = False,
        reward_profile: str | None = None,
        repeat: int = 0,
        stage: str | None = None,
    ) -> Episode:
        """Run one episode, of the first task if none is named. It is never retried.

        `include_trajectory` keeps the steps of `stage` (by default the executor's), and `include_response` the agent's
        whole response. `reward_profile` is "rl" or "benchmark". `repeat` is a label that the episode carries.
        """
        if stage and stage not in _TRAJECTORY_STAGES:  # the server would refuse it after the episode
            message = f"stage must be one of {', '.join(_TRAJECTORY_STAGES)}, not {stage!r}"
            raise InvalidRequest(message, code="invalid_stage")
        repeat = require_count("repeat", repeat, least=0)
        check_reward_profile(reward_profile)
        task = self._first_task() if task is None else self._endpoint.identify(task)
        request = self._endpoint.start_request(task, reward_profile)
        warn_if_step_server(self.base_url, self._health_for_a_warning())
        self._endpoint.announce_wait()
        request |= {"include_trajectory": include_trajectory, "stage": stage}
        return request_episode(self._endpoint, task, request, repeat, include_response)

    def rollout(self, tasks: Iterable[Task | str], **options: Any) -> Iterator[Episode]:
        """One episode of each task, one after another. `options` are those of `run`. A Runner uses the whole pool."""
        for task in as_tasks(tasks):
            yield self.run(task, **options)

    def _health_for_a_warning(self) -> dict[str, Any]:
        if self._first_health is None:
            self._first_health = {}
            with contextlib.suppress(GraphJinError):  # The episode will report its own failure.
                self._first_health = self._endpoint.health(2.0)
        return self._first_health

    def _first_task(self) -> Task:
        for task in self.tasks():
            return task
        raise GraphJinError(f"{self.base_url} serves no tasks", url=self.base_url)


def warn_if_step_server(url: str, health: Health) -> None:
    if serves(health, "step"):
        message = f"{url} {HOSTED_ON_STEP}; drive it with a policy, or use a server without --step"
        warnings.warn(message, RuntimeWarning, stacklevel=3)


def play_hosted(endpoint: Endpoint, attempt: Attempt, *, include_trajectory: bool) -> Episode:
    """The server calls the model, so only the whole episode can be paused while the weights change."""
    request = endpoint.start_request(attempt.task, attempt.reward_profile) | {"include_trajectory": include_trajectory}

    def play(_: object) -> Episode:
        attempt.begin()
        return request_episode(endpoint, attempt.task, request, attempt.repeat)

    return attempt.stamp(attempt.call(play, None))


def request_episode(
    endpoint: Endpoint, task: Task, request: dict[str, Any], repeat: int, keep_response: bool = False
) -> Episode:
    """Always asks for the response: nothing else tells a missing provider key from a policy that gives up."""

    def parse(reply: dict[str, Any]) -> Episode:
        if not keep_response and reply.get("status") != "error":
            reply.pop("response", None)  # it is large
        return episode_from_reply(reply, "hosted", repeat=repeat)

    request = {**request, "repeat": repeat, "include_response": True}
    body = strict_json.dumps({key: value for key, value in request.items() if value})
    return endpoint.with_category(endpoint.call("POST", "/episodes", parse, body), task)
