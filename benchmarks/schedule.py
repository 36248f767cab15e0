"""How busy the worlds and the model are kept. Episodes have the real latency distribution, scaled down."""

import heapq
import random
import statistics
import sys
import time
from collections.abc import Callable

from graphjin_env import Runner, StepState, batched
from graphjin_env.evaluation import measure
from graphjin_env.sandbox import Solver

from . import sandbox, show

solve = Solver()


def timed(function: Callable[[], object]) -> float:
    started = time.perf_counter()
    function()
    return time.perf_counter() - started


def utilisation() -> bool:
    """The ideal schedule gives each next attempt to the first free world, and has no overhead."""
    rng = random.Random(0)
    seconds = [0.5 * rng.lognormvariate(0, 0.59) for _ in range(16 * 8)]
    worlds = [0.0] * 8
    for duration in seconds:
        heapq.heapreplace(worlds, worlds[0] + duration)

    def policy(state: StepState) -> str:
        if state.stage == "executor":
            time.sleep(seconds[(int(state.episode_id.removeprefix("step-")) - 1) % len(seconds)])
        return solve(state)

    with sandbox("--step", "--pool", 8) as url, Runner(url, policy) as runner:
        tasks = runner.tasks()[:16]
        together = timed(lambda: runner.run(tasks, 8))
        in_turn = timed(lambda: [runner.run([task], 8) for task in tasks])
    show("16 tasks x 8 on 8 worlds, group after group: ideal / wall time", max(worlds) / in_turn)
    return show("16 tasks x 8 on 8 worlds, Runner.run: ideal / wall time", max(worlds) / together, at_least=0.95)


def batching() -> bool:
    sizes = []

    def generate(states: list[StepState]) -> list[str]:
        sizes.append(len(states))
        time.sleep(0.4)
        return [solve(state) for state in states]

    with sandbox("--step", "--pool", 16, "--latency", 0.02) as url, Runner(url, batched(generate)) as runner:
        runner.run(runner.tasks()[:16], 8)
    return show("mean batch on 16 worlds / pool", statistics.fmean(sizes) / 16, at_least=0.85)


def measuring() -> bool:
    def run(concurrency: int) -> float:
        with sandbox("--pool", 8, "--latency", 0.2) as url, Runner(url, concurrency=concurrency) as runner:
            return timed(lambda: measure(runner, tasks=runner.tasks()[:113], repeats=3))

    return show("measure, 339 episodes: speed on 8 worlds / one after another", run(1) / run(8), at_least=7)


if __name__ == "__main__":
    sys.exit(not all([utilisation(), batching(), measuring()]))
