"""A wait that is far longer than usual gets one warning, and `state()` shows what each episode waits for."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import eventually, forward, in_background

from graphjin_env import Pool, Runner, batched
from graphjin_env.sandbox import Solver

solve = Solver()


def stalls(caplog):
    return [message for message in caplog.messages if " has waited " in message]


def waiting_for(runner):
    return [episode["waiting_for"] for episode in runner.state()["episodes"]]


@pytest.fixture
def stalled(box, tasks, hang, clock, stack):
    """A queue whose first episode was quick, and whose second hangs in its policy."""
    runner = stack.enter_context(Runner(box.url, lambda state: hang(state) if state.repeat == 2 else solve(state)))
    work = stack.enter_context(runner.queue())
    work.submit(tasks[0], 2)
    eventually(lambda: hang.calls and runner.state()["graded"])
    yield runner, work
    work.close()


def test_a_hung_call_gets_one_warning_that_says_for_what_since_when_and_what_to_do(stalled, tasks, clock, caplog):
    clock.pass_time(9)
    assert stalls(caplog) == []
    clock.pass_time(100)
    [warning] = stalls(caplog)
    assert re.match(rf"a run has waited 1\d s, since \d\d:\d\d:\d\d, for the model, in {tasks[0].slug}", warning)
    assert "episode_timeout" in warning


def test_the_state_lists_the_open_episodes(stalled, tasks, clock):
    clock.advance(7)
    expected = {"task_id": tasks[0].task_id, "slug": tasks[0].slug, "seconds": 7, "waiting_for": "model"}
    assert stalled[0].state()["episodes"] == [expected]


def test_an_update_that_waits_for_a_hung_call_says_so(stalled, clock, caplog):
    in_background(stalled[1].pause)
    eventually(lambda: stalled[1]._run.gate.is_closed)
    clock.pass_time(20)
    assert stalls(caplog)[0].startswith("`updating()` has waited")


def test_a_server_that_does_not_answer_is_named(sandbox, peer, tasks, hang, clock, caplog):
    box = sandbox(step=True)
    proxy = peer(lambda request: (request.path == "/step" and hang(request), forward(request, box.url))[1])
    with Runner(proxy.url, solve) as runner, runner.queue() as work:
        work.submit(tasks[0])
        eventually(lambda: hang.calls)
        assert waiting_for(runner) == ["server"]
        clock.pass_time(125, step=1)
    assert f"for the server {proxy.url}" in stalls(caplog)[0]


def test_a_wait_that_is_usual_for_this_model_gets_no_warning(box, tasks, clock, caplog):
    def policy(state):
        clock.pass_time(100 if state.repeat == 1 else 150, step=1)
        return solve(state)

    Runner(box.url, policy, concurrency=1).run(tasks[:1], 2)
    assert stalls(caplog) == []


def test_one_quick_episode_does_not_make_the_first_answers_of_the_others_a_stall(box, tasks, hang, clock, caplog):
    runner = Runner(box.url, lambda state: solve(state) if state.repeat == 1 else hang(state))
    with runner, runner.queue() as work:
        work.submit(tasks[0], 3)
        eventually(lambda: len(hang.calls) == 2 and runner.state()["graded"])
        clock.pass_time(60, step=1)
    assert stalls(caplog) == []


@pytest.mark.parametrize("is_batched", [True, False])
def test_time_with_the_trainer_gets_no_warning(box, tasks, clock, caplog, is_batched):
    def pause_once(state):
        work.pause(wait=False)
        return solve(state)

    runner = Runner(box.url, batched(lambda states: list(map(solve, states))) if is_batched else pause_once)
    with runner.queue() as work:
        work.submit(tasks[0], 8)
        eventually(lambda: set(waiting_for(runner)) == {"trainer"})
        clock.pass_time(200, step=1)
    assert stalls(caplog) == []


WAITS = {
    "a session": lambda pool, url, task: pool.step(task).__enter__(),
    "a session of another pool": lambda pool, url, task: Pool(url).lease(task).__enter__().close(),
    "a run": lambda pool, url, task: Runner(pool, solve).run([task]),
    "a run on another pool": lambda pool, url, task: Runner(url, solve).run([task]),
}


@pytest.mark.parametrize("wait", WAITS.values(), ids=WAITS)
def test_a_wait_for_worlds_that_nobody_gives_back_gets_a_warning(sandbox, tasks, clock, caplog, wait):
    box = sandbox(1, step=True, external=True)
    with ThreadPoolExecutor(1) as idle, Pool(box.url) as pool:
        idle.submit(int).result()
        with pool.step(tasks[0]):
            result = in_background(lambda: wait(pool, box.url, tasks[0]) or True)
            clock.run_until(lambda: stalls(caplog), step=1)
        result()
    [warning] = stalls(caplog)
    assert "a world" in warning
    assert "If this thread holds them itself" in warning


def test_a_run_beside_a_batched_queue_that_nobody_serves_gets_a_warning(box, tasks, clock, caplog):
    runner = Runner(box.url, batched(lambda states: list(map(solve, states))))
    with runner.queue() as work:
        for task in tasks:
            work.submit(task)
        work.get()
        eventually(lambda: set(waiting_for(runner)) == {"trainer"})
        result = in_background(lambda: runner.run(tasks[:1]))
        clock.run_until(lambda: stalls(caplog), step=1)
    result()
    assert "close a collector first" in stalls(caplog)[0]
