"""The end of a process whose policy calls are still under way."""

import signal

import pytest
from support import python

LOOP = """
import signal, sys, threading, time
from graphjin_env import Runner
from graphjin_env.sandbox import Solver
from graphjin_env.training import Collector

signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job starts with it ignored.
is_ahead = threading.Event()

def policy(state):
    if state.episode_id == "step-1":
        time.sleep({usual})
    else:
        is_ahead.set()
        time.sleep({last})
        print("the call has ended", flush=True)
    return Solver()(state)

with Runner(sys.argv[1], policy, concurrency=1) as runner:
    with Collector(runner, runner.tasks()[:2], n=1, groups=1, staleness=1) as collector:
        next(collector)
        is_ahead.wait()
        {end}
"""


@pytest.mark.parametrize(
    ("usual", "last", "end", "output", "code"),
    [
        (1, 3, "pass", "the call has ended\n", 0),
        (0, 1000, "pass", "", 0),
        (1, 3, "signal.raise_signal(signal.SIGINT)", "", -signal.SIGINT),
    ],
    ids=["a normal end", "a call that hangs", "Ctrl-C"],
)
def test_only_a_normal_end_waits_for_the_calls_that_are_under_way(box, usual, last, end, output, code):
    with python("-c", LOOP.format(usual=usual, last=last, end=end), box.url) as process:
        assert process.communicate(timeout=60)[0] == output
    assert process.returncode == code
