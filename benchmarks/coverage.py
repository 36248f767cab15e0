"""How often the 95% interval holds the true pass rate or gain, and how often a rerun exceeds the resolution floor.

Each task's true rate is drawn from a Beta distribution, and its attempts from that rate.
"""

import itertools
import multiprocessing
import random
import statistics
import sys

from graphjin_env import stats

from . import show

TRIALS = 10_000
CELLS = list(itertools.product([10, 23, 113], [1, 2, 8], [(0.3, 0.3), (2, 3), (0.3, 9.7), (0.03, 0.97)]))
PAIRED_TRIALS = 1000
# The last number is the share of its failures that the second checkpoint mends.
PAIRED_CELLS = list(itertools.product([24, 113], [1, 3, 8], [(0.3, 0.3), (2, 3)], [0, 0.05, 0.2]))

Counts = list[tuple[int, int]]


def wilson_over_episodes(counts: Counts) -> tuple[float, float]:
    return stats._wilson(stats.pass_rate(counts), sum(attempts for _, attempts in counts), 1.96)


def clustered_standard_error(counts: Counts) -> tuple[float, float]:
    rate, tasks = stats.pass_rate(counts), len(counts)
    margin = 1.96 * (sum((passes / attempts - rate) ** 2 for passes, attempts in counts) / (tasks - 1) / tasks) ** 0.5
    return max(0, rate - margin), min(1, rate + margin)


METHODS = [wilson_over_episodes, clustered_standard_error, stats.pass_rate_interval]


def simulate(cell: tuple[int, int, tuple[float, float]]) -> tuple[list[float], list[float], float]:
    """Each method's coverage and mean width, and the share of reruns beyond the floor."""
    tasks, repeats, (a, b) = cell
    rng = random.Random(str(cell))
    covered, widths, beyond = [0.0] * len(METHODS), [0.0] * len(METHODS), 0.0
    for _ in range(TRIALS):
        rates = [rng.betavariate(a, b) for _ in range(tasks)]
        run, rerun = ([(sum(rng.random() < p for _ in range(repeats)), repeats) for p in rates] for _ in range(2))
        for index, method in enumerate(METHODS):
            low, high = method(run)
            covered[index] += (low <= a / (a + b) <= high) / TRIALS
            widths[index] += (high - low) / TRIALS
        beyond += (abs(stats.pass_rate(run) - stats.pass_rate(rerun)) > stats.resolution_floor(run)) / TRIALS
    return covered, widths, beyond


def simulate_comparison(cell: tuple[int, int, tuple[float, float], float]) -> tuple[float, float]:
    """The coverage of the interval that `compare` shows, and how often the plain one contradicts the verdict."""
    tasks, repeats, (a, b), gain = cell
    rng = random.Random(str(cell))
    covered = contradicted = 0
    for _ in range(PAIRED_TRIALS):
        rates = [rng.betavariate(a, b) for _ in range(tasks)]
        before, after = (
            [(sum(rng.random() < p + mended * (1 - p) for _ in range(repeats)), repeats) for p in rates]
            for mended in (0, gain)
        )
        low, high = stats.paired_verdict(before, after)[1]
        covered += low <= gain * b / (a + b) <= high
        contradicted += (low, high) != stats.paired_interval(before, after)
    return covered / PAIRED_TRIALS, contradicted / PAIRED_TRIALS


def comparisons() -> bool:
    with multiprocessing.Pool() as pool:
        covered, contradicted = zip(*pool.map(simulate_comparison, PAIRED_CELLS, 1), strict=True)
    show("paired_interval contradicts the test: mean of the cells", statistics.fmean(contradicted))
    return show("the interval of compare: lowest coverage", min(covered), at_least=0.93)


def single_runs() -> bool:
    with multiprocessing.Pool() as pool:
        covered, widths, beyond = zip(*pool.map(simulate, CELLS, 1), strict=True)
    met = True
    for index, method in enumerate(METHODS):
        target = {"at_least": 0.93} if method is stats.pass_rate_interval else {}
        met &= show(f"{method.__name__}: lowest coverage", min(cell[index] for cell in covered), **target)
        show(f"{method.__name__}: mean width", statistics.fmean(cell[index] for cell in widths))
    show("reruns beyond the floor: mean of the cells", statistics.fmean(beyond))
    return show("reruns beyond the floor: worst cell", max(beyond), at_most=0.07) and met


if __name__ == "__main__":
    sys.exit(not all([single_runs(), comparisons()]))
