"""StepSession, Pool and WorkQueue: what other loops are built on."""

import asyncio
import contextlib
import fractions
import queue
import threading
import time

import pytest
from support import HANG_UP, TASK_ID, eventually, forward, in_background

from graphjin_env import (
    Completion,
    EpisodeGone,
    GraphJinError,
    InvalidRequest,
    PolicyError,
    Pool,
    RunAborted,
    Runner,
    Task,
    run_episode,
)
from graphjin_env._core.concurrency.threads import take
from graphjin_env.evaluation import load_run, measure, measure_async
from graphjin_env.sandbox import Solver

solve = Solver()


def play(session):
    while not session.state.done:
        session.send(solve(session.state))
    return session.episode


def count_accounts(lease):
    lease.call("query_catalog", {"id": "table:app:main.accounts"})
    return lease.call("execute_graphql", {"query": "query { accounts { count_id } }"}).text


def test_a_session_gives_the_episode_that_run_episode_gives(box, tasks):
    async def later(state):
        return Completion(solve(state), 5, 6)

    started = time.monotonic()
    with Pool(box.url).step(tasks[0].slug) as session:
        with pytest.raises(InvalidRequest, match="has not ended"):
            _ = session.episode
        while not session.state.done:
            assert session.send(later(session.state)) is session.state
    ours, theirs = session.episode, run_episode(box.url, tasks[0], later)
    assert (ours.turns, ours.score, ours.reward, ours.slug) == (theirs.turns, theirs.score, 1, tasks[0].slug)
    assert 0 < ours.policy_ms < ours.latency_ms < 1000 * (time.monotonic() - started)


@pytest.mark.parametrize(("error", "kind"), [(KeyError(), "cancelled"), (PolicyError("down"), "policy_unavailable")])
def test_a_session_that_is_left_early_has_no_grade_and_sends_nothing_more(box, tasks, error, kind):
    with pytest.raises(type(error)), Pool(box.url).step(tasks[0]) as session:
        raise error
    assert (box.worlds_in_use, session.episode.reward, session.episode.error.kind) == (0, None, kind)
    session.close()
    with pytest.raises(EpisodeGone):
        session.send("late")
    assert (session.episode.error.kind, session.episode.turns) == (kind, [])


def test_a_send_that_failed_cannot_be_repeated(box, tasks, tampered, stack):
    proxy = tampered(box, lambda request, _: HANG_UP if request.path == "/step" else None)
    session = stack.enter_context(Pool(proxy.url).step(tasks[0]))
    for cause in "connection was lost", "has ended":
        with pytest.raises(GraphJinError, match=cause):
            session.send(solve(session.state))
    assert (len(proxy.sent("POST", "/step")), session.episode.error.kind) == (1, "connection_lost")


def test_a_send_that_overlaps_another_posts_no_second_step(box, tasks, peer):
    arrived, go_on = threading.Event(), threading.Event()

    def respond(request):
        if request.path == "/step" and not arrived.is_set():
            arrived.set()
            go_on.wait()
        return forward(request, box.url)

    proxy = peer(respond)
    with Pool(proxy.url).step(tasks[0]) as session:
        first = in_background(lambda: session.send(solve(session.state)))
        arrived.wait()
        try:
            with pytest.raises(InvalidRequest, match="still sending"):
                session.send(solve(session.state))
        finally:
            go_on.set()
        assert first().stage == "responder"
    assert len(proxy.sent("POST", "/step")) == 1


@pytest.mark.usefixtures("clock")
def test_the_last_state_has_no_reward_if_its_server_fails_its_check(box, tasks, tampered, monkeypatch):
    monkeypatch.setattr("graphjin_env._core.transport.watch.Watch.in_doubt", True)
    ended = []

    def change(request, body):
        ended.extend(["done"] * bool(body.get("done")))
        if ended and request.path == "/health":
            body["reward_version"] = "another"

    with Pool(tampered(box, change).url) as pool, pool.step(tasks[0]) as session:
        play(session)
    assert session.episode.reward is None
    assert session.state.reward is None
    assert not session.state.passed


def test_a_model_is_not_offered_the_servers_own_agent(box, tasks, tampered):
    proxy = tampered(box, lambda *_: None)
    with Pool(proxy.url).lease(tasks[0]) as lease:
        offered = {tool["function"]["name"] for tool in lease.openai_tools()}
        listed = forward(proxy.requests[-1], box.url)[1]
    assert ("execute_graphql" in offered, "ask_graphjin_agent" in offered) == (True, False)
    assert b"ask_graphjin_agent" in listed


def test_an_answer_after_a_swallowed_fault_has_no_grade(box, tasks, peer):
    proxy = peer(lambda request: (502, b"") if b"count_id" in request.body else forward(request, box.url))
    with Pool(proxy.url) as pool, pool.lease(tasks[0]) as lease:
        with contextlib.suppress(GraphJinError):
            count_accounts(lease)
        episode = lease.submit("I could not find out.")
    assert (episode.reward, episode.error.kind) == (None, "server_error")


def test_runners_sessions_and_leases_share_one_cap(sandbox, tasks):
    box = sandbox(8, step=True, external=True, latency=0.005)

    def sessions():
        for _ in range(6):
            with pool.step(tasks[0]) as session:
                assert play(session).passed
            with pool.lease(tasks[0].slug) as lease:
                assert lease.submit(count_accounts(lease)).passed
        return True

    with Pool(box.url, 3, "benchmark") as pool:
        assert (pool.capacity, pool.tasks(), pool.provenance["reward_profile"]) == (3, tasks, "benchmark")
        others = [in_background(sessions), in_background(lambda: Runner(pool, agent=count_accounts).run(tasks[:1], 9))]
        with Runner(pool, solve) as runner:
            groups = runner.run(tasks[:4], 6)
        assert all(other() for other in others)
        assert sessions()  # closing the runner left the pool open
    assert ({group.status.ok for group in groups}, box.peak_worlds_in_use, box.worlds_in_use) == ({True}, 3, 0)


def test_a_session_gets_its_turn_beside_an_endless_run(box, tasks):
    with Pool(box.url) as pool, Runner(pool, solve).queue() as work:
        work.submit(tasks[0], 100_000)
        with pool.step(tasks[1], wait=20) as session:
            assert play(session).passed


def test_a_wait_ends_with_an_error_and_a_finished_episode_frees_its_world_at_once(box, tasks):
    with Pool(box.url, 1) as pool, pool.step(tasks[0], wait=0) as first:
        with pytest.raises(GraphJinError, match=r"no world came free in 0\.05 s") as raised, pool.lease(tasks[0], 0.05):
            pass
        play(first)
        with pool.lease(tasks[0], wait=0):
            assert (raised.value.code, box.worlds_in_use) == ("no_world_available", 1)


def test_a_wait_also_ends_when_another_process_holds_the_worlds(sandbox, tasks, clock, monkeypatch):
    monkeypatch.setattr("graphjin_env._core.scheduling.slot.GRACE_SECONDS", 0)
    box, ended = sandbox(1, step=True), []

    def enter():
        try:
            pool.step(tasks[0], wait=0).__enter__()
        finally:
            ended.append(True)

    with Pool(box.url) as pool:
        with Pool(box.url).step(tasks[0]):
            result = in_background(enter)
            clock.run_until(lambda: ended)
            assert "other processes" in str(result())
        with pool.step(tasks[0], wait=20) as session:  # the world that came too late has gone back
            assert play(session).passed


def test_200_async_waiters_take_no_threads_and_cancelled_ones_hold_nothing(sandbox, tasks):
    box, gate, served = sandbox(2, external=True), asyncio.Event(), []

    async def waiter(number):
        async with pool.lease(tasks[0]):
            served.append(number)
            await gate.wait()

    async def main():
        before = threading.active_count()
        waiters = [asyncio.create_task(waiter(number)) for number in range(200)]
        await asyncio.to_thread(eventually, lambda: len(served) == 2)
        assert threading.active_count() < before + 12
        for cancelled in waiters[1::2]:
            cancelled.cancel()
        gate.set()
        await asyncio.gather(*waiters, return_exceptions=True)

    with Pool(box.url) as pool:
        asyncio.run(main())
        assert (sorted(served), box.peak_worlds_in_use, box.worlds_in_use) == ([0, 1, *range(2, 200, 2)], 2, 0)


def test_a_world_that_is_granted_to_a_cancelled_waiter_goes_back(box, tasks, tampered):
    granted, reply = threading.Event(), threading.Event()
    proxy = tampered(box, lambda request, _: request.path == "/step/reset" and (granted.set() or not reply.wait()))

    async def main():
        waiter = asyncio.create_task(pool.step(tasks[0]).__aenter__())
        await asyncio.to_thread(granted.wait)
        waiter.cancel()
        asyncio.get_running_loop().call_later(0.05, reply.set)
        with pytest.raises(asyncio.CancelledError):
            await waiter

    with Pool(proxy.url, 1) as pool:
        asyncio.run(main())
        with pool.step(tasks[0], wait=20):
            assert box.worlds_in_use == 1


def test_closing_a_pool_ends_its_sessions_waits_and_runs(box, tasks, hang):
    pool = Pool(box.url, 2)
    with pool.step(tasks[0]) as session:
        run = in_background(lambda: Runner(pool, hang).run(tasks))
        eventually(lambda: hang.calls)
        waiter = in_background(pool.lease(tasks[0]).__enter__)
        pool.close()
        assert box.worlds_in_use == 0
        with pytest.raises(GraphJinError, match="pool was closed"):
            session.send("late")
    assert ["pool was closed" in str(result()) for result in (run, waiter)] == [True, True]


@pytest.mark.usefixtures("impatient")
def test_a_waiter_moves_to_a_server_that_is_up_and_gives_up_when_none_is(sandbox, tasks):
    first, second = sandbox(step=True), sandbox(step=True)
    with Pool([first.url, second.url]) as pool:
        first.close()
        with pool.step(tasks[0]) as session:
            assert (play(session).passed, pool.capacity) == (True, 2)
        second.close()
        with pytest.raises(GraphJinError, match="no server is usable"):
            pool.step(tasks[0]).__enter__()


def test_a_pool_names_a_mode_that_is_off_and_a_task_that_is_not_served(sandbox, tasks):
    with Pool(sandbox(1, step=True).url) as pool:
        for attempt, cause in [
            (lambda: Runner(pool, agent=str), "--external"),
            (pool.lease(tasks[0]).__enter__, "--external"),
            (pool.step("nope").__enter__, "serves no task 'nope'"),
            (lambda: pool.step(tasks[0], wait=-1), "wait must"),
        ]:
            with pytest.raises(GraphJinError, match=cause):
                attempt()
        with pool.step(tasks[0], wait=0) as session:
            assert play(session).passed


def test_a_queue_takes_work_from_any_thread_and_gives_groups_as_they_complete(box, tasks, hang):
    with Runner(box.url, lambda s: hang(s) if s.task_id == tasks[0].task_id else solve(s)).queue() as work:
        assert (work.get(), work.get(0.01), work.submit(tasks[0])) == (None, None, 0)
        in_background(lambda: work.submit(tasks[1].slug, 2, first_repeat=5))
        ticket, group = work.get(20)
        assert (ticket, group.task, [episode.repeat for episode in group], work.pending) == (1, tasks[1], [5, 6], 1)
    with pytest.raises(RunAborted, match="cancelled"):
        work.get()


def test_a_policys_stop_iteration_is_not_taken_for_the_end_of_a_run(box, tasks):
    with pytest.raises(StopIteration):
        Runner(box.url, lambda _: next(iter([]))).run(tasks[:2])


@pytest.mark.parametrize("call", [lambda runner, tasks: runner.run(tasks), lambda r, tasks: measure(r, tasks=tasks)])
def test_a_policys_own_run_aborted_is_raised_unchanged(box, tasks, call):
    error = RunAborted(EpisodeGone("from a runner inside the policy"), groups=["its own"])

    def policy(state):
        if state.task_id == tasks[1].task_id:
            raise error
        return solve(state)

    with pytest.raises(RunAborted) as raised:
        call(Runner(box.url, policy, concurrency=1), tasks[:2])
    assert (raised.value is error, error.groups) == (True, ["its own"])


def test_an_unknown_task_is_refused_by_a_server_that_has_worked(box, tasks):
    runner = Runner(box.url, solve)
    runner.run(tasks[:1])
    with pytest.raises(RunAborted, match="unknown_task"):
        runner.run([Task(TASK_ID)])
    assert (runner.state()["retries"], runner.state()["servers"][0]["healthy"]) == (0, True)


class Index:
    """A whole number that is not an int, as numpy's and torch's are not."""

    def __init__(self, value):
        self.value = value

    def __index__(self):
        return self.value


def test_any_index_or_real_number_is_accepted(box, tasks, tmp_path):
    limits = {"concurrency": Index(2), "retries": Index(1), "max_turns": Index(1)}
    runner = Runner(box.url, solve, episode_timeout=fractions.Fraction(61, 2), suspect_reward=Index(-1), **limits)
    assert runner.run(tasks[:1], Index(2))[0].rewards == [-1, -1]
    run = measure(runner, tasks=tasks[:1], repeats=Index(2), out=tmp_path / "run")
    assert (load_run(run.path).summary.provenance["episode_timeout"], run.summary.expected) == (30.5, 2)
    for wrong in {"retries": 1.5}, {"episode_timeout": "5"}, {"suspect_reward": "0"}:
        with pytest.raises(InvalidRequest, match=f"{next(iter(wrong))} must"):
            Runner(box.url, solve, **wrong)


def test_measure_async_runs_the_policy_on_the_callers_loop_and_can_be_cancelled(box, tasks, tmp_path):
    loops, stall = set(), []

    async def policy(state):
        loops.add(asyncio.get_running_loop())
        await asyncio.sleep(1000 * len(stall))
        return solve(state)

    async def main():
        runner = Runner(box.url, policy)
        await runner.run_async(tasks[:1])
        run = await measure_async(runner, tasks=tasks[:3], repeats=2, out=tmp_path / "run")
        assert (run.summary.graded, run.summary.pass_rate, loops) == (6, 1, {asyncio.get_running_loop()})
        stall.append(True)
        measuring = asyncio.create_task(measure_async(runner))
        await asyncio.to_thread(eventually, lambda: box.worlds_in_use == 4)
        measuring.cancel()
        with pytest.raises(asyncio.CancelledError):
            await measuring

    asyncio.run(main())


@pytest.mark.parametrize("kind", ["step", "lease"])
def test_a_session_takes_the_pools_reward_profile_unless_it_names_its_own(box, tasks, tampered, kind):
    proxy = tampered(box, lambda *_: None)
    with Pool(proxy.url, reward_profile="benchmark") as pool:
        for own in None, "rl":
            with getattr(pool, kind)(tasks[0], reward_profile=own):
                pass
    starts = [request.json for request in proxy.requests if request.method == "POST"]
    assert [start.get("reward_profile") for start in starts] == ["benchmark", "rl"]


def test_a_wait_of_a_few_microseconds_ends():
    waits = in_background(lambda: {take(queue.SimpleQueue(), n * 1e-8) for n in range(2000)})
    assert waits() == {None}
