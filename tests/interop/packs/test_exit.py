"""Python aborts if it shuts down while a thread is inside torch."""

from support import python

LOOP = """
import sys, torch
from graphjin_env import Runner
from graphjin_env.sandbox import Solver
from graphjin_env.training import Collector

def policy(state):
    matrix = torch.randn(200, 200)
    for _ in range(1000):
        matrix = torch.tanh(matrix @ matrix)
    return Solver()(state)

with Runner(sys.argv[1], policy) as runner:
    with Collector(runner, runner.tasks(), n=2, groups=1, staleness=1) as collector:
        next(collector)
        with collector.updating(wait=False):
            pass
"""


def test_a_loop_whose_policy_is_a_plain_torch_function_exits_with_0(box):
    with python("-c", LOOP, box.url) as process:
        assert process.wait(timeout=300) == 0
