"""The collector against `run` for each step: 32 worlds, 4 groups of 8, and a step of half a median episode."""

import itertools
import random
import sys
import tempfile
import time
from pathlib import Path

from graphjin_env import Completer, Runner, StepState, Task
from graphjin_env.evaluation import measure
from graphjin_env.sandbox import Solver
from graphjin_env.training import Collector

from . import sandbox, show

MEDIAN_SECONDS, BATCHES, WARM_UP = 0.4, 100, 5
SERVER = "--step", "--pool", 32
solve = Solver()


def collect(url: str, policy: Completer, staleness: int, *, wait: bool = True) -> tuple[float, float, list[list[Task]]]:
    """Batches a second and the share of worlds in use, both after the warm-up, and each batch's tasks."""
    ends, seconds_in_use, drawn = [], [], []
    with Runner(url, policy) as runner, Collector(runner, runner.tasks()[:100], 8, 4, staleness) as collector:
        for batch in itertools.islice(collector, WARM_UP + BATCHES):
            ends.append(time.perf_counter())
            seconds_in_use.append(batch.metrics["worlds_in_use"] * batch.metrics["seconds/step"])
            drawn.append([group.task for group in batch.groups])
            time.sleep(MEDIAN_SECONDS / 2)
            with collector.updating(wait=wait):
                pass
    seconds = ends[-1] - ends[WARM_UP - 1]
    return BATCHES / seconds, sum(seconds_in_use[WARM_UP:]) / seconds, drawn


def run_for_each_step(url: str, policy: Completer, drawn: list[list[Task]]) -> float:
    ends = []
    with Runner(url, policy) as runner:
        for tasks in drawn:
            runner.run(tasks, 8)
            ends.append(time.perf_counter())
            time.sleep(MEDIAN_SECONDS / 2)
    return BATCHES / (ends[-1] - ends[WARM_UP - 1])


def throughput() -> bool:
    """Each side gets a new sandbox and the same tasks, which gives it the same latencies."""
    results = {}
    for staleness in 1, 4:
        with sandbox(*SERVER, "--latency", MEDIAN_SECONDS) as url:
            results[staleness] = collect(url, solve, staleness)
    with sandbox(*SERVER, "--latency", MEDIAN_SECONDS) as url:
        baseline = run_for_each_step(url, solve, results[1][2])
    with sandbox(*SERVER) as url:
        in_policy = collect(url, slow_policy, 4, wait=False)
    return all(
        [
            show("batches a second at staleness 1 / run for each step", results[1][0] / baseline, at_least=1.7),
            show("batches a second at staleness 4 / run for each step", results[4][0] / baseline, at_least=3.1),
            show("the same with all time in policy calls, and no wait", in_policy[0] / baseline, at_least=3.1),
            show("worlds in use at staleness 4", results[4][1], at_least=0.93),
        ]
    )


def slow_policy(state: StepState) -> str:
    """It spends the episode's latency in four calls."""
    time.sleep(MEDIAN_SECONDS * random.Random(state.episode_id).lognormvariate(0, 0.59) / 4)
    return "prose, so that it is asked again" if len(state.messages) == 2 else solve(state)


def log_size() -> bool:
    with (
        tempfile.TemporaryDirectory() as folder,
        sandbox(*SERVER, "--prompt-bytes", 17_000) as url,
        Runner(url, Solver(0.3)) as runner,
    ):
        training, run, tasks = Path(folder, "training"), Path(folder, "run"), runner.tasks()[:100]
        with Collector(runner, tasks, 8, 4, log=training) as collector:
            episodes = sum(batch.metrics["episodes"] for batch in itertools.islice(collector, 25))
        assert measure(runner, tasks=tasks, repeats=8, out=run).summary.graded == episodes
        ratio = training.stat().st_size / run.stat().st_size
    return show("training log / run log, 800 episodes with 17 kB prompts", ratio, at_most=0.2)


if __name__ == "__main__":
    sys.exit(not all([log_size(), throughput()]))
