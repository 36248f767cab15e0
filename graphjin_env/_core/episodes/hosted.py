"""One hosted episode, which is a single request."""

from __future__ import annotations

from typing import Any

from ..transport.endpoint import Endpoint
from ..types import strict_json
from ..types.episode import Episode, episode_from_reply
from ..types.values import Task
from .attempt import Attempt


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
