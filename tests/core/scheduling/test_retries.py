"""Whom a fault is charged to, and that one part's trouble never stalls or stops another."""

import asyncio
import contextlib
import gc
import itertools
import math
import threading

import pytest
from support import HANG_UP, eventually, forward, in_background

from graphjin_env import Environment, GraphJinError, PolicyError, Pool, RunAborted, Runner, group_rollout, run_episode
from graphjin_env.sandbox import Solver

solve = Solver()


def outage(state):
    raise PolicyError("the model is down")


@pytest.fixture
def pause(monkeypatch):
    """Sets the seconds for which a retry backs off."""
    return lambda seconds: monkeypatch.setattr("graphjin_env._core.scheduling.dispatcher.backoff", lambda _: seconds)


def test_an_unreachable_server_uses_up_no_retry(sandbox, tasks, pause):
    pause(0)
    dead, calls = sandbox(1, step=True), itertools.count()
    runner = Runner([dead.url, sandbox(1, step=True).url], lambda s: solve(s) if next(calls) else outage(s), retries=1)
    with runner.queue() as work:
        dead.close()
        work.submit(tasks[0])
        [episode] = work.get(20)[1]
    assert (episode.reward, [fault.kind for fault in episode.retried]) == (1, ["unreachable", "policy_unavailable"])


def test_a_policys_outage_does_not_count_against_the_server(box, tasks, monkeypatch):
    monkeypatch.setattr("graphjin_env._core.scheduling.worlds.backoff", lambda _: 1000)  # one that rests stays away
    runner = Runner(box.url, outage, retries=0)
    with runner.queue() as work:
        work.submit(tasks[0], 4)
        assert [episode.error.kind for episode in work.get(20)[1]] == ["policy_unavailable"] * 4
        assert runner.state()["servers"][0]["healthy"]


def test_fresh_work_waits_while_a_whole_pool_of_retries_backs_off(sandbox, tasks, pause):
    pause(1000)
    runner = Runner(sandbox(1, step=True).url, outage)
    with runner.queue() as work:
        work.submit(tasks[0], 9)
        eventually(lambda: runner.state()["retries"] and not runner.state()["running"])
        assert (runner.state()["retries"], runner.state()["queued"]) == (1, 9)


def test_it_starts_once_the_run_that_was_backing_off_has_been_closed(sandbox, tasks, pause):
    pause(1000)
    runner = Runner(sandbox(1, step=True).url, lambda s: outage(s) if s.task_id == tasks[0].task_id else solve(s))
    with runner.queue() as failing, runner.queue() as waiting:
        failing.submit(tasks[0])
        eventually(lambda: runner.state()["retries"])
        waiting.submit(tasks[1])
        failing.close()
        assert waiting.get(20)[1].rewards == [1]


@pytest.mark.usefixtures("clock")  # Or the regular look at /health could take the one 404 that shows a crash.
def test_a_task_that_takes_the_server_down_every_time_is_given_up(box, tasks, peer, pause, monkeypatch):
    pause(0)
    monkeypatch.setattr("graphjin_env._core.scheduling.worlds.backoff", lambda _: 0)
    crashed = []

    def respond(request):
        if request.path == "/step/reset":
            crashed.append(True)
            return HANG_UP
        return (404, b"no backend") if crashed and crashed.pop() else forward(request, box.url)

    with Runner(peer(respond).url, solve, retries=1).queue() as work:
        work.submit(tasks[0])
        [episode] = work.get(20)[1]
    assert episode.reward is None
    assert episode.error.kind == "unreachable"
    assert [fault.kind for fault in episode.retried] == ["unreachable"] * 10


def test_one_blip_on_every_world_does_not_stop_a_run_without_retries(sandbox, tasks, peer, monkeypatch):
    monkeypatch.setattr("graphjin_env._core.scheduling.worlds.backoff", lambda _: 1000)
    box, together = sandbox(24), threading.Barrier(24, timeout=20)
    proxy = peer(lambda r: (together.wait(), (502, b""))[1] if r.method == "POST" else forward(r, box.url))
    groups = Runner(proxy.url, retries=0).run(tasks[:24])
    assert [group[0].error.kind for group in groups] == ["server_error"] * 24


def test_runners_on_one_pool_count_their_own_faults(box, tasks):
    with Pool(box.url) as pool:
        failing, other = Runner(pool, outage, retries=0), Runner(pool, outage, retries=0)
        failing.run(tasks[:19])
        assert other.run(tasks[:1])[0].rewards == [None]
        Runner(pool, solve).run(tasks[:1])
        with pytest.raises(RunAborted, match="20 attempts in a row"):
            failing.run(tasks[:9])


def test_a_hopeless_streak_stops_every_run_of_its_runner(box, tasks):
    runner = Runner(box.url, outage, retries=0)
    with runner.queue() as other:
        with pytest.raises(RunAborted):
            runner.run(tasks)
        with pytest.raises(RunAborted, match="attempts in a row"):
            other.get(0)


def test_suspects_are_no_streak_of_faults(box, tasks):
    groups = Runner(box.url, solve, max_turns=1).run(tasks[:30])
    assert [group[0].error.kind for group in groups] == ["max_turns"] * 30


@pytest.fixture
def refusing(sandbox, peer):
    """A server whose /health is fine, and which answers each reset with `status` once that is set."""
    box = sandbox(4, step=True)
    proxy = peer(lambda r: (proxy.status, {}) if proxy.status and r.method == "POST" else forward(r, box.url))
    proxy.status = None
    return proxy


def test_a_retry_waits_for_another_server_than_the_one_that_failed(sandbox, tasks, refusing):
    refusing.status = 500
    groups = Runner([refusing.url, sandbox(1, step=True).url], solve, retries=1).run(tasks[:2])
    assert [group.rewards for group in groups] == [[1], [1]]
    assert len(groups[0][0].retried) == 1


def test_a_retry_leaves_even_an_idle_server_that_has_failed_only_once(sandbox, tasks, refusing, clock):
    refusing.status, busy = 500, sandbox(2, step=True)
    with Pool([busy.url, refusing.url]) as pool, pool.step(tasks[0]):
        runner = Runner(pool, solve, retries=1)
        result = in_background(lambda: runner.run(tasks[:1]))
        clock.run_until(lambda: runner.state()["graded"] + runner.state()["ungraded"], step=0.01)
        assert result()[0].rewards == [1]


@pytest.mark.parametrize("status", [500, 404])
def test_sessions_move_away_from_a_server_that_begins_to_refuse_resets(sandbox, tasks, refusing, status):
    steady = sandbox(1, step=True)
    with Pool([refusing.url, steady.url]) as pool:
        with pool.step(tasks[0]):
            refusing.status = status
        for _ in range(6):
            with pool.step(tasks[0]):
                assert steady.worlds_in_use == 1


def test_a_session_raises_once_every_server_has_refused_it(tasks, refusing):
    refusing.status = 500
    with Pool(refusing.url) as pool, pytest.raises(GraphJinError, match="500"):
        pool.step(tasks[0]).__enter__()
    assert len(refusing.sent("POST", "/step/reset")) == 1


def test_shares_of_several_servers_do_not_all_begin_at_the_first(sandbox, tasks):
    boxes = [sandbox(2, step=True), sandbox(2, step=True)]
    for _ in range(40):  # The chance that all pick one server is 2 in a trillion.
        with Pool([box.url for box in boxes], 1) as pool, pool.step(tasks[0]):
            pass
    assert [box.peak_worlds_in_use for box in boxes] == [1, 1]


def test_one_share_uses_its_servers_in_turn(sandbox, tasks, tampered):
    proxies = [tampered(sandbox(2, step=True), lambda *_: None) for _ in range(2)]
    Runner([proxy.url for proxy in proxies], solve, concurrency=1).run(tasks[:6])
    assert [len(proxy.sent("POST", "/step/reset")) for proxy in proxies] == [3, 3]


def test_a_run_does_not_read_the_lists_of_tasks_again(sandbox, tasks, tampered):
    proxies = [tampered(sandbox(2, step=True), lambda *_: None) for _ in range(2)]
    runner = Runner([proxy.url for proxy in proxies], solve)
    for _ in range(3):
        runner.run(runner.tasks()[:1])
    assert [len(proxy.sent("GET", "/tasks")) for proxy in proxies] == [1, 1]


def test_episodes_on_a_resting_server_leave_the_other_servers_worlds_free(sandbox, tasks, peer):
    box, broken = sandbox(1, step=True), []
    proxy = peer(lambda request: (404, b"no backend") if broken else forward(request, box.url))
    with Pool([proxy.url, sandbox(1, step=True).url]) as pool, pool.step(tasks[0]):
        broken.append(True)
        pool.tasks()  # which checks the servers
        with pool.step(tasks[0], wait=1) as session:
            assert (pool.capacity, session.state.stage) == (1, "executor")


def test_a_waiter_moves_on_from_a_server_that_freezes_while_it_grants_the_world(sandbox, tasks, peer, monkeypatch):
    monkeypatch.setattr("graphjin_env._core.transport.watch.LOOK_SECONDS", 0.3)
    monkeypatch.setattr("graphjin_env._core.transport.watch.BEAT_SECONDS", 0.05)
    frozen, steady, thawed, asked = sandbox(1, step=True), sandbox(1, step=True), threading.Event(), []

    def respond(request):
        if asked or request.path == "/step/reset":
            asked.append(request)
            thawed.wait()
        return forward(request, frozen.url)

    with Pool([peer(respond).url, steady.url], 1) as pool:
        pool._worlds.servers[0].last_used = -math.inf  # A share begins at a random server.
        try:
            with pool.step(tasks[0], wait=10) as session:
                assert steady.worlds_in_use == 1
                thawed.set()
                eventually(lambda: frozen.peak_worlds_in_use and not frozen.worlds_in_use)
                assert session.send(solve(session.state)).stage == "responder"
        finally:
            thawed.set()
        assert steady.worlds_in_use == 0


def test_a_session_that_the_pool_ended_has_its_episode_after_async_with(box, tasks):
    async def main():
        async with pool.step(tasks[0]) as session:
            await asyncio.to_thread(pool.close)
        return session.episode

    pool = Pool(box.url)
    assert asyncio.run(main()).error.kind == "cancelled"


def test_async_with_gives_its_world_back_when_no_thread_can_start(box, tasks, monkeypatch):
    start = threading.Thread.start

    def refuse(thread):
        if threading.current_thread() is threading.main_thread():
            raise RuntimeError("can't start new thread")
        start(thread)

    async def main():
        async with pool.step(tasks[0]):
            monkeypatch.setattr(threading.Thread, "start", refuse)

    with Pool(box.url) as pool:
        asyncio.run(main())
        assert box.worlds_in_use == 0


@pytest.mark.parametrize(
    "call",
    [
        lambda url, task: run_episode(url, task, solve),
        lambda url, task: group_rollout(url, task, 2, solve),
        lambda url, _: Environment(url).health(),
    ],
)
def test_a_call_with_a_url_leaves_no_connection_behind(box, tasks, tampered, stack, monkeypatch, call):
    monkeypatch.setattr("graphjin_env._core.transport.http._MAX_IDLE_SECONDS", 1000)
    monkeypatch.setattr("graphjin_env._core.transport.watch.BEAT_SECONDS", 1000)
    gc.disable()
    stack.callback(gc.enable)
    proxy = tampered(box, lambda *_: None)
    call(proxy.url, tasks[0])
    eventually(lambda: all(request.connection.fileno() == -1 for request in proxy.requests))


def test_tasks_that_are_blocked_before_any_model_call_do_not_hide_a_broken_provider(sandbox, peer, tasks):
    provider = peer(lambda _: (401, {}))
    with pytest.raises(RunAborted, match="3 attempts in a row") as raised:
        Runner(sandbox(1, policy=provider.url).url).run([tasks[0], tasks[-1]] * 9)
    assert [group[0].graded for group in raised.value.groups] == [False, True, False, True, False]


@pytest.mark.parametrize("n", [1, 3])
@pytest.mark.parametrize("has_one_runner", [True, False])
def test_a_loop_of_small_runs_stops_when_nothing_can_be_graded(box, tasks, stack, n, has_one_runner):
    def loop(pool):
        shared = stack.enter_context(Runner(pool, outage, retries=0))
        for task in tasks[:30]:
            with contextlib.nullcontext(shared) if has_one_runner else Runner(pool, outage, retries=0) as runner:
                runner.run([task], n)

    with Pool(box.url) as pool, pytest.raises(RunAborted, match="nothing can be graded"):
        loop(pool)
