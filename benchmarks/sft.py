"""Converting a 1 GB export, against a bare loop of json.loads and json.dumps over the same file."""

import json
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from graphjin_env import Environment
from graphjin_env.cli import main as command

from . import peak_megabytes, sandbox, show

ROUNDS = 3


def write_export(path: Path) -> None:
    """Sandbox trajectories with two model steps each, whose prompts have the real 17 kB. All of them are kept."""
    with sandbox("--prompt-bytes", 17_000) as url:
        env = Environment(url)
        episodes = env.rollout(env.tasks()[:100], include_trajectory=True, stage="all")
        text = "".join(json.dumps({**(e.trajectory or {}), "steps": e.steps * 2}) + "\n" for e in episodes)
    with open(path, "w") as export:
        while export.tell() < 1e9:
            export.write(text)


def bare(source: Path, out: Path) -> None:
    with open(source, encoding="utf-8") as lines, open(out, "w", encoding="utf-8") as file:
        for line in lines:
            file.write(json.dumps(json.loads(line)) + "\n")


def convert(source: Path, out: Path) -> None:
    assert command(["sft", str(source), "--out", str(out)]) == 0


def measured(function: Callable[[Path, Path], None], source: Path) -> tuple[float, float]:
    started = time.perf_counter()
    function(source, out := source.with_name("out.jsonl"))
    seconds = time.perf_counter() - started
    out.unlink()
    return seconds, peak_megabytes()


def main() -> bool:
    with (
        tempfile.TemporaryDirectory() as folder,
        multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool,
    ):
        write_export(source := Path(folder, "export.jsonl"))
        rounds = [[pool.apply(measured, [function, source]) for function in (bare, convert)] for _ in range(ROUNDS)]
    quick = show(
        "sft on 1 GB: time / bare loop", statistics.median(ours[0] / base[0] for base, ours in rounds), at_most=1.3
    )
    return show("sft on 1 GB: peak MB", max(ours[1] for _, ours in rounds), at_most=60) and quick


if __name__ == "__main__":
    sys.exit(not main())
