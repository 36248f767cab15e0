"""The arithmetic of advantages and measurements. docs/reference/statistics.md explains each method.

`counts` is always a list of (passes, attempts), one pair a task. A suspect is a failed attempt, and a fault is no
attempt. Tasks with no attempt are left out.
"""

from __future__ import annotations

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

__all__ = [
    "majority_pass_rate",
    "paired_interval",
    "paired_p_value",
    "pass_at_k",
    "pass_power_k",
    "pass_rate",
    "pass_rate_interval",
    "resolution_floor",
    "within_task_p_value",
]

Counts = Iterable[tuple[int, int]]
LEVEL = 0.05  # Below this p-value, a difference is not put down to chance.


def differ(rewards: Iterable[float | None]) -> bool:
    """Whether the rewards differ by more than a rounding residue, which scaling would turn into ±1."""
    graded = [reward for reward in rewards if reward is not None]
    return bool(graded) and not math.isclose(min(graded), max(graded), rel_tol=1e-12)


def advantages(rewards: Sequence[float | None], *, scale: bool) -> list[float]:
    graded = [reward for reward in rewards if reward is not None]
    if not differ(graded):
        return [0.0] * len(rewards)
    mean = statistics.mean(graded)
    spread = (scale and statistics.stdev(graded)) or 1.0
    return [0.0 if reward is None else (reward - mean) / spread for reward in rewards]


def pass_rate(counts: Counts) -> float:
    """The mean of the tasks' own pass rates."""
    return statistics.fmean(passes / attempts for passes, attempts in _graded(counts))


def pass_rate_interval(counts: Counts) -> tuple[float, float]:
    """A 95% interval for the pass rate on tasks of this kind, allowing for the correlation between a task's repeats."""
    tasks = _graded(counts, least=0)
    if len(tasks) < 2:
        return 0.0, 1.0
    rate, repeats = pass_rate(tasks), _repeats(tasks)
    evidence = min(sum(passes > 0 for passes, _ in tasks), sum(passes < attempts for passes, attempts in tasks))
    design_effect = repeats
    if evidence:
        variance = math.fsum((passes / attempts - rate) ** 2 for passes, attempts in tasks) / (len(tasks) - 1)
        observed = min(repeats, max(1.0, repeats * variance / (rate * (1 - rate))))
        design_effect = (evidence * observed + repeats) / (evidence + 1)
    return _wilson(rate, len(tasks) * repeats / design_effect, _t_quantile(len(tasks) - 1))


def resolution_floor(counts: Counts) -> float:
    """The gap that two runs of one checkpoint on this suite exceed about one time in twenty.

    With one attempt a task it is an upper bound, because noise cannot be told from difficulty.
    """
    tasks = _graded(counts)
    degrees = sum(attempts - 1 for _, attempts in tasks)
    if degrees:
        within = (sum(passes * (attempts - passes) / attempts for passes, attempts in tasks) + 0.5) / (degrees + 2)
    else:
        rate = (sum(passes for passes, _ in tasks) + 2) / (len(tasks) + 4)
        within = rate * (1 - rate)
    return min(1.0, 1.96 * math.sqrt(2 * within / (len(tasks) * _repeats(tasks))))


def pass_at_k(counts: Counts, k: int) -> float | None:
    """The chance that any of k attempts passes, over the tasks that have k. None if no task has."""
    always_failing = pass_power_k([(attempts - passes, attempts) for passes, attempts in _graded(counts, least=0)], k)
    return None if always_failing is None else 1 - always_failing


def pass_power_k(counts: Counts, k: int) -> float | None:
    """The chance that all of k attempts pass, over the tasks that have k. None if no task has."""
    if k < 1:
        raise ValueError(f"k must be at least 1, not {k}")
    chances = [math.comb(passes, k) / math.comb(n, k) for passes, n in _graded(counts, least=0) if n >= k]
    return statistics.fmean(chances) if chances else None


def majority_pass_rate(counts: Counts) -> float:
    """The share of tasks that pass on more than half of their attempts."""
    return statistics.fmean(2 * passes > attempts for passes, attempts in _graded(counts))


def paired_p_value(before: Counts, after: Counts) -> float:
    """The exact two-sided sign-flip test on the tasks' differences in passes."""
    differences = [difference for difference, _ in _paired(before, after) if difference]
    chances = {0: 1.0}  # The chance of each sum, when every difference takes a random sign.
    for size, tasks in Counter(map(abs, differences)).items():
        chances = _sum_of(chances, {size * (2 * heads - tasks): chance for heads, chance in _coin_tosses(tasks)})
    observed = abs(sum(differences))
    return min(1.0, math.fsum(chance for total, chance in chances.items() if abs(total) >= observed))


def within_task_p_value(before: Counts, after: Counts) -> float:
    """The chance that the second run passes this seldom, if both runs are of the same checkpoint.

    It is exact and one-sided, and the two sides of a task may have different numbers of attempts.
    """
    before, after = list(before), list(after)
    if len(before) != len(after):
        raise ValueError("a paired comparison needs the same tasks on both sides")
    _graded(before + after, least=0)
    chances = {0: 1.0}  # The chance of each total of passes in the second run.
    for (had, old_attempts), (has, attempts) in zip(before, after, strict=True):
        chances = _sum_of(chances, _hypergeometric(had + has, old_attempts + attempts, drawn=attempts))
    observed = sum(passes for passes, _ in after)
    return min(1.0, math.fsum(chance for total, chance in chances.items() if total <= observed))


def paired_interval(before: Counts, after: Counts) -> tuple[float, float]:
    """A 95% interval for the change in pass rate: paired t, with two added pseudo-tasks at +1 and -1."""
    changes = [difference / attempts for difference, attempts in _paired(before, after)] + [1.0, -1.0]
    centre = statistics.fmean(changes)
    margin = _t_quantile(len(changes) - 1) * statistics.stdev(changes) / math.sqrt(len(changes))
    return max(-1.0, centre - margin), min(1.0, centre + margin)


def paired_verdict(before: Counts, after: Counts) -> tuple[str, tuple[float, float]]:
    """Return the test's verdict, with an interval that agrees with it about whether the change could be 0."""
    before, after = list(before), list(after)
    low, high = paired_interval(before, after)
    gained = sum(difference for difference, _ in _paired(before, after))
    # With unequal attempts, the total of passes and the pass rate can move in opposite directions.
    if gained and gained * (pass_rate(after) - pass_rate(before)) > 0 and paired_p_value(before, after) < LEVEL:
        return ("better", (max(0.0, low), high)) if gained > 0 else ("worse", (low, min(0.0, high)))
    return "indistinguishable", (min(0.0, low), max(0.0, high))


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's correction: p-values that can each be held to the usual level, although they are shown together."""
    corrected, highest = [1.0] * len(p_values), 0.0
    for smaller, position in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        highest = max(highest, (len(p_values) - smaller) * p_values[position])
        corrected[position] = min(1.0, highest)
    return corrected


def _graded(counts: Counts, least: int = 1) -> list[tuple[int, int]]:
    tasks = []
    for passes, attempts in counts:
        if not 0 <= passes <= attempts:
            raise ValueError(f"a task cannot pass {passes} of {attempts} attempts")
        if attempts:
            tasks.append((passes, attempts))
    if len(tasks) < least:
        raise ValueError("no task has a graded attempt")
    return tasks


def _paired(before: Counts, after: Counts) -> list[tuple[int, int]]:
    before, after = list(before), list(after)
    if [attempts for _, attempts in before] != [attempts for _, attempts in after]:
        raise ValueError("a paired comparison needs the same tasks on both sides, with equal attempts")
    pairs = zip(_graded(before, least=0), _graded(after, least=0), strict=True)
    return [(new - old, attempts) for (old, attempts), (new, _) in pairs]


def _sum_of(one: dict[int, float], other: dict[int, float]) -> dict[int, float]:
    """The distribution of the sum of two independent numbers. Each is given as the chance of each of its values."""
    chances: dict[int, float] = defaultdict(float)
    for shift, weight in other.items():
        for total, chance in one.items():
            chances[total + shift] += chance * weight
    return {total: chance for total, chance in chances.items() if chance}  # The far tails underflow.


def _coin_tosses(tosses: int) -> Iterator[tuple[int, float]]:
    """Each number of heads, with its chance."""
    ways = 1
    for heads in range(tosses + 1):
        if chance := ways / 2**tosses:
            yield heads, chance
        ways = ways * (tosses - heads) // (heads + 1)


def _hypergeometric(passes: int, attempts: int, *, drawn: int) -> dict[int, float]:
    """The chance of each number of passes among some of the attempts, drawn at random."""
    failures, ways = attempts - passes, math.comb(attempts, drawn)
    possible = range(max(0, drawn - failures), min(passes, drawn) + 1)
    return {count: math.comb(passes, count) * math.comb(failures, drawn - count) / ways for count in possible}


def _repeats(tasks: Sequence[tuple[int, int]]) -> float:
    """The harmonic mean of the tasks' attempts."""
    return len(tasks) / math.fsum(1 / attempts for _, attempts in tasks)


def _wilson(rate: float, n: float, z: float) -> tuple[float, float]:
    centre = rate + z * z / (2 * n)
    margin = z * math.sqrt(rate * (1 - rate) / n + z * z / (4 * n * n))
    shrink = 1 + z * z / n
    return (centre - margin) / shrink if rate > 0 else 0.0, (centre + margin) / shrink if rate < 1 else 1.0


@lru_cache(maxsize=256)
def _t_quantile(degrees: int) -> float:
    """The 97.5% point of Student's t, by bisection on the angle atan(t / sqrt(degrees))."""
    low, high = 0.0, math.pi / 2
    for _ in range(50):
        angle = (low + high) / 2
        low, high = (angle, high) if _t_central_mass(angle, degrees) < 0.95 else (low, angle)
    return math.sqrt(degrees) * math.tan(low)


def _t_central_mass(angle: float, degrees: int) -> float:
    """P(|T| < t), which for whole degrees of freedom is a finite series in the angle's cosine."""
    odd, cosine = degrees % 2, math.cos(angle)
    term, series = cosine**odd, 0.0
    for power in range(odd, degrees - 1, 2):
        series += term
        term *= cosine * cosine * (power + 1) / (power + 2)
    series *= math.sin(angle)
    return 2 / math.pi * (angle + series) if odd else series
