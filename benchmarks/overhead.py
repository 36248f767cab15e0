"""The client's CPU time for a step with a 17 kB prompt, against a bare urllib loop that plays the same episodes."""

import json
import statistics
import sys
import time
import urllib.request
from collections.abc import Callable
from typing import Any

from graphjin_env import Runner, StepEnvironment, StepState, run_episode

from . import sandbox, show

EPISODES, ROUNDS = 150, 31
LOOK, FINAL = (json.dumps({"javascriptCode": code}) for code in ("query_catalog({})", "final({answer: '37'})"))


def complete(messages: list[dict[str, str]]) -> str:
    """An episode takes four of these, as a real one does: two programs, and two replies that the responder refuses."""
    return FINAL if "\n" in messages[1]["content"] else LOOK


def policy(state: StepState) -> str:
    return complete(state.messages)


def bare(url: str, task_id: str) -> None:
    def post(path: str, body: dict[str, Any]) -> Any:
        request = urllib.request.Request(url + path, json.dumps(body).encode(), {"Content-Type": "application/json"})
        with urllib.request.urlopen(request) as response:
            return json.load(response)

    for _ in range(EPISODES):
        state = post("/step/reset", {"task_id": task_id})
        while not state["done"]:
            completion = complete(state["observation"]["messages"])
            state = post("/step", {"episode_id": state["episode_id"], "completion": completion})


def cpu_seconds(function: Callable[[], object]) -> float:
    started = time.process_time()
    function()
    return time.process_time() - started


def main() -> bool:
    urllib.request.install_opener(urllib.request.build_opener(urllib.request.ProxyHandler({})))
    with sandbox("--step", "--pool", 8, "--prompt-bytes", 17_000) as url:
        steps, runner = StepEnvironment(url), Runner(url, policy)
        task = steps.tasks()[0]
        clients: list[tuple[str, Callable[[], object], float]] = [
            ("run_episode", lambda: [run_episode(steps, task, policy) for _ in range(EPISODES)], 1.1),
            # A real step takes seconds, so this limit only guards against a slide.
            ("Runner on 8 worlds", lambda: runner.run([task], EPISODES), 1.8),
        ]
        assert len(run_episode(steps, task, policy).turns) == 4
        met = []
        for name, client, limit in clients:
            ratios = [cpu_seconds(client) / cpu_seconds(lambda: bare(url, task.task_id)) for _ in range(ROUNDS)]
            met.append(show(f"CPU a step, {name} / bare urllib", statistics.median(ratios), at_most=limit))
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
