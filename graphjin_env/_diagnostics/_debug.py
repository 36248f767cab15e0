"""One episode, written down prompt by prompt as it happens."""

from __future__ import annotations

import contextlib
import cProfile
import itertools
import json
import pstats
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from .._model._completion import Completion
from .._model._episode import Episode, StepState
from .._model._stages import parse_problem
from .._model._values import Message, Task
from .._policies._policy import Completer, as_completion, awaited
from .._scheduling._attempt import Attempt
from ..client import Environment
from ..step import StepEnvironment, run_episode


class Debugger:
    """Shows everything with `show`, and writes it into a new numbered folder under `out`."""

    def __init__(self, out: Path, show: Callable[[str], None]) -> None:
        out.mkdir(parents=True, exist_ok=True)
        for number in itertools.count(1):
            self.folder = out / f"episode-{number}"
            with contextlib.suppress(FileExistsError):
                self.folder.mkdir()
                break
        self._show = show
        self._turns = 0

    def run(
        self,
        server: Environment,
        task: Task,
        policy: Completer | None,
        reward_profile: str | None,
        episode_timeout: float | None,
    ) -> Episode:
        """A step episode if there is a policy, and a hosted one otherwise. It is not retried."""
        with Attempt(task).limited_to(episode_timeout):
            if policy is None:
                episode = server.run(
                    task, stage="all", reward_profile=reward_profile, include_trajectory=True, include_response=True
                )
            else:
                episode = run_episode(
                    StepEnvironment(server), task, self._watching(policy), reward_profile=reward_profile
                )
        if policy is None:
            for step in episode.steps:
                self._prompt(str(step.get("stage")), step.get("prompt") or [])
                self._record("program", f"{step.get('program')}\n\nobservation: {step.get('observation')}")
            timing = "the server does not say how much of it was the policy's"
        else:
            in_environment = episode.latency_ms - episode.policy_ms
            timing = f"{episode.policy_ms / 1000:.2f} s in the policy, {in_environment / 1000:.2f} s in the environment"
        self._write("episode.json", json.dumps(episode.to_json(), indent=2))
        self._show(f"=== score\n{json.dumps(episode.score, indent=2)}")
        for error in (episode.response or {}).get("errors") or []:
            self._show(f"the server reports: {error}")
        self._show(f"answer ({episode.status}): {episode.answer}")
        self._show(f"reward {episode.reward}" if episode.graded else f"not graded: {episode.error}")
        self._show(f"time {episode.latency_ms / 1000:.2f} s: {timing}")
        return episode

    @contextlib.contextmanager
    def profiling(self) -> Iterator[None]:
        profile = cProfile.Profile()
        try:
            with profile:
                yield
        finally:
            profile.dump_stats(self.folder / "profile.pstats")
            with open(self.folder / "profile.txt", "w", encoding="utf-8") as file:
                pstats.Stats(profile, stream=file).sort_stats("cumulative").print_stats(40)

    def _watching(self, policy: Completer) -> Completer:
        def watched(state: StepState) -> Completion:
            self._prompt(state.stage, state.messages)
            started = time.monotonic()
            completion = as_completion(awaited(policy(state)))
            self._record("completion", completion.text, f" ({time.monotonic() - started:.2f} s)")
            if problem := parse_problem(state.stage, completion.text):
                cut = " (it reached the token limit)" if completion.finish_reason == "length" else ""
                self._show(f"!!! the {state.stage} stage cannot parse this completion: {problem}{cut}")
            return completion

        return watched

    def _prompt(self, stage: str, messages: list[Message]) -> None:
        self._turns += 1
        text = "\n".join(f"[{message.get('role')}]\n{message.get('content')}" for message in messages)
        self._record("prompt", text, f" ({stage})")

    def _record(self, what: str, text: str, detail: str = "") -> None:
        self._write(f"{self._turns:02}-{what}.txt", text)
        self._show(f"=== turn {self._turns}: {what}{detail}\n{text}")

    def _write(self, name: str, text: str) -> None:
        (self.folder / name).write_bytes(text.encode("utf-8", "backslashreplace"))
