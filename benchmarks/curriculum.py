"""The share of groups that differ, with a curriculum and without: 87 simulated tasks, and 600 groups of 8."""

import math
import random
import statistics
import sys

from graphjin_env import Episode, Group, Task
from graphjin_env.training import Curriculum
from graphjin_env.training._progress import Adaptive, Epochs

from . import show

TASKS, BATCHES, TRIALS = 87, 150, 100
WON, LOST = Episode(reward=1.0), Episode(reward=0.0)


def share_that_differ(order: Epochs, trial: int, *, learning: bool) -> float:
    """With each group a learning model gains 0.01 in every task's log-odds, and 0.3 more if that task's differed."""
    rng = random.Random(trial)
    rates = [min(max(rng.betavariate(0.1, 0.1), 1e-12), 1 - 1e-12) for _ in range(TASKS)]
    odds = [math.log(rate / (1 - rate)) for rate in rates]
    differed = 0
    for _ in range(BATCHES):
        for task in [order.draw() for _ in range(4)]:
            rate = 1 / (1 + math.exp(-odds[task]))
            group = Group(Task(str(task)), [WON if rng.random() < rate else LOST for _ in range(8)])
            order.observe(task, group)
            differs = len(set(group.rewards)) > 1
            differed += differs
            if learning:
                odds = [value + 0.01 + 0.3 * (differs and other == task) for other, value in enumerate(odds)]
    return differed / (4 * BATCHES)


def gain(name: str, *, learning: bool, at_least: float) -> bool:
    half_life = Curriculum(map(str, range(TASKS))).half_life
    without = [share_that_differ(Epochs(TASKS, trial), trial, learning=learning) for trial in range(TRIALS)]
    chosen = [share_that_differ(Adaptive(TASKS, trial, half_life), trial, learning=learning) for trial in range(TRIALS)]
    show(f"{name}: groups that differ, in epochs", statistics.fmean(without))
    show(f"{name}: groups that differ, with a curriculum", statistics.fmean(chosen))
    return show(f"{name}: with / without", sum(chosen) / sum(without), at_least=at_least)


if __name__ == "__main__":
    fixed = gain("fixed rates", learning=False, at_least=2.3)
    sys.exit(not (gain("drifting rates", learning=True, at_least=1.01) and fixed))
