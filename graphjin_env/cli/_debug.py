"""The command `debug`."""

from __future__ import annotations

import contextlib
import cProfile
import itertools
import json
import pstats
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from .._core.episodes.attempt import Attempt
from .._core.episodes.lease import open_lease
from .._core.policies.policy import Completer, as_completion, awaited
from .._core.transport.endpoint import endpoint_for
from .._core.transport.mcp import ToolResult
from .._core.types.episode import Episode, StepState
from .._core.types.output_problems import CUT_OFF, NO_CALL, output_problem, why_unparsable
from .._core.types.stages import parse_problem
from .._core.types.values import AGENT_STAGE, Completion, Message, Task
from ..client import Environment
from ..errors import PolicyError
from ..external import ChatAgent, Watcher
from ..sandbox import Solver
from ..step import StepEnvironment, run_episode
from . import _arguments as arguments
from ._arguments import add_external_arguments, add_policy_arguments, player_from
from ._terminal import Exit, say, say_if_sandbox


def add_debug_flags(parser: ArgumentParser) -> None:
    arguments.add_server_arguments(parser)
    add = parser.add_argument
    add("--task", help="a slug or a task id (default: a plain question)")
    add("--out", type=Path, default="debug", metavar="DIR", help="gets a new folder for each episode (default: debug)")
    add("--profile", action="store_true", help="also write a cProfile of this process")
    arguments.add_timeout_argument(parser)
    arguments.add_force_argument(parser)
    add_policy_arguments(parser, reward_profile=None)
    add_external_arguments(parser)


def run_debug(args: Namespace) -> Exit:
    """Run one episode and show each prompt, completion and tool call, the score and where the time went."""
    with contextlib.ExitStack() as stack:
        player = stack.enter_context(player_from(args)) or (Solver() if args.sandbox else None)
        [server] = stack.enter_context(arguments.servers_from(args, hosted=player is None))
        task = arguments.task_from(server, args.task)
        health, debugger = server.health(), Debugger(args.out, say)
        with debugger.profiling() if args.profile else contextlib.nullcontext():
            episode = debugger.run(server, task, player, args.reward_profile, args.episode_timeout)
    say_if_sandbox(health)
    say(f"wrote {debugger.folder}")
    return Exit.DONE if episode.graded else Exit.FAILED


class Debugger(Watcher):
    """Shows everything with `show`, and writes it into a new numbered folder under `out`."""

    def __init__(self, out: Path, show: Callable[[str], None]) -> None:
        out.mkdir(parents=True, exist_ok=True)
        for number in itertools.count(1):
            self.folder = out / f"episode-{number}"
            with contextlib.suppress(FileExistsError):
                self.folder.mkdir()
                break
        self._show = show
        self._turns = self._calls = 0
        self._since = self._policy_seconds = 0.0

    def run(
        self,
        server: Environment,
        task: Task,
        policy: Completer | ChatAgent | None,
        reward_profile: str | None,
        episode_timeout: float | None,
    ) -> Episode:
        """A step episode for a policy, an external one for a chat agent, or else a hosted one. It is not retried."""
        try:
            with Attempt(task).limited_to(episode_timeout):
                episode = self._play(server, task, policy, reward_profile)
        except PolicyError as error:
            if error.completion:  # It ran into the context's end.
                self.answered(error.completion)
            raise
        if policy is None:
            for step in episode.steps:
                self._prompt(str(step.get("stage")), step.get("prompt") or [])
                self._record("program", f"{step.get('program')}\n\nobservation: {step.get('observation')}")
            timing = "the server does not say how much of it was the policy's"
        else:
            in_environment = max(0.0, episode.latency_ms / 1000 - self._policy_seconds)
            timing = f"{self._policy_seconds:.2f} s in the policy, {in_environment:.2f} s in the environment"
        self._write("episode.json", json.dumps(episode.to_json(), indent=2))
        self._show(f"=== score\n{json.dumps(episode.score, indent=2)}")
        for reported in (episode.response or {}).get("errors") or []:
            self._show(f"the server reports: {reported}")
        self._show(f"answer ({episode.status}): {episode.answer}")
        self._show(f"reward {episode.reward}" if episode.graded else f"not graded: {episode.error}")
        if episode.gamed:
            self._show(f"the reward looks gamed ({episode.gamed}), and is trained on as {episode.training_reward}")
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

    def asking(self, messages: list[Message], tools: list[dict[str, Any]]) -> None:
        """Only the first prompt is shown. A later one adds nothing but the calls and results since."""
        if self._turns:
            self._turns, self._since = self._turns + 1, time.monotonic()
            return
        self._prompt(AGENT_STAGE, messages)
        self._record("tools", "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools))

    def answered(self, completion: Completion) -> None:
        seconds, self._calls = time.monotonic() - self._since, 0
        self._policy_seconds += seconds
        if completion.reasoning:
            self._record("reasoning", completion.reasoning)
        self._record("completion", completion.text, f" ({seconds:.2f} s)")

    def calling(self, name: str, arguments: object) -> None:
        self._calls += 1
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        self._record(f"call-{self._calls}", f"{name}({text})")
        self._since = time.monotonic()

    def returned(self, result: ToolResult) -> None:
        detail = f" ({'an error, ' * result.is_error}{time.monotonic() - self._since:.2f} s)"
        self._record(f"result-{self._calls}", result.text, detail)

    def _play(
        self, server: Environment, task: Task, policy: Completer | ChatAgent | None, profile: str | None
    ) -> Episode:
        if policy is None:
            return server.run(task, stage="all", reward_profile=profile, include_trajectory=True, include_response=True)
        if not isinstance(policy, ChatAgent):
            return run_episode(StepEnvironment(server), task, partial(self._ask, policy), reward_profile=profile)
        with open_lease(endpoint_for(server), Attempt(task, reward_profile=profile)) as lease:
            episode = policy.play(lease, self)
        problem = output_problem(episode)
        known = {CUT_OFF: "it reached the token limit", NO_CALL: "the model has called no tool"}
        if problem and episode.status == "answered":
            why = known.get(problem) or why_unparsable(episode, episode.turns[-1])
            self._show(f"!!! this reply was submitted as the answer, but {why}")
        return episode

    def _ask(self, policy: Completer, state: StepState) -> Completion:
        self._prompt(state.stage, state.messages)
        completion = as_completion(awaited(policy(state)))
        self.answered(completion)
        if problem := parse_problem(state.stage, completion.text):
            cut = " (it reached the token limit)" if completion.finish_reason == "length" else ""
            self._show(f"!!! the {state.stage} stage cannot parse this completion: {problem}{cut}")
        return completion

    def _prompt(self, stage: str, messages: list[Message]) -> None:
        self._turns += 1
        text = "\n".join(f"[{message.get('role')}]\n{message.get('content')}" for message in messages)
        self._record("prompt", text, f" ({stage})")
        self._since = time.monotonic()

    def _record(self, what: str, text: str, detail: str = "") -> None:
        self._write(f"{self._turns:02}-{what}.txt", text)
        self._show(f"=== turn {self._turns}: {what}{detail}\n{text}".removesuffix("\n"))

    def _write(self, name: str, text: str) -> None:
        (self.folder / name).write_bytes(text.encode("utf-8", "backslashreplace"))
