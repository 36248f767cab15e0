"""Run one with `python -m benchmarks.NAME` from the checkout. Each exits 1 if it misses a target."""

import contextlib
import itertools
import math
import subprocess
import sys
from collections.abc import Iterator

from graphjin_env import Group, Runner, Task


@contextlib.contextmanager
def sandbox(*flags: object) -> Iterator[str]:
    """The URL of a sandbox in another process, so that its CPU time and memory are not the client's."""
    command = [sys.executable, "-m", "graphjin_env", "sandbox", "--listen", "127.0.0.1:0", *map(str, flags)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            yield process.stdout.readline().split()[-1]
        finally:
            process.kill()


def groups_of_eight(runner: Runner, tasks: list[Task], episodes: int) -> Iterator[Group]:
    """Each group as it completes. Only two attempts for each world are queued, so memory does not follow `episodes`."""
    with runner.queue() as queue:
        for task in itertools.islice(itertools.cycle(tasks), episodes // 8):
            queue.submit(task, 8)
            if 8 * queue.pending > 2 * runner.capacity and (done := queue.get()):
                yield done[1]
        while done := queue.get():
            yield done[1]


def show(name: str, value: float, *, at_least: float = -math.inf, at_most: float = math.inf) -> bool:
    """Print a figure beside its target, and say whether it is met."""
    met = at_least <= value <= at_most
    target = f"at least {at_least:g}" if at_least > -math.inf else f"at most {at_most:g}" if at_most < math.inf else ""
    print(f"{name:66} {value:8.3f}  {target}{'' if met else '  MISSED'}".rstrip(), flush=True)
    return met


def peak_megabytes() -> float:
    """This process's peak resident memory. Linux only: getrusage would count the parent's before exec."""
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) * 1024 / 1e6
