"""What a real cluster does to a run: signals, limits, forks, and servers that freeze or restart."""

import contextlib
import itertools
import json
import os
import select
import signal
import socket
import threading
import time

import pytest
from support import eventually, forward, in_background, python

from graphjin_env import EpisodeGone, GraphJinError, Pool, Runner, run_episode
from graphjin_env.sandbox import Solver
from graphjin_env.training import Collector

solve = Solver()
PRELUDE = """
import contextlib, json, logging, os, resource, signal, sys, threading, time
from graphjin_env import *
from graphjin_env.sandbox import Solver
logging.basicConfig(format="%(message)s")
solve = Solver()
"""
# A policy that holds its world until the client has warned, so that a limit is reached on any machine.
SOLVE_ONCE_WARNED = """
warned = threading.Event()
logging.getLogger().handlers[0].addFilter(lambda record: warned.set() or True)
def solve_once_warned(state):
    warned.wait()
    return solve(state)
"""


@pytest.fixture
def restart(sandbox):
    def restart(box, **options):
        box.close()
        time.sleep(0.05)  # a real server takes seconds to boot, and the client does not look for a restart at once
        return sandbox(listen=box.url.removeprefix("http://"), **options)

    return restart


@pytest.fixture
def freezable(stack, monkeypatch):
    """A sandbox in a process of its own, and a client that waits a moment for it instead of seconds."""
    monkeypatch.setattr("graphjin_env._core.transport.watch.LOOK_SECONDS", 0.5)

    def start(*flags):
        process = stack.enter_context(python("-m", "graphjin_env", "sandbox", "--listen", "127.0.0.1:0", *flags))
        process.url = process.stdout.readline().split()[-1]
        return process

    return start


def freeze(process):
    process.send_signal(signal.SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)  # its threads stop a moment after the signal


@pytest.mark.parametrize("second", [signal.SIGINT, signal.SIGTERM])
def test_a_second_signal_does_not_cut_the_clean_up_short(sandbox, second):
    box = sandbox(64, step=True)
    code = f"""
def signal_again_at_the_first_delete(event, arguments):
    if event == "socket.connect" and interrupted and once.acquire(blocking=False):
        os.kill(os.getpid(), {int(second)})
def interrupt(*arguments):
    interrupted.append(True)
    raise KeyboardInterrupt
interrupted, once = [], threading.Lock()
signal.signal(signal.SIGINT, interrupt)
sys.addaudithook(signal_again_at_the_first_delete)
sys.modules["graphjin_env._core.transport.http"]._MAX_IDLE_SECONDS = 0
runner = Runner({box.url!r}, lambda state: time.sleep(1000))
runner.run(runner.tasks())
"""
    with python("-c", PRELUDE + code) as process:
        eventually(lambda: box.worlds_in_use == 64)
        process.send_signal(signal.SIGINT)
        assert process.wait(20) == -second
    eventually(lambda: box.worlds_in_use == 0)


@pytest.mark.parametrize(("threads", "expected"), [(12, "200"), (1, "cannot start another thread")])
def test_a_cap_on_threads_means_fewer_worlds_or_a_clear_error(sandbox, threads, expected):
    box = sandbox(32, step=True, latency=0.01, fault_rate=0.05, faults=["500"])
    code = f"""
# From Python 3.13 a thread that has ended keeps its stack until it is collected, and a real cap would not count it.
import gc
signal.signal(signal.SIGALRM, lambda *_: gc.collect())
signal.setitimer(signal.ITIMER_REAL, 0.2, 0.2)
threading.stack_size(2**30)
resource.setrlimit(resource.RLIMIT_AS, ({threads} * 2**30 + 2**29,) * 2)
runner = Runner({box.url!r}, solve_once_warned, retries=9, episode_timeout=60)
try:
    print(sum(group.status.completed_runs for group in runner.run(runner.tasks()[:50], 4)))
except RunAborted as error:
    print(error)
signal.setitimer(signal.ITIMER_REAL, 0)
"""
    with python("-c", PRELUDE + SOLVE_ONCE_WARNED + code, env={"MALLOC_ARENA_MAX": "1"}) as process:
        out, err = process.communicate(timeout=60)
    assert (expected in out, err.count("worlds, because"), len(err.splitlines())) == (True, 1, 1), (out, err)
    assert box.worlds_in_use == 0


@pytest.mark.parametrize("opened_later", [0, 60])
def test_a_limit_on_descriptors_means_fewer_worlds_and_leaves_some_for_the_user(sandbox, opened_later):
    box = sandbox(200, step=True, latency=0.05)
    code = f"""
resource.setrlimit(resource.RLIMIT_NOFILE, (96, 96))
runner = Runner({box.url!r}, solve_once_warned, retries=0)
tasks, kept = runner.tasks()[:50], [os.open(os.devnull, 0) for _ in range({opened_later})]
groups = runner.run(tasks, 4)
more = [os.open(os.devnull, 0) for _ in range(0 if kept else 12)]
print(sum(group.status.completed_runs for group in groups), len(more))
"""
    with python("-c", PRELUDE + SOLVE_ONCE_WARNED + code) as process:
        out, err = process.communicate(timeout=60)
    assert (out, err.count("of 200 worlds"), "ulimit -n" in err) == (f"200 {0 if opened_later else 12}\n", 1, True), err
    assert (box.worlds_in_use, box.peak_worlds_in_use > 10) == (0, True)


@pytest.mark.parametrize(("mode", "timeout"), [("step", None), ("hosted", None), ("hosted", 1.0)])
def test_a_frozen_servers_attempts_are_faults_and_move_to_the_other(sandbox, freezable, tasks, mode, timeout):
    step = mode == "step"
    frozen = freezable("--latency", 1000, *["--step"] * step)
    runner = Runner([sandbox(step=step).url, frozen.url], solve if step else None, retries=0, episode_timeout=timeout)
    with runner, runner.queue() as work:
        freeze(frozen)
        work.submit(tasks[0], 12)
        _, group = work.get(30)
        assert (group.rewards, runner.state()["retries_by_kind"]) == ([1] * 12, {"unreachable": 2})
        assert [server["healthy"] for server in runner.state()["servers"]] == [True, False]


def test_a_session_on_a_frozen_server_raises(freezable, tasks):
    frozen = freezable("--step")
    with Pool(frozen.url) as pool, pool.step(tasks[0]) as session:
        freeze(frozen)
        with pytest.raises(GraphJinError, match="failed its check"):
            session.send(solve(session.state))
    assert session.episode.error.kind == "unreachable"


def test_a_timeout_after_the_server_stood_still_is_not_charged_to_the_policy(
    box, tasks, tampered, hang, monkeypatch, clock
):
    monkeypatch.setattr("graphjin_env._core.transport.watch._STALL_SECONDS", 0.1)
    proxy = tampered(box, lambda request, _: time.sleep(0.2) if hang.calls and request.path == "/health" else None)
    runner = Runner(proxy.url, lambda state: solve(state) if hang.calls else hang(state), episode_timeout=40, retries=0)
    with runner.queue() as work:
        work.submit(tasks[0])
        [episode] = clock.run_until(lambda: work.get(0), step=0.05)[1]
    assert episode.reward == 1
    assert "stood still" in episode.retried[0].message


def test_no_delete_follows_a_refused_connection(sandbox, tasks):
    box = sandbox(step=True)

    def policy(_):
        box.close()
        raise KeyError

    with pytest.raises(KeyError):
        run_episode(box.url, tasks[0], policy)
    with socket.create_server(("127.0.0.1", int(box.url.rpartition(":")[2]))) as listener:
        assert select.select([listener], [], [], 0.8)[0] == []


def test_episodes_that_began_after_a_restart_are_not_taken_for_lost(sandbox, restart, tasks, tampered, stack):
    box = sandbox(5, step=True)
    proxy = tampered(box, lambda _, body: body.get("capabilities", {}).pop("boot_ms", None) and None)
    pool = stack.enter_context(Pool(proxy.url))
    old = [stack.enter_context(pool.step(tasks[0])) for _ in range(3)]
    box = restart(box, pool=5, step=True)
    new = [in_background(pool.step(tasks[0]).__enter__) for _ in range(2)]
    new = [session() for session in new]
    with pytest.raises(EpisodeGone, match="restarted"):
        old[2].send("its id has not been given out again, but the ids have fallen")
    for session in new:
        with session:
            assert session.send(solve(session.state)).stage == "responder"
    assert box.worlds_in_use == 0


def test_a_restart_shows_when_the_very_last_id_comes_again(sandbox, restart, tasks, tampered):
    box = sandbox(4, step=True, external=True)
    proxy = tampered(box, lambda _, body: body.get("capabilities", {}).pop("boot_ms", None) and None)
    with Pool(proxy.url) as pool, pool.lease(tasks[0]) as old:
        with pool.step(tasks[0]):
            pass
        restart(box, pool=4, step=True, external=True)
        with pool.step(tasks[0]), Pool(box.url) as other, other.lease(tasks[0]), pytest.raises(EpisodeGone):
            old.submit("this would end the other client's episode, which has the same id")


def test_a_proxy_that_was_down_is_no_restart_so_every_world_goes_back(sandbox, peer, tasks, hang):
    box, calls = sandbox(4, step=True), itertools.count()
    proxy = peer(lambda request: forward(request, box.url))
    with Runner(proxy.url, lambda s: hang(s) if next(calls) < 4 else solve(s), retries=0) as runner:
        result = in_background(lambda: runner.run(tasks[:8]))
        eventually(lambda: len(hang.calls) == 4)
        proxy.close()
        eventually(lambda: not runner.state()["running"])
        peer(lambda request: forward(request, box.url), port=proxy.port)
        assert [group.rewards for group in result()] == [[1]] * 8
    assert box.worlds_in_use == 0


def test_a_server_that_freezes_for_a_while_costs_no_episode(freezable, tasks, monkeypatch):
    monkeypatch.setattr("graphjin_env._core.transport.watch.LOOK_SECONDS", 60)
    server, calls = freezable("--step", "--pool", 4), itertools.count()

    def policy(state):
        if next(calls) == 8:
            freeze(server)
            threading.Timer(3.5, server.send_signal, [signal.SIGCONT]).start()
        return solve(state)

    with Runner(server.url, policy, retries=0, episode_timeout=2) as runner:
        assert [group.rewards for group in runner.run(tasks[:4], 4)] == [[1] * 4] * 4


def test_a_fork_leaves_the_parents_queue_alone_and_the_child_can_run(sandbox):
    box = sandbox(8, step=True, latency=0.2)
    code = f"""
runner = Runner({box.url!r}, solve, concurrency=4)
tasks = runner.tasks()
queue = runner.queue()
for task in tasks[:12]:
    queue.submit(task)
queue.get()
if not (child := os.fork()):
    try:
        queue.get()
    except RunAborted as error:
        print(error)
    print(runner.run(tasks[:1], 4)[0].rewards)
    sys.exit()
os.waitpid(child, 0)
print(sum(group.rewards[0] for _, group in iter(queue.get, None)), runner.state()["retries"])
"""
    with python("-W", "ignore::DeprecationWarning", "-c", PRELUDE + code) as process:
        out, err = process.communicate(timeout=30)
    refusal, *rest = out.splitlines()
    assert ("parent process" in refusal, rest, err, box.worlds_in_use) == (True, [str([1.0] * 4), "11.0 0"], "", 0)


def test_a_forked_child_can_play_an_episode_after_its_parent_has(box):
    code = f"""
steps = StepEnvironment({box.url!r})
task = steps.tasks()[0]
run_episode(steps, task, solve)
if not os.fork():
    signal.alarm(20)
    print(run_episode(steps, task, solve).reward, flush=True)
    os._exit(0)
os.wait()
"""
    with python("-W", "ignore::DeprecationWarning", "-c", PRELUDE + code) as process:
        assert process.communicate(timeout=60) == ("1.0\n", "")


def test_episodes_played_in_turn_do_not_leave_a_thread_each(box):
    code = f"""
steps = StepEnvironment({box.url!r})
task = steps.tasks()[0]
for _ in range(50):
    run_episode(steps, task, solve)
print(threading.active_count())
"""
    with python("-c", PRELUDE + code) as process:
        assert int(process.communicate(timeout=60)[0]) < 10


def test_a_waiter_without_a_descriptor_pauses_between_its_tries(box):
    code = f"""
import graphjin_env._core.transport.http as http, socket
http._MAX_IDLE_SECONDS = 0
pool, tries = Pool({box.url!r}), []
task = pool.tasks()[0]
connect = socket.create_connection
socket.create_connection = lambda *arguments: tries.append(1) or connect(*arguments)
resource.setrlimit(resource.RLIMIT_NOFILE, (3, 64))
threading.Timer(0.3, resource.setrlimit, (resource.RLIMIT_NOFILE, (64, 64))).start()
with pool.step(task) as session:
    print(session.state.stage, len(tries))
"""
    with python("-c", PRELUDE + code) as process:
        out, err = process.communicate(timeout=30)
    stage, tries = out.split()
    assert (stage, 1 < int(tries) < 30, "ulimit -n" in err) == ("executor", True, True), (out, err)


def test_a_pool_grows_back_once_a_shortage_has_passed(sandbox):
    box = sandbox(8, step=True, latency=0.05)
    code = f"""
from graphjin_env._core.concurrency import loop
resource.setrlimit(resource.RLIMIT_NOFILE, (96, 96))
runner, kept = Runner({box.url!r}, solve), []
tasks = runner.tasks()[:4]
with runner.queue() as work:
    with contextlib.suppress(OSError):
        while True:
            kept.append(os.open(os.devnull, 0))
    work.submit(tasks[0], 8)
    while runner.capacity == 8:
        time.sleep(0.001)
    list(map(os.close, kept))
    work.get()
print(runner.capacity < 8)
loop.clock = lambda: time.monotonic() + 300
while runner.state() and runner.capacity < 8:
    time.sleep(0.001)
"""
    with python("-c", PRELUDE + code) as process:
        assert process.communicate(timeout=30)[0] == "True\n"


def test_children_that_are_forked_beside_busy_threads_can_run(sandbox):
    box = sandbox(16, step=True)
    code = f"""
async def policy(state):
    return solve(state)
runner = Runner({box.url!r}, policy, concurrency=4)
tasks = runner.tasks()
sys.setswitchinterval(1e-5)
threading.Thread(target=lambda: runner.run(tasks[:1], 100_000), daemon=True).start()
while not runner.state()["graded"]:
    time.sleep(0.001)
for _ in range(10):
    if not (child := os.fork()):
        signal.alarm(20)
        os._exit(runner.run(tasks[:1], 2)[0].rewards != [1, 1])
    print(os.waitpid(child, 0)[1], end="")
print("", runner.state()["retries"], flush=True)
os._exit(0)
"""
    with python("-W", "ignore::DeprecationWarning", "-c", PRELUDE + code) as process:
        assert process.communicate(timeout=60) == ("0000000000 0\n", "")


@pytest.mark.parametrize(
    ("child_does", "parent_does", "locked"),
    [("pass", "os.kill(os.getpid(), 9)", False), ("collector.close()", "input()", True)],
)
def test_a_child_neither_keeps_nor_frees_its_parents_log(box, tasks, tmp_path, child_does, parent_does, locked):
    code = f"""
from graphjin_env.training import Collector
runner = Runner({box.url!r}, solve)
collector = Collector(runner, runner.tasks()[:2], n=1, groups=1, log={str(tmp_path / "log")!r})
next(collector)
if not os.fork():
    {child_does}
    print(json.dumps(collector.state_dict()), flush=True)
    sys.stdin.read()
    os._exit(0)
{parent_does}
"""
    with python("-W", "ignore::DeprecationWarning", "-c", PRELUDE + code, stdin=-1) as process:
        state = json.loads(process.stdout.readline())
        assert locked or process.wait(20) == -9
        with Collector(Runner(box.url, solve), tasks[:2], n=1, groups=1, log=tmp_path / "log") as resumed:
            resumed.load_state_dict(state)
            with pytest.raises(GraphJinError, match="another process") if locked else contextlib.nullcontext():
                assert next(resumed).step == 1
