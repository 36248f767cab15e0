"""The client's counts against the sandbox's own: 4,096 worlds at once, and a million episodes with 10% faults."""

import contextlib
import multiprocessing
import resource
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

from graphjin_env import Runner, StepState
from graphjin_env.sandbox import Sandbox, Solver

from . import groups_of_eight, show

FAULTS = ("500", "410", "504", "lost_reply", "outage", "catalog_seed_failed")
solve = Solver()


def serve(pipe: Connection, options: dict[str, Any]) -> None:
    with Sandbox(step=True, support_model=True, **options) as box:
        pipe.send(box.url)
        pipe.recv()
        pipe.send(box._pool.dealt + Counter(held=box.worlds_in_use, peak=box.peak_worlds_in_use))


@contextlib.contextmanager
def servers(count: int, **options: Any) -> Iterator[tuple[list[str], Callable[[], Counter[str]]]]:
    """Sandboxes in other processes: their URLs, and a function that ends them and adds up their counts."""
    context, pipes = multiprocessing.get_context("spawn"), []
    for seed in range(count):
        ours, theirs = context.Pipe()
        context.Process(target=serve, args=(theirs, options | {"seed": seed}), daemon=True).start()
        pipes.append(ours)

    def totals() -> Counter[str]:
        for pipe in pipes:
            pipe.send(None)
        return sum((pipe.recv() for pipe in pipes), Counter[str]())

    yield [pipe.recv() for pipe in pipes], totals


def many_worlds() -> bool:
    """No policy call returns until 4,096 are in flight."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    everyone = threading.Barrier(4096, timeout=200)

    def policy(state: StepState) -> str:
        everyone.wait()
        return solve(state)

    with servers(4, pool=1024) as (urls, totals), Runner(urls, policy) as runner:
        graded = sum(group.status.completed_runs for group in runner.run(runner.tasks()[:64], 64))
        peak = totals()["peak"]
    return show("worlds held at once", peak, at_least=4096) and show("episodes graded on them", graded, at_least=4096)


def exact_counts(episodes: int) -> bool:
    with servers(2, pool=16, fault_rate=0.1, faults=FAULTS) as (urls, totals), Runner(urls, solve) as runner:
        groups = groups_of_eight(runner, runner.tasks()[:100], episodes)
        rewards = Counter(reward for group in groups for reward in group.rewards)
        ours, theirs = runner.state(), totals()
    faults = ours["retries"] + ours["ungraded"] + ours["failed_probes"]
    started = ours["graded"] + ours["retries"] + ours["ungraded"] + ours["probes"]
    show("episodes asked for", rewards.total())
    show("faults that the sandboxes dealt", theirs["faults"])
    disagreements = {
        "faults: ours against theirs": faults - theirs["faults"],
        "episodes started: ours against theirs": started - theirs["episodes"],
        "rewards that are neither the solver's 1 nor None": episodes - rewards[1] - rewards[None],
        "grades: in the groups against the totals": rewards[1] - ours["graded"],
        "worlds still held": theirs["held"],
    }
    met = [show(name, abs(difference), at_most=0) for name, difference in disagreements.items()]
    return all(met)


if __name__ == "__main__":
    sys.exit(not all([many_worlds(), exact_counts(int(sys.argv[1]) if sys.argv[1:] else 1_000_000)]))
