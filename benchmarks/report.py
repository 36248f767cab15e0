"""The report of a long training run: the page should stay small, and memory should not follow the log."""

import dataclasses
import itertools
import json
import multiprocessing
import random
import re
import sys
import tempfile
import time
from pathlib import Path

from graphjin_env import Episode, Group, Runner
from graphjin_env.evaluation import report
from graphjin_env.sandbox import Solver
from graphjin_env.training import Collector, metrics
from graphjin_env.training._log import TrainingLogWriter
from graphjin_env.training._progress import Epochs, Progress

from . import peak_megabytes, sandbox, show

SIZES = 10_000, 100_000
THOUGHT_BYTES = 1000


def write_log(path: Path, size: int) -> None:
    """Repeat real batches of 4 groups of 8. Each turn gets a thought of its own, so no two transcripts are the same."""
    with sandbox("--step", "--pool", 8, "--prompt-bytes", 17_000) as url, Runner(url, Solver(0.3)) as runner:
        tasks = runner.tasks()
        with Collector(runner, tasks) as collector:
            batches = [batch.groups for batch in itertools.islice(collector, 30)]
    rng = random.Random(0)

    def with_thoughts(episode: Episode) -> Episode:
        turns = []
        for turn in episode.turns:
            completion = dataclasses.replace(turn.completion, reasoning=rng.randbytes(THOUGHT_BYTES // 2).hex())
            turns.append(dataclasses.replace(turn, completion=completion))
        return dataclasses.replace(episode, turns=turns)

    log = TrainingLogWriter(path, [runner.provenance])
    log.start("benchmark", "first", Progress(Epochs(len(tasks), 0)), tasks, {"n": 8, "groups": 4, "staleness": 0})
    for step, groups in zip(range(size // 32), itertools.cycle(batches), strict=False):
        played = [(Group(group.task, map(with_thoughts, group)), False) for group in groups]
        log.write_batch(step, played, [0] * len(played), metrics(groups))
    log.close()


def write_page(log: Path, page: Path) -> tuple[float, float]:
    started = time.perf_counter()
    report([log], page)
    return time.perf_counter() - started, peak_megabytes()


def main() -> bool:
    results = []
    with tempfile.TemporaryDirectory() as folder:
        page = Path(folder, "report.html")
        for size in SIZES:
            write_log(log := Path(folder, f"{size}.jsonl"), size)
            with multiprocessing.get_context("spawn").Pool(1) as fresh_process:
                results.append(fresh_process.apply(write_page, [log, page]))
        (_, small_megabytes), (seconds, megabytes) = results
        data = json.loads(re.findall(r'id="data">(.*?)</script>', page.read_text("utf-8"))[0])
        assert data["trainings"][0]["episodes"] == SIZES[1]
        show("training log of 100,000 episodes: MB", log.stat().st_size / 1e6)
        small_page = show("page: MB", page.stat().st_size / 1e6, at_most=20)
    show("transcripts kept", len(data["transcripts"]))
    show("seconds", seconds)
    show("peak MB", megabytes)
    return show("peak memory, 100,000 / 10,000", megabytes / small_megabytes, at_most=1.25) and small_page


if __name__ == "__main__":
    sys.exit(not main())
