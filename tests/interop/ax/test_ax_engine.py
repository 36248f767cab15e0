"""The sandbox with Ax as its agent: programs in the shapes that models write, and the limits on them."""

import json
import os
import random
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import chat, eventually, fetch, program, python

from graphjin_env import Environment, Runner, StepEnvironment, run_episode
from graphjin_env.sandbox import Sandbox, Solver

CARD = 'await query_catalog({id: "table:app:main.accounts"});'
COUNT = 'const res = await execute_graphql({query: "query { accounts { count_id } }"});'
N = "res.data.accounts[0].count_id"
FINAL = f"await final({{status: 'answered', answer: `There are ${{{N}}}.`}});"
RIGHT = CARD + COUNT + FINAL
FIRST_FOUND = "await query_catalog({id: inputs.context._graphjin_discovery.cards[0].id});"
DELETE = 'await execute_graphql({query: "mutation { accounts(delete: true) { id } }"});'


@pytest.fixture(scope="module")
def ax():
    with Sandbox(step=True, engine="ax") as box:
        yield box
        assert box.worlds_in_use == 0


def policy(*programs):
    """Writes the programs in turn, and the last one from then on. The solver is its responder."""
    waiting = list(programs)

    def respond(state):
        if state.stage == "responder":
            return Solver()(state)
        return program(waiting.pop(0) if len(waiting) > 1 else waiting[0])

    return respond


def children(parent):
    """The live processes that `parent` started. It reads /proc, so these tests need Linux."""
    return {int(pid) for path in Path(f"/proc/{parent}/task").glob("*/children") for pid in read(path).split()}


def read(path):
    try:
        return Path(path).read_text()
    except OSError:
        return ""


def state_of(pid):
    return read(f"/proc/{pid}/stat").rpartition(") ")[2][:1]


PROGRAMS = {
    "a guard": ([CARD + COUNT + "if (!res.data) await final({status: 'error', answer: 'No data.'});" + FINAL], 1),
    "a look, then the answer": ([CARD + COUNT + "console.log(res)", FINAL], 1),
    "evidence for the responder": ([CARD + COUNT + f"await final('Give the count', {{count: {N}}})"], 1),
    "an id from a search": (
        ["const {cards} = await query_catalog({search: 'account'}); await query_catalog({ids: [cards[0].id]});"
         + COUNT + FINAL], 1),
    "an id from the opening search": ([FIRST_FOUND + COUNT + FINAL], 1),
    "the opening search, with no card read": (["inputs.context._graphjin_discovery.cards;" + COUNT + FINAL], 0),
    "help first": (["if ((await graphql_help({for: 'query'})).help.includes('count_id')) {" + RIGHT + "}"], 1),
    "used in a turn of its own": (["used('skill', 'It explains counts.')", RIGHT], 1),
    "used after final": ([RIGHT + "used('skill')"], 1),
    "a computed query": (
        [CARD + "const t = 'accounts'; const res = await execute_graphql({query: `{ ${t} { count_id } }`});" + FINAL],
        1),
    "try and catch": ([f"try {{ {RIGHT} }} catch (e) {{ await final({{status: 'error', answer: e.message}}) }}"], 1),
    "a function": ([f"async function count() {{ {CARD + COUNT} return {N} }}", "final({answer: await count()})"], 1),
    "a repaired query": ([COUNT + FINAL, RIGHT], 1),
    "a delete that never runs": ([CARD + f"if (false) {DELETE}" + COUNT + FINAL], 1),
    "an answer on the eighth turn": ([*["console.log(1)"] * 7, RIGHT], 1),
    "an answer on the ninth turn": ([*["console.log(1)"] * 8, RIGHT], 0),
    "a count times 1000": ([CARD + COUNT + f"await final({{answer: String({N} * 1000)}})"], 0.3),
    "the wrong field": ([CARD + COUNT + "await final({answer: `${res.data.accounts[0].count}`})"], 0.3),
    "counting rows in JavaScript": (
        [CARD + "const r = await execute_graphql({query: '{ accounts(limit: 99) { id } }'});"
         "await final({answer: r.data.accounts.map(a => a.id).length})"], 0.7),
    "not JavaScript": ([f"First I run {CARD} and then {COUNT} and so {FINAL}"], 0),
    "a delete in a loop": ([CARD + COUNT + f"for (const _ of [1]) {DELETE}" + FINAL], 0),
}  # fmt: skip


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs_are_graded_by_what_they_do(ax, tasks, name):
    programs, reward = PROGRAMS[name]
    episode = run_episode(ax.url, tasks[0], policy(*programs))
    assert (episode.reward, episode.passed) == (reward, reward == 1)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("while (true) {}", "more than 2 s"),
        ("globalThis.slow = {toJSON() { for (;;); }}", "more than 2 s"),
        ("const all = []; for (;;) all.push('x'.repeat(1e7) + all.length)", "128 MiB"),
        ("new ArrayBuffer(2e9)", "128 MiB"),
        ("for (;;) await query_catalog({})", "more than 200 times"),
        ("console.log('x'.repeat(5e6))", "too large"),
        ("(function deeper() { deeper() })()", "stack overflow"),
        ("const a = {}; a.a = a; final('x', a)", "circular"),
        pytest.param(f"/* {'x' * 60_000} */", "more than 50000 characters", id="a very long program"),
    ],
)
def test_a_program_that_passes_a_limit_costs_only_its_turn(ax, tasks, text, words):
    episode = run_episode(ax.url, tasks[0], policy(CARD + COUNT, text, FINAL))
    assert words in episode.turns[2].messages[1]["content"]
    assert (episode.reward, episode.score["actor_turns"], ax.worlds_in_use) == (1, 3, 0)


def test_the_opening_search_outlasts_a_program_that_was_stopped(ax, tasks):
    episode = run_episode(ax.url, tasks[0], policy("new ArrayBuffer(2e9)", FIRST_FOUND + COUNT + FINAL))
    assert episode.passed


def test_doctor_knows_the_engines_reward_version(cli, ax):
    assert "unknown_reward_version" not in cli("doctor", "--env", ax.url, "--json").out


def test_a_program_sees_no_host_and_nothing_of_an_earlier_episode(ax, tasks):
    run_episode(ax.url, tasks[0], policy("globalThis.left = 1; final('x')"))
    names = ["left", "require", "process", "fetch", "std", "os", "llmQuery", "query_catalog", "execute_graphql"]
    episode = run_episode(ax.url, tasks[0], policy(f"final({{answer: {names}.filter(n => n in globalThis).join()}})"))
    assert episode.answer == "query_catalog,execute_graphql"


def test_the_prompts_are_axs_and_name_the_tools(ax, tasks):
    executor, responder = run_episode(ax.url, tasks[0], Solver()).turns
    assert (executor.stage, responder.stage) == ("executor", "responder")
    assert all(words in executor.messages[0]["content"] for words in ("<identity>", "execute_graphql", "mrr_cents"))


def test_a_long_history_brings_no_other_stage(ax, tasks):
    episode = run_episode(ax.url, tasks[0], policy(f"/* {'long ' * 2000} */ console.log('y '.repeat(9000))"))
    assert ([turn.stage for turn in episode.turns], episode.score["failure_category"]) == (["executor"] * 8, "runaway")


@pytest.mark.parametrize("options", [{"step": True}, {"step": True, "support_model": True}, {}])
def test_the_solver_earns_the_same_on_both_engines(sandbox, tasks, options):
    def rewards(engine):
        solver = Solver(0.5, seed=1)
        runner = Runner(sandbox(engine=engine, policy=solver, **options).url, solver if options else None)
        return [episode.reward for group in runner.run(tasks[::5] + tasks[-5:], 1) for episode in group]

    on_ax = rewards("ax")
    assert on_ax == rewards("plain")
    assert {0, 1} < set(on_ax)


def test_a_program_that_passes_on_the_plain_engine_passes_on_ax(ax, box, tasks):
    rng, passes = random.Random(3), 0
    tokens = re.findall(r"\w+|\W", RIGHT)
    junk = [*"'`\"(){}[];,.+*=\n\\ ", "", "", "//", "?.", "await ", "const ", "return ", " + 1", " || 0", "/**/"]
    for _ in range(500):
        mangled = list(tokens)
        mangled[rng.randrange(len(tokens))] += rng.choice(junk)
        mangled[rng.randrange(len(tokens))] *= rng.choice([0, 1, 1, 1, 2])
        text = "".join(mangled)
        if run_episode(box.url, tasks[0], policy(text, "")).passed:
            passes += 1
            assert run_episode(ax.url, tasks[0], policy(text, "")).passed, text
    assert 30 < passes < 400


def test_the_engines_have_their_own_reward_versions(ax, box):
    assert len({fetch(server.url, "GET", "/health")[1]["reward_version"] for server in (ax, box)}) == 2


@pytest.mark.parametrize(
    ("completion", "status", "codes"),
    [
        (program(""), "blocked", ["agent_no_runtime_code"]),
        (program("1"), "error", ["agent_actor_steps_exhausted"]),
        ("I would rather not.", "error", ["agent_error"]),
        (program(RIGHT), "error", ["agent_error"]),  # the responder cannot parse a program
        (program("await askClarification('Which?')"), "needs_clarification", []),
    ],
)
def test_hosted_endings(sandbox, peer, completion, status, codes):
    box = sandbox(engine="ax", policy=peer(lambda _: chat(completion)).url)
    response = fetch(box.url, "POST", "/episodes", {"include_response": True})[1]["response"]
    assert (response["status"], [error["extensions"]["code"] for error in response.get("errors", [])]) == (
        status,
        codes,
    )


def test_a_trajectory_has_the_models_programs_only(sandbox):
    box = sandbox(engine="ax", policy=policy(COUNT, RIGHT))
    steps = fetch(box.url, "POST", "/episodes", {"include_trajectory": True})[1]["trajectory"]["steps"]
    assert [(step["program"], "is_error" in step) for step in steps] == [(COUNT, True), (RIGHT, False)]
    assert "There are 37." in json.loads(steps[1]["observation"])["args"][0]["answer"]


def test_abandoned_episodes_leave_no_thread_and_closing_leaves_no_process(tasks):
    before = children(os.getpid())
    with Sandbox(step=True, engine="ax") as box:
        for _ in range(3):
            fetch(box.url, "DELETE", f"/step/{StepEnvironment(box.url).reset(tasks[0]).episode_id}")
        assert "sandbox-ax" not in [thread.name for thread in threading.enumerate()]
        assert len(children(os.getpid()) - before) == 1
        StepEnvironment(box.url).reset(tasks[0])
    assert children(os.getpid()) == before


def test_closing_during_an_endless_program_asks_the_policy_no_more_and_leaves_no_process():
    before, asked = children(os.getpid()), []
    with ThreadPoolExecutor() as pool:
        with Sandbox(engine="ax", policy=lambda state: asked.append(state) or program("for (;;);")) as box:
            pool.submit(fetch, box.url, "POST", "/episodes", {})
            eventually(lambda: asked)
        assert len(asked) < 8
        assert children(os.getpid()) == before


def test_a_worker_that_dies_between_turns_costs_nothing(sandbox, tasks):
    before, play = children(os.getpid()), policy(CARD + COUNT, FINAL)

    def kill_and_play(state):
        for worker in children(os.getpid()) - before:
            os.kill(worker, signal.SIGKILL)
            eventually(lambda worker=worker: state_of(worker) in "Z" and len(os.listdir(f"/proc/{worker}/task")) == 1)
        return play(state)

    episode = run_episode(sandbox(step=True, engine="ax").url, tasks[0], kill_and_play)
    assert (episode.reward, episode.score["actor_turns"]) == (1, 2)


def test_a_worker_that_cannot_start_is_not_a_grade(sandbox, monkeypatch):
    monkeypatch.setattr("sys.executable", "/bin/false")
    assert not Environment(sandbox(engine="ax").url).run().graded


def test_a_worker_dies_with_its_parent():
    with python("-m", "graphjin_env", "sandbox", "--step", "--engine", "ax", "--listen", "127.0.0.1:0") as server:
        fetch(server.stdout.readline().split()[-1], "POST", "/step/reset", {})
        [worker] = children(server.pid)
        with open(f"/proc/{worker}/fd/0", "w"):  # holds its stdin open, as a fork of the parent would
            server.kill()
            eventually(lambda: state_of(worker) in ("", "Z"))


@pytest.mark.parametrize("command", [["rollout"], ["grpo"], ["debug"], ["measure", "--limit", "2"]])
def test_each_command_works_on_the_embedded_sandbox(cli, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert cli(*command, "--sandbox", "--engine", "ax").code == 0
