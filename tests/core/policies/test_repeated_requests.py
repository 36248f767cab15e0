"""A policy that asks its model again after a fault favours short samples, so each time is counted."""

import dataclasses
import itertools
import json
import pickle

import pytest
from support import HANG_UP, chat, forward

from graphjin_env import Episode, OpenAIPolicy, PolicyError, Pool, Runner, StepState, batched, by_stage, chat_agent
from graphjin_env._core.policies import chat_endpoint
from graphjin_env._core.scheduling import queue
from graphjin_env.evaluation import measure
from graphjin_env.sandbox import PolicyServer
from graphjin_env.training import metrics

STATE = StepState("step-1", observation={"messages": [{"role": "user", "content": "hi"}]})
TIMED_OUT = 504, {"error": "upstream timed out"}


@pytest.fixture(autouse=True)
def no_backoff(monkeypatch):
    monkeypatch.setattr(chat_endpoint, "backoff", lambda _: 0)


@pytest.fixture
def flaky(peer, stack):
    """A policy whose endpoint solves each task, but gives `fault` to the first of every `period` requests."""
    model = stack.enter_context(PolicyServer())

    def start(fault=TIMED_OUT, period=2, answer=None):
        count = itertools.count()
        server = peer(lambda request: fault if next(count) % period == 0 else answer or forward(request, model.url))
        return OpenAIPolicy(server.url, "policy")

    return start


def in_a_coroutine(policy):
    async def wrapper(state):
        return dataclasses.replace(policy(state), reasoning="mine")

    return wrapper


WRAPPERS = {
    "bare": lambda policy: policy,
    "by_stage": lambda policy: by_stage(policy, executor=policy),
    "batched": lambda policy: batched(lambda states: list(map(policy, states))),
    "async": in_a_coroutine,
    "pickled": lambda policy: lambda state: pickle.loads(pickle.dumps(policy(state))),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("fault", [TIMED_OUT, HANG_UP], ids=["504", "hang_up"])
def test_each_request_that_is_repeated_is_counted_but_is_no_new_episode(box, tasks, flaky, wrapper, fault):
    with Runner(box.url, WRAPPERS[wrapper](flaky(fault)), concurrency=1) as runner:
        groups = runner.run(tasks[:1], 2)
        assert runner.state()["retries"] == 0
    assert groups[0].rewards == [1, 1]
    assert metrics(groups)["retried/policy_unavailable"] == metrics(groups)["turns"]


def test_a_request_that_times_out_is_counted(peer):
    server = peer(lambda request: chat("ok") if server.requests[1:] else request.connection.recv(1))
    completion = OpenAIPolicy(server.url, "m", timeout=0.5, retries=20)(STATE)
    assert [cause for cause, _ in completion.asked_again] == ["fault"] * (len(server.requests) - 1)


def test_a_summary_counts_them_for_a_chat_agent_too(box, tasks, flaky):
    runner = Runner(box.url, agent=chat_agent(flaky(answer=chat("37"))), concurrency=1)
    assert measure(runner, tasks=tasks[:1], repeats=3).summary.retried == {"policy_unavailable": 3}


def test_a_session_counts_them_and_its_record_holds_each_once(box, tasks, flaky):
    policy = flaky()
    with Pool(box.url) as pool, pool.step(tasks[0]) as session:
        while not session.state.done:
            session.send(policy(session.state))
    episode = session.episode
    assert [fault.kind for fault in episode.retried] == ["policy_unavailable"] * len(episode.turns)
    assert json.dumps(episode.to_json()).count("upstream timed out") == len(episode.turns)
    assert Episode.from_json(episode.to_json()) == episode
    assert [turn.completion.asked_again for turn in episode.turns] == [()] * len(episode.turns)


def test_they_do_not_change_a_completions_equality(flaky):
    policy = flaky(period=3)
    after_a_fault, at_once = policy(STATE), policy(STATE)
    assert len(after_a_fault.asked_again) == 1
    assert after_a_fault == at_once


@pytest.mark.parametrize("as_agent", [False, True])
def test_those_before_an_error_are_counted_across_episodes(box, tasks, peer, as_agent):
    replies = [TIMED_OUT] * 5 + [(400, {"error": "prompt is too long"})]
    policy = OpenAIPolicy(peer(lambda _: replies.pop(0)).url, "m", retries=3)
    with Runner(box.url, **{"agent": chat_agent(policy)} if as_agent else {"policy": policy}) as runner:
        [[episode]] = runner.run(tasks[:1])
        assert runner.state()["retries"] == 1
    assert episode.error.kind == "context_overflow"
    assert len(episode.retried) == 5


def test_an_error_carries_them_to_another_process(peer):
    with pytest.raises(PolicyError) as raised:
        OpenAIPolicy(peer(lambda _: TIMED_OUT).url, "m", retries=2)(STATE)
    assert len(pickle.loads(pickle.dumps(raised.value)).asked_again) == 2


def test_those_of_an_error_that_fails_a_whole_batch_count_once(box, tasks, peer, monkeypatch):
    monkeypatch.setattr(queue, "linger_after", lambda _: 1000)
    policy = OpenAIPolicy(peer(lambda _: TIMED_OUT).url, "m", retries=2)
    groups = Runner(box.url, WRAPPERS["batched"](policy), retries=0).run(tasks[:1], 3)
    assert metrics(groups)["retried"] == 2


def test_a_rate_limit_is_carried_but_is_no_retry(box, tasks, flaky):
    policy = flaky((429, {}))
    assert [cause for cause, _ in policy(STATE).asked_again] == ["rate_limit"]
    [[episode]] = Runner(box.url, policy).run(tasks[:1])
    assert episode.retried == []


@pytest.mark.parametrize(("fault", "period", "warnings"), [(TIMED_OUT, 2, 1), (TIMED_OUT, 10, 0), ((429, {}), 5, 0)])
def test_a_large_share_gets_one_warning(flaky, caplog, fault, period, warnings):
    policy = flaky(fault, period, answer=chat("ok"))
    for _ in range(60):
        policy(STATE)
    assert ["favours short samples" in message for message in caplog.messages] == [True] * warnings
