"""One step episode, with every guarantee. All that plays step episodes is a loop over this."""

from __future__ import annotations

import dataclasses
import operator
import threading
from collections.abc import Awaitable
from typing import Any

from ...errors import FailureKind, GraphJinError, InvalidRequest, PolicyError
from ..policies.policy import Completer, Output, as_completion, awaited, route
from ..transport.endpoint import Endpoint, sized_request
from ..transport.hold import Hold, acquire
from ..types import strict_json
from ..types.episode import Episode, StepState, episode_from_reply
from ..types.failures import Failure, failure
from ..types.values import Task
from .attempt import Attempt

MAX_TURNS = 32


class StepSession:
    """One step episode, for a loop that supplies each completion itself. `state` has the prompt that is waiting.

        with Pool(url) as pool, pool.step(task) as session:
            while not session.state.done:
                session.send(policy(session.state))
        print(session.episode.reward)

    No step is sent twice, no fault is read as a grade, and the world goes back on every way out of the block.
    """

    def __init__(self, endpoint: Endpoint, attempt: Attempt, *, max_turns: int) -> None:
        self._endpoint, self._attempt, self._max_turns = endpoint, attempt, max_turns
        self._episode: Episode | None = None
        self._sending, self._ending = threading.Lock(), threading.Lock()
        self._first = send_reset(endpoint, attempt.task, attempt.reward_profile)
        self._hold = Hold(endpoint, "/step", self._first.episode_id)
        try:
            attempt.begin(self._first.episode_id)
            self._arrive(self._first)
        except BaseException:
            self._hold.release()
            raise

    @property
    def episode(self) -> Episode:
        """The result, once the episode has ended. If it ended early it is ungraded, and its `error` says why."""
        if self._episode is None:
            raise InvalidRequest(f"{self._first.episode_id} has not ended: send until state.done, or close it")
        return self._episode

    def send(self, output: Output | Awaitable[Output]) -> StepState:
        """Answer the waiting prompt with whatever a policy may return, and get the next state.

        If this raises, the episode has ended without a grade, unless it was refused because a send is under way.
        """
        if not self._sending.acquire(blocking=False):
            raise InvalidRequest(f"{self._first.episode_id} is still sending its last completion")
        try:
            completion = as_completion(awaited(output))
            with self._hold.requesting():
                self._attempt.set_thinking(False)
                self._attempt.record(self._stage, self._messages, completion)
                counts = completion.prompt_tokens, completion.completion_tokens
                state = send_step(self._endpoint, self._first.episode_id, completion.text, *counts)
                self._hold.check_task(self._first.task_id, state.task_id)
            self._arrive(state)
        except BaseException as error:
            self._fail(error)
            raise
        finally:
            self._sending.release()
        return self.state

    def close(self) -> None:
        """Give the world back, unless the episode's end already has. It can be called twice, and from any thread."""
        if self._episode is None:
            self._end(failure(FailureKind.CANCELLED, "the session was closed before its episode ended"))

    def __enter__(self) -> StepSession:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, PolicyError):
            self._fail(error)
        self.close()

    def __repr__(self) -> str:
        return f"StepSession({self._first.episode_id!r}, task_id={self._attempt.task.task_id!r})"

    def _arrive(self, state: StepState) -> None:
        # Nobody else has this state yet, so changing it is safe.
        object.__setattr__(state, "repeat", self._attempt.repeat)
        object.__setattr__(state, "is_for_training", self._attempt.is_for_training)
        self.state: StepState = state
        if state.done:
            self._hold.forget()
            episode = episode_from_reply(state.raw, "step", turns=self._attempt.turns)
            self._end(self._endpoint.with_category(episode, self._attempt.task))
            if not self.episode.graded:
                self.state = dataclasses.replace(self.state, reward=self.episode.reward, passed=False)
        elif state.observation is None:
            raise self._error(FailureKind.BAD_REPLY, f"{self._first.episode_id} is not done and has no observation")
        elif len(self._attempt.turns) == self._max_turns:
            raise self._error(FailureKind.MAX_TURNS, f"the episode was not done after max_turns={self._max_turns}")
        else:
            self._stage = state.stage
            # Keep a copy, because a policy may change the messages that it gets.
            self._messages = [dict(one) for one in state.messages]
            self._attempt.set_thinking(True)

    def _fail(self, error: BaseException) -> None:
        """End the episode early, if it is still open. The error says whose doing that is."""
        if isinstance(error, PolicyError) and self._episode is None:
            self._attempt.record(self._stage, self._messages, error)
        if isinstance(error, GraphJinError):
            self._end(failure(error.kind, str(error)))
        self.close()

    def _end(self, outcome: Episode | Failure) -> None:
        """The first outcome is the one that counts."""
        self._hold.release()
        with self._ending:
            if self._episode is None:
                self._episode = self._attempt.conclude(
                    Episode(mode="step", done=False, error=outcome) if isinstance(outcome, Failure) else outcome
                )

    def _error(self, kind: FailureKind, message: str) -> GraphJinError:
        return GraphJinError(f"{self._endpoint.url}: {message}", url=self._endpoint.url, kind=kind)


def play_step(endpoint: Endpoint, attempt: Attempt, *, policy: Completer, max_turns: int) -> Episode:
    with StepSession(endpoint, attempt, max_turns=max_turns) as session:
        while not session.state.done:
            session.send(attempt.ask(route(policy, session.state.stage), session.state))
    return session.episode


def send_reset(endpoint: Endpoint, task: Task | str, reward_profile: str | None) -> StepState:
    body = strict_json.dumps(endpoint.start_request(task, reward_profile))
    return acquire(endpoint, "/step", "/step/reset", body, _parse_state)


def send_step(
    endpoint: Endpoint, episode_id: str, completion: str, prompt_tokens: int, completion_tokens: int
) -> StepState:
    if not isinstance(completion, str):
        raise InvalidRequest(f"a completion must be a str, not {type(completion).__name__}")
    request = {
        "episode_id": episode_id,
        "completion": completion,
        "prompt_tokens": operator.index(prompt_tokens),
        "completion_tokens": operator.index(completion_tokens),
    }
    return endpoint.call("POST", "/step", _parse_state, sized_request(request, "completion"))


def _parse_state(reply: dict[str, Any]) -> StepState:
    state = StepState.from_json(reply)
    if not state.done and not state.episode_id:
        raise ValueError("it has no `episode_id`")
    return state
