"""Ctrl-C on entering each function that the user's thread calls."""

import gc
import inspect
import itertools
import signal
import sys

import pytest
from support import eventually

from graphjin_env import Pool, Runner, batched
from graphjin_env._core.concurrency.cancel import current_scope
from graphjin_env.sandbox import Solver
from graphjin_env.training import Collector, Curriculum

solve = Solver()
pytestmark = [
    # A socket that Ctrl-C catches between two owners is closed when it is freed, with this warning.
    pytest.mark.filterwarnings("ignore::ResourceWarning"),
    # From Python 3.13, `io` complains when it frees a reply that Ctrl-C caught half built.
    pytest.mark.filterwarnings(r"ignore:Exception ignored.*http\.(Response|_Incoming) "),
]


class CtrlC:
    """Each `with` block gets one Ctrl-C, at a call of ours or from ours that has not had one yet."""

    def __init__(self):
        self.places, self.place = set(), None

    def __enter__(self):
        self.place = None
        gc.disable()  # Python swallows a Ctrl-C in any finalizer, and those of earlier tests' objects could run here.
        sys.setprofile(self._on_event)

    def __exit__(self, kind, *_):
        sys.setprofile(None)
        gc.enable()
        assert self.place is None or kind is KeyboardInterrupt, f"it was swallowed at {self.place}"
        return kind is KeyboardInterrupt

    def _on_event(self, frame, event, _):
        # Python runs no signal handler as it closes a generator, which a profiler cannot tell from resuming one.
        if event != "call" or frame.f_code.co_flags & inspect.CO_GENERATOR:
            return
        caller = frame.f_back
        place = frame.f_code, caller.f_code, caller.f_lineno
        is_ours = any(one.f_globals["__name__"].startswith("graphjin_env.") for one in (frame, caller))
        if is_ours and place not in self.places and "sandbox" not in caller.f_globals["__name__"]:
            self.places.add(place)
            self.place = place
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)


@pytest.fixture
def ctrl_c():
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield CtrlC()
    signal.signal(signal.SIGINT, handler)
    gc.collect()  # What was left half built must be freed under the filters above, and not in a later test.


def assert_nothing_is_held(runner, box, ctrl_c):
    eventually(lambda: box.worlds_in_use == 0)
    eventually(lambda: runner.state()["servers"][0]["in_use"] == 0)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler, ctrl_c.place
    assert current_scope.get() is None, ctrl_c.place


@pytest.mark.parametrize("policy", [solve, batched(lambda states: list(map(solve, states)))], ids=["plain", "batched"])
def test_a_training_loop_holds_nothing_afterwards_and_resumes_exactly(box, tasks, tmp_path, ctrl_c, policy):
    def new_collector(runner, log=None):
        return Collector(runner, Curriculum(tasks[:3]), n=2, groups=1, staleness=1, log=log)

    with Pool(box.url) as pool:
        with new_collector(Runner(pool, solve)) as unbroken:
            expected = [batch.groups[0].task for batch in itertools.islice(unbroken, 3)]
        for number in itertools.count():
            runner, trained = Runner(pool, policy), []
            collector = new_collector(runner, tmp_path / f"{number}.jsonl")
            with ctrl_c, runner, collector:
                for batch in itertools.islice(collector, 2):
                    trained.append(batch.groups[0].task)
                    with collector.updating():
                        pass
            assert_nothing_is_held(runner, box, ctrl_c)
            collector.close()
            with new_collector(Runner(pool, solve), tmp_path / f"{number}.jsonl") as resumed:
                resumed.load_state_dict(collector.state_dict())
                assert [*trained, next(resumed).groups[0].task] == expected[: len(trained) + 1], ctrl_c.place
            if ctrl_c.place is None:
                break
    assert number > 150


def queue(pool, tasks):
    with Runner(pool, solve) as runner, runner.queue() as work:
        for task in tasks[:4]:
            work.submit(task, 2)
        work.get()


def session(pool, tasks):
    with pool.step(tasks[0]) as session:
        while not session.state.done:
            session.send(solve(session.state))


def session_in_a_session(pool, tasks):
    with pool.step(tasks[1]):
        session(pool, tasks)


def lease(pool, tasks):
    with pool.lease(tasks[0]) as lease:
        lease.submit(lease.call("query_catalog").text)


@pytest.mark.parametrize("play", [queue, session, session_in_a_session, lease])
def test_queues_and_sessions_hold_nothing_afterwards(box, tasks, ctrl_c, play):
    while not ctrl_c.places or ctrl_c.place:
        with Pool(box.url) as pool:
            runner = Runner(pool, solve)
            with ctrl_c:
                play(pool, tasks)
        assert_nothing_is_held(runner, box, ctrl_c)
    assert len(ctrl_c.places) > 50
