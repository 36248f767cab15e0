"""How often the regression gate fails a checkpoint that is the same, and one that broke four of 26 tasks."""

import random
import sys

from graphjin_env import Episode, Task
from graphjin_env.evaluation import Run, compare
from graphjin_env.evaluation._record import Outcome, Plan, Results

from . import show

TRIALS = 4000
TASKS = [Task(f"task-{number}") for number in range(26)]
OUTCOMES = {passed: Outcome.of(Episode("", "", passed=passed, reward=float(passed))) for passed in (False, True)}


def measured(rates: list[float], attempts: int, rng: random.Random) -> Run:
    results = Results(Plan("", "", attempts, {"servers": []}, TASKS))
    for task, rate in zip(TASKS, rates, strict=True):
        results.outcomes[task.task_id] = {repeat: OUTCOMES[rng.random() < rate] for repeat in range(1, attempts + 1)}
    return Run(results, None)


def share_that_fail(attempts: int, *, broken: int) -> float:
    """The tasks that break are the easiest ones."""
    rng, failed = random.Random(attempts), 0
    for _ in range(TRIALS):
        rates = sorted((rng.betavariate(0.3, 0.3) for _ in TASKS), reverse=True)
        before, after = measured(rates, attempts, rng), measured([0.0] * broken + rates[broken:], attempts, rng)
        failed += compare(before, after).gate == "failed"
    return failed / TRIALS


if __name__ == "__main__":
    met = [
        show("false alarms, with 3 attempts", share_that_fail(3, broken=0), at_most=0.025),
        show("false alarms, with 8 attempts", share_that_fail(8, broken=0), at_most=0.025),
        show("four broken tasks caught, with 3 attempts", share_that_fail(3, broken=4), at_least=0.65),
        show("four broken tasks caught, with 8 attempts", share_that_fail(8, broken=4)),
    ]
    sys.exit(not all(met))
