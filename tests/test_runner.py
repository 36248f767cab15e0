import asyncio
import contextlib
import json
import select
import signal
import threading
from collections import Counter

import pytest
from support import eventually, forward, in_background, python, unused_url

from graphjin_env import Completion, GraphJinError, Pool, RunAborted, Runner, training_rows
from graphjin_env._core.scheduling import worlds
from graphjin_env.sandbox import Solver

solve = Solver()


@pytest.mark.parametrize("policy", [None, solve])
def test_groups_come_in_task_order_with_their_metrics(sandbox, tasks, policy):
    box, seen = sandbox(4, step=bool(policy), latency=0.005), []
    with Runner(box.url, policy, on_episode=seen.append) as runner:
        groups = runner.run([tasks[5], tasks[0].slug, tasks[9].task_id, tasks[5]], 3)
    assert [group.task for group in groups] == [tasks[5], tasks[0], tasks[9], tasks[5]]
    assert (len(seen), box.worlds_in_use) == (12, 0)
    status = groups[0].status
    assert (status.ok, status.completed_runs, status.total_runs, status.message) == (True, 3, 3, "3 of 3 graded")
    assert [(run["reward"], run["turns"], run["retries"]) for run in status.metrics] == [(1, 2, 0)] * 3
    assert all(run["environment_seconds"] > 0 and (run["policy_seconds"] > 0) == bool(policy) for run in status.metrics)


def test_a_free_world_takes_the_next_groups_attempt(sandbox, tasks):
    last_group_began = threading.Event()

    def policy(state):
        if state.task_id == tasks[3].task_id:
            last_group_began.set()
        assert state.episode_id != "step-1" or last_group_began.wait(20)
        return solve(state)

    assert all(group.status.ok for group in Runner(sandbox(2, step=True).url, policy).run(tasks[:4], 2))


def test_a_mistyped_task_costs_no_episode(box, tasks):
    with pytest.raises(GraphJinError, match="serves no task 'nope'"):
        Runner(box.url, solve).run([tasks[0], "nope"])
    assert box.peak_worlds_in_use == 0


def test_one_broken_task_does_not_stop_the_others(box, tasks, peer):
    broken = tasks[1].task_id.encode()
    proxy = peer(lambda r: (500, {"error": "prepare_failed"}) if broken in r.body else forward(r, box.url))
    groups = Runner(proxy.url, solve, retries=1).run(tasks[:3], 12)
    assert [group.status.completed_runs for group in groups] == [12, 0, 12]
    assert "prepare_failed" in groups[1].status.message


def test_servers_share_the_work_and_concurrency_caps_the_total(sandbox, tasks):
    boxes, together = [sandbox(4, step=True), sandbox(4, step=True)], threading.Barrier(6, timeout=20)
    runner = Runner([box.url for box in boxes], lambda state: (together.wait(), solve(state))[1], concurrency=6)
    assert [group.rewards for group in runner.run(tasks[:3], 6)] == [[1] * 6] * 3
    assert [box.peak_worlds_in_use for box in boxes] == [3, 3]
    assert [server["url"] for server in runner.provenance["servers"]] == [box.url for box in boxes]
    assert (runner.provenance["mode"], runner.provenance["reward_profile"]) == ("step", "rl")


@pytest.mark.parametrize(
    "field",
    [
        "reward_version",
        "reward_profile",
        "dataset.catalog_hash",
        "dataset.data_anchor",
        "capabilities.suite_fingerprint",
        "build.version",
    ],
)
def test_servers_that_are_not_comparable_are_refused(box, tampered, field):
    parent, _, key = field.rpartition(".")
    other = tampered(box, lambda request, body: body.get(parent, body).update({key: "other"}))
    with pytest.raises(GraphJinError, match=f"differ in {field}"):
        Runner([box.url, other.url], solve)


def test_servers_with_other_tasks_and_a_server_listed_twice_are_refused(sandbox):
    train, held_out = (sandbox(split="auto:0.8", side=side).url for side in ("train", "eval"))
    with pytest.raises(GraphJinError, match=r"differ in side.*tasks"):
        Runner([train, held_out])
    with pytest.raises(GraphJinError, match="listed twice"):
        Runner([train, train + "/"])


def test_a_dead_servers_attempts_move_and_it_is_used_again_when_it_returns(sandbox, tasks):
    steady, dying = sandbox(2, step=True), sandbox(2, step=True, latency=0.02)
    seen = []

    def play_until(condition):
        eventually(lambda: queue.get(0.01) or condition())

    with Runner([steady.url, dying.url], solve, on_episode=seen.append) as runner, runner.queue() as queue:
        queue.submit(tasks[0], 100_000)
        play_until(lambda: dying.worlds_in_use)
        dying.close()
        play_until(lambda: not runner.state()["servers"][1]["healthy"])
        revived = sandbox(2, step=True, listen=dying.url.removeprefix("http://"))
        play_until(lambda: revived.peak_worlds_in_use and any(episode.retried for episode in seen))
    assert {episode.reward for episode in seen} == {1}


def test_a_run_can_start_with_one_server_down(box, tasks):
    runner = Runner([unused_url(), box.url], solve)
    assert runner.run([tasks[0].slug], 6)[0].status.ok
    assert [server["healthy"] for server in runner.state()["servers"]] == [False, True]


def test_a_server_that_fails_fast_does_not_eat_the_retries(sandbox, tasks):
    options = {"step": True, "support_model": True}
    urls = [sandbox(2, latency=0.01, **options).url, sandbox(2, fault_rate=1, faults=["500"], **options).url]
    assert all(group.status.ok for group in Runner(urls, solve).run(tasks[:10], 4))


def test_a_restart_of_the_only_server_is_ridden_out(sandbox, tasks, clock):
    box = sandbox(step=True)
    runner = Runner(box.url, solve, retries=0, patience=10_000)
    box.close()
    result = in_background(lambda: runner.run(tasks[:4]))
    eventually(lambda: not runner.state()["servers"][0]["healthy"])
    sandbox(step=True, listen=box.url.removeprefix("http://"))
    clock.run_until(lambda: runner.state()["graded"] == 4)
    assert [group.rewards for group in result()] == [[1]] * 4


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize(("comes_back_changed", "cause"), [(False, "cannot reach"), (True, "differ in reward_version")])
def test_with_no_usable_server_the_run_stops_with_the_finished_groups(sandbox, peer, tasks, comes_back_changed, cause):
    box, changed = sandbox(1, step=True), []

    def respond(request):
        if changed:
            return {"workers": 1, "reward_version": "v8"} if request.path == "/health" else (502, b"")
        return forward(request, box.url)

    proxy = peer(respond)

    def policy(state):
        if state.episode_id == "step-6":
            changed.append(True) if comes_back_changed else proxy.close()
        return solve(state)

    with pytest.raises(RunAborted, match=cause) as raised:
        Runner(proxy.url, policy, retries=9).run(tasks, 2)
    assert [group.task for group in raised.value.groups] == tasks[:2]
    assert [group.rewards for group in raised.value.unfinished] == [[1, None]]


@pytest.mark.parametrize(("status", "most_calls"), [(401, 10), (503, 40)])
def test_a_hosted_provider_that_stays_broken_stops_the_run_soon(sandbox, peer, tasks, status, most_calls):
    provider = peer(lambda _: (status, {}))
    with pytest.raises(RunAborted, match=f"nothing can be graded.*{status}") as raised:
        Runner(sandbox(4, policy=provider.url).url).run(tasks[:100])
    assert len(provider.requests) <= most_calls
    assert not any(episode.graded for group in raised.value.groups for episode in group)


def test_episode_timeout_frees_the_world_of_a_policy_that_hangs(sandbox, tasks, hang, clock):
    box = sandbox(1, step=True)
    policy = lambda state: hang(state) if state.episode_id == "step-1" else solve(state)  # noqa: E731
    runner = Runner(box.url, policy, episode_timeout=40, suspect_reward=-1)
    result = in_background(lambda: runner.run(tasks[:1], 2))
    eventually(lambda: hang.calls)
    clock.pass_time(40.5)
    [group] = result()
    assert (group.rewards, group[0].graded, group[0].error.kind) == ([-1, 1], False, "episode_timeout")
    assert (group[0].retried, box.worlds_in_use) == ([], 0)


def test_episode_timeout_hangs_up_on_a_hosted_episode(sandbox, tasks, clock):
    box = sandbox(latency=1000)
    with Runner(box.url, episode_timeout=40, retries=0).queue() as work:
        work.submit(tasks[0])
        [episode] = clock.run_until(lambda: work.get(0), step=1)[1]
    assert episode.error.kind == "episode_timeout"
    eventually(lambda: box.worlds_in_use == 0)


def test_waiting_for_a_world_does_not_count_towards_the_timeout(sandbox, tasks, clock):
    box = sandbox(1, step=True)
    runner = Runner(box.url, solve, episode_timeout=40)
    with Pool(box.url).step(tasks[0]):
        result = in_background(lambda: runner.run(tasks[:1]))
        eventually(lambda: runner.state()["running"])
        clock.advance(100)
    assert result()[0].rewards == [1]


def test_max_turns_is_a_suspect_that_keeps_its_turns(box, tasks):
    [[episode]] = Runner(box.url, solve, max_turns=1).run(tasks[:1])
    assert (episode.reward, episode.error.kind, len(episode.turns)) == (0, "max_turns", 1)


def test_two_processes_share_a_server(sandbox, stack):
    box = sandbox(8, step=True, latency=0.02)
    code = f"""
from graphjin_env import Runner
from graphjin_env.sandbox import Solver
runner = Runner({box.url!r}, Solver(), concurrency=2)
print("ready", flush=True)
input()
print(sum(group.status.completed_runs for group in runner.run(runner.tasks()[:5], 4)))
"""
    ranks = [stack.enter_context(python("-c", code, stdin=-1)) for _ in range(2)]
    assert [rank.stdout.readline() for rank in ranks] == ["ready\n"] * 2
    for rank in ranks:
        print(file=rank.stdin, flush=True)
    assert [rank.communicate(timeout=30) for rank in ranks] == [("20\n", "")] * 2
    assert (box.peak_worlds_in_use, box.worlds_in_use) == (4, 0)


def test_state_and_close_from_another_thread(box, tasks, hang):
    runner = Runner(box.url, hang)
    result = in_background(lambda: runner.run(tasks[:5], 2))
    eventually(lambda: len(hang.calls) == 4)
    state = runner.state()
    assert [state[key] for key in ("queued", "running", "graded", "ungraded", "retries")] == [6, 4, 0, 0, 0]
    assert state["servers"] == [{"url": box.url, "healthy": True, "pool": 4, "in_use": 4}]
    runner.close()
    runner.close()
    assert (box.worlds_in_use, "closed" in str(result())) == (0, True)
    with pytest.raises(GraphJinError, match="closed"):
        runner.run(tasks[:1])


def test_a_world_that_is_granted_after_closing_goes_back(sandbox, tasks, tampered):
    box, granted, reply = sandbox(step=True), threading.Event(), threading.Event()

    def slow_reset(request, _):
        if request.path == "/step/reset":
            granted.set()
            reply.wait()

    proxy = tampered(box, slow_reset)
    runner = Runner(proxy.url, solve)
    result = in_background(lambda: runner.run(tasks[:1]))
    granted.wait()
    runner.close()
    assert (type(result()), box.worlds_in_use) == (RunAborted, 1)
    connection = proxy.sent("POST", "/step/reset")[0].connection
    assert select.select([connection], [], [], 0)[0] == []  # we did not hang up, or a real server would not reply
    reply.set()
    eventually(lambda: box.worlds_in_use == 0)


def test_a_blip_that_hits_every_episode_does_not_strand_the_pool(box, tasks, peer, clock):
    failed_deletes = []

    def respond(request):
        if request.path.startswith("/step") and request.path != "/step/reset" and len(failed_deletes) < 16:
            failed_deletes.extend([request] * (request.method == "DELETE"))
            return 502, b""
        return forward(request, box.url)

    with Runner(peer(respond).url, solve, retries=9, patience=10_000).queue() as work:
        work.submit(tasks[0], 4)
        assert clock.run_until(lambda: work.get(0))[1].rewards == [1] * 4
    clock.run_until(lambda: box.worlds_in_use == 0)


def test_each_run_looks_at_the_servers_again(sandbox, tasks):
    first, second = sandbox(), sandbox()
    runner = Runner([first.url, second.url])
    first.close()
    assert runner.tasks() == tasks
    second.close()
    sandbox(split="auto:0.8", listen=second.url.removeprefix("http://"))
    with pytest.raises(GraphJinError, match=r"not comparable.*side"):
        runner.run(tasks[:1])


def test_a_refusal_from_a_server_that_has_worked_is_a_fault(box, tasks, peer):
    proxy = peer(lambda r: (404, b"no backend") if b'"step-2"' in r.body else forward(r, box.url))
    [group] = Runner(proxy.url, solve, concurrency=1).run(tasks[:1], 2)
    assert (group.rewards, [fault.kind for fault in group[1].retried]) == ([1, 1], ["refused"])


def test_a_long_run_of_one_broken_task_stops(sandbox, tasks, monkeypatch):
    monkeypatch.setattr(worlds, "backoff", lambda _: 0)
    with pytest.raises(RunAborted, match="200 attempts in a row"):
        Runner(sandbox(fault_rate=1, faults=["500"]).url, retries=0).run(tasks[:1] * 1000)


def test_an_async_on_episode_is_awaited(box, tasks):
    seen = []

    async def on_episode(episode):
        seen.append(episode)

    assert asyncio.run(Runner(box.url, solve, on_episode=on_episode).run_async(tasks[:1])) == [seen]


@pytest.mark.parametrize("call", ["runner.run(tasks, 4)", "asyncio.run(runner.run_async(tasks, 4))"])
def test_one_ctrl_c_frees_every_world_and_ends_the_process(box, call):
    code = f"""
import asyncio, signal, time, graphjin_env
signal.signal(signal.SIGINT, signal.default_int_handler)
runner = graphjin_env.Runner({box.url!r}, lambda state: time.sleep(1000))
tasks = runner.tasks()
{call}
"""
    with python("-c", code) as process:
        eventually(lambda: box.worlds_in_use == 4)
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=20)[1].endswith("KeyboardInterrupt\n")


def test_a_queue_that_is_never_closed_frees_its_worlds_at_exit(box):
    code = f"""
import time, graphjin_env, graphjin_env.sandbox
solve = graphjin_env.sandbox.Solver()
runner = graphjin_env.Runner({box.url!r}, lambda s: solve(s) if s.episode_id == "step-4" else time.sleep(1000))
queue = runner.queue()
for task in runner.tasks():
    queue.submit(task)
queue.get()
"""
    with python("-c", code) as process:
        assert process.communicate(timeout=20) == ("", "")


def test_an_async_policy_runs_on_the_callers_loop_and_runs_share_the_cap(sandbox, tasks):
    box, loops = sandbox(8, step=True), set()

    async def policy(state):
        loops.add(asyncio.get_running_loop())
        await asyncio.sleep(0.002)
        return solve(state)

    async def main():
        runner = Runner(box.url, policy, concurrency=3)
        results = await asyncio.gather(runner.run_async(tasks[:2], 3), runner.run_async(tasks[2:4], 3))
        assert loops == {asyncio.get_running_loop()}
        return [group.task for groups in results for group in groups if group.status.ok]

    assert (asyncio.run(main()), box.peak_worlds_in_use) == (tasks[:4], 3)


def test_cancelling_the_coroutine_cancels_the_policy_and_frees_the_worlds(box, tasks):
    waiting = set()

    async def policy(state):
        waiting.add(state.episode_id)
        try:
            await asyncio.Event().wait()
        finally:
            waiting.remove(state.episode_id)

    async def main():
        run = asyncio.create_task(Runner(box.url, policy).run_async(tasks))
        await asyncio.to_thread(eventually, lambda: len(waiting) == 4)
        run.cancel()
        with pytest.raises(asyncio.CancelledError):
            await run
        assert (box.worlds_in_use, waiting) == (0, set())

    asyncio.run(main())


def test_training_rows_keep_the_policys_tokens_and_the_episodes_advantage(sandbox, tasks):
    box, solver = sandbox(step=True, fault_rate=0.3, faults=["outage"]), Solver(0.5)
    policy = lambda state: Completion(solver(state), prompt_token_ids=(1, 2), token_ids=[3], logprobs=[-0.25])  # noqa: E731
    [group] = Runner(box.url, policy, retries=0).run(tasks[:1], 12)
    graded = [episode for episode in group if episode.graded]
    mean = sum(episode.reward for episode in graded) / len(graded)
    rows = training_rows([group])
    assert 1 < len(graded) < 12
    assert [row["advantage"] for row in rows] == pytest.approx([episode.reward - mean for episode in graded])
    assert [row["messages"] for row in rows] == [episode.turns[0].messages for episode in graded]
    assert (rows[0]["prompt_token_ids"], rows[0]["token_ids"], rows[0]["logprobs"]) == ([1, 2], [3], [-0.25])
    assert len(training_rows([group], stage="all")) == 2 * len(rows)
    with pytest.raises(ValueError, match="stage must"):
        training_rows([group], stage="executer")


def test_a_thousand_episodes_with_faults_of_every_kind(sandbox, tasks):
    boxes = [sandbox(16, step=True, fault_rate=0.1, seed=seed) for seed in (1, 2)]

    def policy(state):
        """The responder's answer names its episode. On another turn, a completion would not parse or not pass."""
        reply = json.loads(solve(state))
        if state.stage == "responder":
            reply["answer"] += " " + state.episode_id.translate(str.maketrans("0123456789", "abcdefghij"))
        return json.dumps(reply)

    seen = []
    runner = Runner([box.url for box in boxes], policy, retries=6, on_episode=seen.append)
    groups = runner.run(tasks[:110], 10)
    episodes = [episode for group in groups for episode in group]
    assert Counter((e.task_id, e.repeat) for e in seen) == Counter(
        (t.task_id, n + 1) for t in tasks[:110] for n in range(10)
    )
    for episode in episodes:
        assert (episode.reward, [turn.stage for turn in episode.turns]) == (1, ["executor", "responder"])
        assert episode.answer == json.loads(episode.turns[-1].completion.text)["answer"]
    state = runner.state()
    assert set(state["retries_by_kind"]) == {"server_error", "episode_gone", "connection_lost", "environment_failure"}
    assert state["retries"] == sum(len(episode.retried) for episode in episodes)
    assert 80 < state["retries"] + state["ungraded"] < 160
    assert (state["graded"] + state["ungraded"], [box.worlds_in_use for box in boxes]) == (1100, [0, 0])


@pytest.mark.parametrize("mode", ["hosted", "step", "external"])
@pytest.mark.parametrize("chosen_by", ["runner", "runner on a pool", "pool"])
def test_the_reward_profile_reaches_the_server(sandbox, tasks, tampered, mode, chosen_by):
    proxy = tampered(sandbox(step=mode == "step", external=True), lambda *_: None)
    player = {"hosted": {}, "step": {"policy": solve}, "external": {"agent": lambda _: "no idea"}}[mode]
    if chosen_by == "pool":
        runner = Runner(Pool(proxy.url, reward_profile="benchmark"), **player)
    else:
        runner = Runner(proxy.url if chosen_by == "runner" else Pool(proxy.url), reward_profile="benchmark", **player)
    runner.run(tasks[:1])
    start = next(request for request in proxy.requests if request.method == "POST")
    assert (start.json.get("reward_profile"), runner.provenance["reward_profile"]) == ("benchmark", "benchmark")
    assert (runner.state()["graded"], runner.state()["ungraded"]) == (1, 0)


@pytest.mark.parametrize(
    ("health", "capacity"),
    [({"workers": 1}, 1), ({"capabilities": {"pool": 3}}, 3), ({"workers": 0}, 0), ({"workers": "2"}, 0)],
)
def test_the_pools_size_is_read_from_either_field(peer, health, capacity):
    with contextlib.nullcontext() if capacity else pytest.raises(GraphJinError, match="gives no pool size"):
        assert Runner(peer(lambda _: health).url).capacity == capacity


def test_a_server_that_comes_back_changed_costs_the_others_no_episode(sandbox, tasks, tampered):
    changed = []
    proxy = tampered(sandbox(1, step=True), lambda _, body: body.update(reward_version="v8") if changed else None)
    with Pool([proxy.url, sandbox(1, step=True).url]) as pool, pool.step(tasks[0]) as lost, pool.step(tasks[0]) as kept:
        changed.append(True)
        eventually(lambda: pool.capacity == 1)
        for session in lost, kept:
            with contextlib.suppress(GraphJinError):
                while not session.state.done:
                    session.send(solve(session.state))
    assert (lost.episode.reward, kept.episode.reward) == (None, 1)
