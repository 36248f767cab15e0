"""An episode that runs out of time is the model's only if everything else kept its pace."""

import itertools
import random
from collections import Counter

import pytest
from simulation import FOR_EVER, Simulation, solve
from support import chat, program

from graphjin_env import Environment, OpenAIPolicy, Pool, Runner, StepState
from graphjin_env.sandbox import Solver

LIMIT = 60


@pytest.fixture
def simulate(sandbox, peer, clock, stack):
    def start(worlds=4):
        simulation = Simulation(sandbox(worlds, step=True), peer, clock)
        stack.callback(simulation.close)
        return simulation

    return start


def rewards(episodes):
    return [episode.reward for episode in episodes]


def overload_warnings(caplog):
    return caplog.text.count("lower `concurrency`")


@pytest.mark.parametrize("slow", [[1], [1, 2, 3]], ids=["one", "most of the group"])
def test_a_sample_that_is_slow_while_others_are_answered_earns_0_and_is_not_drawn_again(simulate, tasks, slow):
    world = simulate()
    world.seconds = lambda state: FOR_EVER if state.repeat in slow else 2
    episodes = world.run(tasks[:3], 4, episode_timeout=LIMIT)
    assert rewards(episodes) == [int(repeat not in slow) for repeat in range(1, 5)] * 3
    assert world.state["retries"] == 0


def test_slow_calls_of_other_suspects_excuse_nothing(simulate, tasks):
    world = simulate()
    world.seconds = lambda state: 40 if state.repeat > 1 else 2
    assert rewards(world.run(tasks[:1], 4, episode_timeout=LIMIT)) == [1, 0, 0, 0]


def test_an_episode_that_ran_alone_gets_a_probe_as_its_witness(simulate, tasks):
    world = simulate(1)
    world.seconds = lambda state: FOR_EVER if state.task_id == tasks[0].task_id else 2
    assert rewards(world.run(tasks[:2], episode_timeout=LIMIT)) == [0, 1]
    assert world.state["probes"] == 1


def test_a_model_that_never_answers_in_time_earns_no_reward(simulate, tasks):
    world = simulate()
    world.seconds = lambda state: FOR_EVER
    assert rewards(world.run(tasks[:1], 4, episode_timeout=LIMIT, retries=0)) == [None] * 4


@pytest.mark.parametrize("worlds", [1, 4])
@pytest.mark.parametrize("seconds", [70, 120, 180])
@pytest.mark.parametrize("trouble", ["model frozen", "server frozen", "we stop"])
def test_a_standstill_is_waited_out_and_costs_no_retry(simulate, tasks, caplog, trouble, seconds, worlds):
    world = simulate(worlds)
    world.troubles = [(trouble, 11, 11 + seconds)]
    episodes = world.run(tasks[:4], worlds, episode_timeout=LIMIT, retries=0, patience=1000)
    assert set(rewards(episodes)) == {1}


def test_a_freeze_in_the_middle_of_a_long_episode_excuses_it(simulate, tasks):
    world = simulate()
    world.seconds = lambda state: 25 if (state.task_id, state.repeat) == (tasks[1].task_id, 1) else 2
    world.troubles = [("model frozen", 10, 45)]
    assert set(rewards(world.run(tasks[:8], 4, episode_timeout=LIMIT))) == {1}


def test_an_overloaded_model_gives_faults_and_one_warning(simulate, tasks, caplog):
    world = simulate()
    world.seconds = lambda state: 34 if state.repeat % 2 else 26
    episodes = world.run(tasks[:2], 4, episode_timeout=LIMIT, retries=0)
    assert rewards(episodes) == [None, 1] * 4
    assert overload_warnings(caplog) == 1


def test_a_probe_on_an_idle_model_is_no_witness_for_a_full_load(simulate, tasks, caplog):
    world = simulate(8)
    world.seconds = lambda state: 2 if state.repeat == 0 else 40
    assert rewards(world.run(tasks[:1], 8, episode_timeout=LIMIT, retries=0)) == [None] * 8
    assert overload_warnings(caplog) == 1


def breaking(_, body):
    if "score" in body:
        body["score"]["failure_category"] = "transport_error"


def test_a_healthy_server_is_no_witness_for_one_that_breaks_every_episode(sandbox, tampered, tasks):
    urls = [tampered(sandbox(2, step=True), breaking).url, sandbox(2, step=True).url]
    with Runner(urls, solve) as runner:
        assert {reward for group in runner.run(tasks[:4], 2) for reward in group.rewards} == {1}


def test_a_session_has_no_witness(box, tampered, tasks):
    with Pool(tampered(box, breaking).url) as pool, pool.step(tasks[0]) as session:
        while not session.state.done:
            session.send(solve(session.state))
    assert session.episode.reward is None


def test_nor_has_a_lone_hosted_episode(sandbox, tampered, tasks):
    assert Environment(tampered(sandbox(), breaking).url).run(tasks[0]).reward is None


@pytest.fixture
def ollama(peer):
    """A policy whose endpoint ends a reply as Ollama does when its backend dies, whenever `dies()` says so."""

    def start(dies):
        def respond(request):
            if dies():
                return chat("", finish_reason=None) | {"usage": {"prompt_tokens": 0, "completion_tokens": 0}}
            stage = "executor" if "javascriptCode" in str(request.json["response_format"]) else "responder"
            return chat(solve(StepState("", observation={"stage": stage, "messages": request.json["messages"]})))

        return OpenAIPolicy(peer(respond).url, "m")

    return start


@pytest.mark.parametrize(("dead_calls", "reward"), [({2}, 0), ({2, 3, 4}, 1)], ids=["one sample", "the backend"])
def test_an_unfinished_completion_is_the_models_only_if_the_endpoint_works(box, tasks, ollama, dead_calls, reward):
    calls = itertools.count()
    with Runner(box.url, ollama(lambda: next(calls) in dead_calls), concurrency=1) as runner:
        runner.run(tasks[:1])
        assert runner.run(tasks[1:2])[0].rewards == [reward]


TROUBLES = ["model down", "model frozen", "server down", "server frozen", "support model down", "we stop"]


@pytest.mark.parametrize("seed", range(3))
def test_every_reward_is_for_what_the_model_did_whatever_else_went_wrong(simulate, tasks, seed):
    rng, world, wrong = random.Random(seed), simulate(), Solver(1.0)
    plays = ["right"] * 6 + ["wrong", "wrong", "loops", "slow"]
    dealt = {(task.task_id, repeat): rng.choice(plays) for task in tasks[:30] for repeat in range(1, 5)}
    paces = {attempt: rng.randint(1, 6) for attempt in dealt}

    def seconds(state):
        attempt = state.task_id, state.repeat
        return FOR_EVER if dealt.get(attempt) == "slow" else paces.get(attempt, 3)

    def answer(state):
        play = dealt.get((state.task_id, state.repeat))
        return program("console.log(1)") if play == "loops" else wrong(state) if play == "wrong" else solve(state)

    world.seconds, world.answer, start = seconds, answer, 20
    for trouble in rng.sample(TROUBLES, len(TROUBLES)):
        world.troubles.append((trouble, start, end := start + rng.randint(75, 150)))
        start = end + 40

    def result(episode):
        if episode.graded:
            return "right" if episode.passed else "wrong"
        return {("max_turns", 0): "loops", ("episode_timeout", 0): "slow"}.get((episode.error.kind, episode.reward))

    episodes = world.run(tasks[:30], 4, episode_timeout=LIMIT, max_turns=3, retries=5, patience=1000)
    assert {(episode.task_id, episode.repeat): result(episode) for episode in episodes} == dealt
    assert world.time > world.troubles[-1][2]
    retried = Counter(fault.kind for episode in episodes for fault in episode.retried)
    assert retried.keys() >= {"episode_timeout", "policy_unavailable", "server_error", "environment_failure"}
