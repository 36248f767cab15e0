"""Ten times the episodes: time should be linear, and memory should not follow the transcripts."""

import contextlib
import dataclasses
import itertools
import json
import multiprocessing
import sys
import tempfile
import time
from pathlib import Path

from graphjin_env import Runner
from graphjin_env.evaluation import load_run, measure
from graphjin_env.sandbox import Solver
from graphjin_env.training import Collector, Curriculum

from . import groups_of_eight, peak_megabytes, sandbox, show

SIZES = 10_000, 100_000


def queueing() -> bool:
    seconds, megabytes = [], []
    with contextlib.ExitStack() as stack:
        urls = [stack.enter_context(sandbox("--step", "--support-model", "--pool", 64)) for _ in range(4)]
        runner = stack.enter_context(Runner(urls, Solver()))
        for size in SIZES:
            started = time.perf_counter()
            assert all(group.status.ok for group in groups_of_eight(runner, runner.tasks(), size))
            seconds.append((time.perf_counter() - started) / size)
            megabytes.append(peak_megabytes())
    show("queue on 256 worlds: episodes a second", 1 / seconds[1])
    show("queue: peak MB", megabytes[1])
    linear = show("queue: time an episode, 100,000 / 10,000", seconds[1] / seconds[0], at_most=1.25)
    return show("queue: peak memory, 100,000 / 10,000", megabytes[1] / megabytes[0], at_most=1.25) and linear


def collect(size: int) -> float:
    with (
        tempfile.TemporaryDirectory() as folder,
        sandbox("--step", "--support-model", "--pool", 32) as url,
        Runner(url, Solver(0.3)) as runner,
        Collector(runner, Curriculum(runner.tasks()), staleness=2, log=Path(folder, "log")) as collector,
    ):
        assert all(batch.metrics["episodes"] == 32 for batch in itertools.islice(collector, size // 32))
    return peak_megabytes()


def collecting() -> bool:
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as fresh_process:
        small, large = (fresh_process.apply(collect, [size]) for size in SIZES)
    show("collector with a log: peak MB", large)
    return show("collector: peak memory, 100,000 / 10,000", large / small, at_most=1.25)


def write_log(path: Path, size: int) -> None:
    """A log of 100 tasks, made by repeating one real pass over them."""
    with sandbox("--step", "--prompt-bytes", 4000) as url, Runner(url, Solver(0.3)) as runner:
        episodes = list(measure(runner, tasks=runner.tasks()[:100], repeats=1, out=path).episodes())
    header = json.loads(path.read_text().partition("\n")[0]) | {"repeats": size // 100}
    with open(path, "w") as log:
        print(json.dumps(header), file=log)
        for repeat, episode in itertools.product(range(1, size // 100 + 1), episodes):
            print(json.dumps(dataclasses.replace(episode, repeat=repeat).to_json()), file=log)


def summarise(path: Path) -> tuple[float, float]:
    started = time.process_time()  # which other work on the machine does not segment
    graded = load_run(path).summary.graded
    return (time.process_time() - started) / graded, peak_megabytes()


def summarising() -> bool:
    results = []
    for size in SIZES:
        processes = multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1)
        with tempfile.TemporaryDirectory() as folder, processes:
            write_log(path := Path(folder, "run.jsonl"), size)
            rounds = sorted(processes.apply(summarise, [path]) for _ in range(5))
            results.append(rounds[2])  # The median, because one short round can be far off.
            log_megabytes = path.stat().st_size / 1e6
    (small_seconds, _), (seconds, megabytes) = results
    show("summary of 100,000 episodes: log MB", log_megabytes)
    linear = show("summary: time an episode, 100,000 / 10,000", seconds / small_seconds, at_most=1.25)
    return show("summary: peak memory / log size", megabytes / log_megabytes, at_most=0.1) and linear


if __name__ == "__main__":
    sys.exit(not all([queueing(), collecting(), summarising()]))
