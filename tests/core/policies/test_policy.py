import array
import asyncio
import pickle
import threading
import time

import pytest
from support import chat, eventually, unused_url

from graphjin_env import (
    Completion,
    OpenAIPolicy,
    PolicyError,
    RunAborted,
    Runner,
    StepEnvironment,
    StepState,
    batched,
    by_stage,
    group_rollout,
    run_episode,
)
from graphjin_env._core.scheduling import queue
from graphjin_env.sandbox import PolicyServer, Solver

solve = Solver()
SCHEMA = {"name": "output", "strict": True, "schema": {"type": "object"}}
MESSAGES = [{"role": "user", "content": "hi"}]
STATE = StepState(
    "step-1", observation={"messages": MESSAGES, "response_format": {"type": "json_schema", "schema": SCHEMA}}
)


class Batches(list):
    """A batch function that records each call's thread and stages."""

    __hash__ = None

    def __call__(self, states):
        self.append((threading.current_thread(), [state.stage for state in states]))
        return [solve(state) for state in states]


@pytest.fixture
def lingering(monkeypatch):
    """Wait so long for a fuller batch that a slow machine cannot split one, and waiting in vain would hang."""
    monkeypatch.setattr(queue, "linger_after", lambda _: 1000)


@pytest.mark.usefixtures("lingering")
@pytest.mark.parametrize(("n", "max_size", "sizes"), [(8, None, [4] * 4), (3, None, [3] * 2), (2, 1, [1] * 4)])
def test_a_batch_holds_every_waiting_prompt_and_runs_on_the_calling_thread(box, tasks, n, max_size, sizes):
    calls = Batches()
    assert group_rollout(box.url, tasks[0], n, batched(calls, max_size)).rewards == [1] * n
    assert [(thread, len(stages)) for thread, stages in calls] == [(threading.current_thread(), size) for size in sizes]


def test_a_batch_does_not_wait_for_an_episode_that_has_no_world(sandbox, tasks):
    box = sandbox(2, step=True)
    StepEnvironment(box.url).reset(tasks[0])
    assert Runner(box.url, batched(Batches())).run(tasks[:1], 2)[0].rewards == [1, 1]


def test_by_stage_routes_and_a_batched_policy_keeps_its_thread(box, tasks):
    calls, others = Batches(), set()
    policy = by_stage(lambda state: others.add(state.stage) or solve(state), executor=batched(calls))
    assert Runner(box.url, policy).run(tasks[:1], 4)[0].rewards == [1] * 4
    assert {(thread, *set(stages)) for thread, stages in calls} == {(threading.current_thread(), "executor")}
    assert others == {"responder"}
    assert run_episode(box.url, tasks[0], policy).passed
    with pytest.raises(ValueError, match="block the event loop"):
        asyncio.run(Runner(box.url, policy).run_async(tasks))
    with pytest.raises(ValueError, match="no stage 'executer'"):
        by_stage(solve, executer=solve)


@pytest.mark.parametrize(("outputs", "error"), [([], ValueError), ("text", TypeError), (None, TypeError)])
def test_a_batch_that_does_not_match_its_prompts_is_a_bug(box, tasks, outputs, error):
    with pytest.raises(error, match="batched policy"):
        Runner(box.url, batched(lambda _: outputs)).run(tasks[:1], 4)


def test_one_prompt_of_a_batch_can_fail_alone(box, tasks):
    too_long = PolicyError("too long", kind="context_overflow")
    policy = batched(lambda states: [too_long if s.task_id == tasks[1].task_id else solve(s) for s in states])
    assert [group.rewards for group in Runner(box.url, policy).run(tasks[:3])] == [[1], [0], [1]]


def test_a_timeout_frees_the_world_while_a_batch_is_running(box, tasks, clock):
    def slow(states):
        clock.run_until(lambda: box.worlds_in_use == 0)
        return ["too late"] * len(states)

    [[episode]] = Runner(box.url, batched(slow), episode_timeout=2, retries=0).run(tasks[:1])
    assert episode.error.kind == "episode_timeout"


def test_an_async_policy_works_everywhere_on_one_loop(box, tasks):
    loops = set()

    async def policy(state):
        loops.add(asyncio.get_running_loop())
        return solve(state)

    assert run_episode(box.url, tasks[0], policy).passed
    assert group_rollout(box.url, tasks[0], 2, policy).rewards == [1, 1]
    assert Runner(box.url, by_stage(solve, executor=policy)).run(tasks[:1])[0].rewards == [1]
    assert len(loops) == 1


def test_an_async_policys_exception_is_raised_unchanged(box, tasks):
    error = TimeoutError("mine")

    async def policy(_):
        raise error

    for run in (
        lambda: Runner(box.url, policy).run(tasks),
        lambda: asyncio.run(Runner(box.url, policy).run_async(tasks)),
    ):
        with pytest.raises(TimeoutError) as raised:
            run()
        assert raised.value is error


def test_a_completion_turns_arrays_into_lists_and_counts_them():
    completion = Completion("", prompt_token_ids=array.array("q", [1, 2]), token_ids=(3,))
    assert completion == Completion("", 2, 1, [1, 2], [3])


def test_openai_policy_plays_an_episode_and_pickles(box, tasks):
    with PolicyServer() as server:
        policy = pickle.loads(pickle.dumps(OpenAIPolicy(server.url, "policy")))
        assert group_rollout(box.url, tasks[0], 4, policy).rewards == [1] * 4


@pytest.mark.parametrize("suffix", ["", "/v1", "/v1/", "/v1/chat/completions"])
def test_the_request_has_the_options_the_key_and_the_translated_schema(peer, monkeypatch, suffix):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret\n")
    server = peer(lambda _: chat("ok"))
    policy = OpenAIPolicy(server.url + suffix, "m", temperature=0, top_p=None, extra_body={"top_k": 5})
    policy(STATE)
    [request] = server.sent("POST", "/v1/chat/completions")
    wanted = {"type": "json_schema", "json_schema": SCHEMA}
    assert request.json == {"model": "m", "messages": MESSAGES, "temperature": 0, "top_k": 5, "response_format": wanted}
    assert request.headers["Authorization"] == "Bearer sk-secret"
    assert "sk-secret" not in f"{policy!r} {policy.describe()}"


def test_the_schema_can_be_left_out(peer):
    server = peer(lambda _: chat("ok"))
    OpenAIPolicy(server.url, "m", response_format=False)(STATE)
    assert "response_format" not in server.requests[0].json


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (chat(None), Completion("", finish_reason="stop")),
        (chat("cut", finish_reason="length"), Completion("cut", finish_reason="length")),
        (chat([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]), Completion("ab", finish_reason="stop")),
        ({"choices": [{"message": {"tool_calls": [{"function": {"arguments": "{}"}}]}}]}, Completion("{}")),
        (
            chat("x", token_ids=[7], logprobs={"content": [{"logprob": -0.5}]})
            | {"prompt_token_ids": [1, 2], "usage": {"prompt_tokens": 2, "completion_tokens": 1}},
            Completion("x", 2, 1, [1, 2], [7], [-0.5], "stop"),
        ),
        (chat("x", logprobs={"content": [{"id": 7, "logprob": -1}]}), Completion("x", 0, 1, None, [7], [-1], "stop")),
    ],
)
def test_whatever_the_model_wrote_is_passed_on(peer, reply, expected):
    assert OpenAIPolicy(peer(lambda _: reply).url, "m")(STATE) == expected


def test_retries_wait_for_retry_after(peer):
    times = []
    server = peer(
        lambda _: times.append(time.monotonic()) or ((429, {}, {"Retry-After": "0.3"}), chat("ok"))[len(times) - 1]
    )
    assert OpenAIPolicy(server.url, "m")(STATE).text == "ok"
    assert times[1] - times[0] >= 0.3


@pytest.mark.parametrize(
    ("response", "kind", "requests"),
    [
        ((503, {}), "policy_unavailable", 2),
        ((200, b"<html>"), "policy_unavailable", 2),
        ({"choices": []}, "policy_unavailable", 2),
        (chat("half", finish_reason="abort"), "policy_unavailable", 2),
        ((401, {"error": "bad key sk-secret"}), "policy_refused", 1),
        ((404, {}), "policy_refused", 1),
        ((400, {"message": "This model's maximum context length is 2048 tokens."}), "context_overflow", 1),
    ],
)
def test_an_endpoints_failures_are_told_apart(peer, response, kind, requests):
    server = peer(lambda _: response)
    with pytest.raises(PolicyError) as raised:
        OpenAIPolicy(server.url, "m", api_key="sk-secret", retries=1)(STATE)
    assert (raised.value.kind, len(server.requests), "sk-secret" in str(raised.value)) == (kind, requests, False)


def test_an_unreachable_endpoint_is_a_fault_and_a_bad_key_stops_the_run(box, tasks, peer):
    [[episode]] = Runner(box.url, OpenAIPolicy(unused_url(), "m", retries=0), retries=1).run(tasks[:1])
    assert (episode.reward, episode.error.kind, len(episode.retried)) == (None, "policy_unavailable", 1)
    server = peer(lambda _: (401, {}))
    with pytest.raises(RunAborted, match="API key"):
        Runner(box.url, OpenAIPolicy(server.url, "m")).run(tasks, 4)
    assert len(server.requests) <= 4


def test_ending_an_attempt_hangs_up_on_the_endpoint(box, tasks, peer):
    hung_up = []
    server = peer(lambda request: hung_up.append(request.connection.recv(1)) or chat("too late"))
    Runner(box.url, OpenAIPolicy(server.url, "m"), episode_timeout=0.3, retries=0).run(tasks[:1])
    assert eventually(lambda: hung_up)[0] == b""


def test_a_timeout_that_the_policy_did_not_cause_is_a_fault(box, tasks, peer):
    options = {"episode_timeout": 0.3, "suspect_reward": -1, "retries": 0}
    down = OpenAIPolicy(peer(lambda _: (503, {}, {"Retry-After": "30"})).url, "m")
    [[during_outage]] = Runner(box.url, down, **options).run(tasks[:1])
    assert during_outage.reward is None
    assert during_outage.error.kind == "policy_unavailable"


def test_a_400_is_final_only_until_the_endpoint_has_answered(peer):
    replies = iter([(400, {}), chat("ok"), (400, {})])
    policy = OpenAIPolicy(peer(lambda _: next(replies)).url, "m", retries=0)
    with pytest.raises(PolicyError) as at_first:
        policy(STATE)
    policy(STATE)
    with pytest.raises(PolicyError) as later:
        policy(STATE)
    assert (at_first.value.kind, later.value.kind) == ("policy_refused", "policy_unavailable")


def test_the_official_clients_header_options_are_headers_and_stay_out_of_logs(peer):
    server = peer(lambda _: chat("ok"))
    policy = OpenAIPolicy(server.url, "m", extra_headers={"X-Key": "secret"})
    policy(STATE)
    assert server.requests[0].headers["X-Key"] == "secret"
    assert "secret" not in f"{server.requests[0].body} {policy.describe()}"
