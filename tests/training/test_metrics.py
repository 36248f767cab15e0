"""Where a batch's time went. Time passes only where a test moves the clock."""

import itertools

import pytest
from support import chat, eventually, forward, program, tool_calls

from graphjin_env import OpenAIPolicy, Runner, chat_agent
from graphjin_env.sandbox import Solver
from graphjin_env.training import metrics

solve = Solver()


def shares(groups):
    return [metrics(groups)[f"time/{name}"] for name in ("model", "server", "trainer")]


@pytest.mark.parametrize(("model", "server"), [(3, 1), (1, 3)])
def test_a_slow_model_and_a_slow_server_are_told_apart(box, tampered, tasks, clock, model, server):
    proxy = tampered(box, lambda request, _: clock.advance(server) if request.path == "/step" else None)
    groups = Runner(proxy.url, lambda state: clock.advance(model) or solve(state)).run(tasks[:1])
    assert shares(groups) == [model / 4, server / 4, 0]


def test_a_tool_call_is_the_servers_time(box, peer, tasks, clock):
    replies = iter([tool_calls(("query_catalog", "{}")), chat("8")])
    model = peer(lambda _: clock.advance(0.5) or next(replies))
    proxy = peer(lambda request: (b"tools/call" in request.body and clock.advance(3), forward(request, box.url))[1])
    assert shares(Runner(proxy.url, agent=chat_agent(OpenAIPolicy(model.url, "m"))).run(tasks[:1])) == [0.25, 0.75, 0]


def test_a_pause_is_the_trainers_time_once_the_server_has_answered(box, tampered, tasks, clock):
    def pause_during_the_first_step(request, body):
        if request.path == "/step" and not body["done"]:
            work.pause()
            clock.advance(1)

    runner = Runner(tampered(box, pause_during_the_first_step).url, solve)
    with runner.queue() as work:
        work.submit(tasks[0])
        eventually(lambda: [one["waiting_for"] for one in runner.state()["episodes"]] == ["trainer"])
        clock.advance(3)
        work.resume()
        assert shares([work.get()[1]]) == [0, 0.25, 0.75]


def test_rate_limits_are_counted_in_an_attempt_that_is_replaced_too(box, peer, tasks):
    replies = itertools.chain([(429, {}), (500, {}), (500, {}), (429, {})], itertools.repeat(chat(program(""))))
    groups = Runner(box.url, OpenAIPolicy(peer(lambda _: next(replies)).url, "m", retries=1)).run(tasks[:1])
    assert metrics(groups)["rate_limits"] == 2
