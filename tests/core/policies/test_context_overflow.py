"""An error about the context has one verdict, whoever got it, and what the model sampled before its end is kept."""

import json

import pytest
from support import chat
from training.test_weights import Server

from graphjin_env import (
    Completion,
    Episode,
    OpenAIPolicy,
    PolicyError,
    Pool,
    RunAborted,
    Runner,
    StepState,
    batched,
    chat_agent,
    training_rows,
)
from graphjin_env._core.scheduling import queue
from graphjin_env.sandbox import Solver
from graphjin_env.training import Collector, load_weights, token_arrays

STATE = StepState("step-1", observation={"messages": [{"role": "user", "content": "hi"}]})
# Each verdict, as a policy's kind of failure and as a hosted episode's.
OVERFLOW = "context_overflow", "context_overflow"
FAULT = "policy_unavailable", "environment_failure"
SETUP = "policy_refused", "provider_refused"

VLLM = "This model's maximum context length is 8192 tokens. However, you requested {} output tokens and 200 of input"
OLD_VLLM = "'max_tokens' is too large: {}. This model's maximum context length is 8192 tokens and you have 200 of input"
SGLANG = (
    "Requested token count exceeds the model's maximum context length of 8192 tokens. "
    "You requested 200 tokens from the input messages and {} tokens for the completion."
)
TGI = "`inputs` tokens + `max_new_tokens` must be <= 8192. Given: 200 `inputs` tokens and {} `max_new_tokens`"
ERRORS = [
    *[(400, words.format(8000), OVERFLOW) for words in (VLLM, OLD_VLLM, SGLANG)],
    *[(400, words.format(8192), SETUP) for words in (VLLM, OLD_VLLM, SGLANG)],
    (422, TGI.format(8000), OVERFLOW),
    (422, TGI.format(8192), SETUP),
    (400, "Input length (9000 tokens) exceeds the maximum allowed length (8186 tokens).", OVERFLOW),
    (400, "The request exceeds the KV memory budget", OVERFLOW),
    (400, "exceed_context_size_error", OVERFLOW),
    (500, "exceed_context_size_error", OVERFLOW),
    (400, "request (9000 tokens) exceeds the available context size (8192 tokens), try increasing it", OVERFLOW),
    (400, "The input token count (9000) exceeds the maximum number of tokens allowed (8192).", OVERFLOW),
    (400, "prompt is too long: 210000 tokens > 200000 maximum", OVERFLOW),
    (400, "Too many input tokens", OVERFLOW),
    (500, "Context size has been exceeded.", FAULT),
    (400, "max_tokens=9000 cannot be greater than max_model_len=8192. Please request fewer output tokens.", SETUP),
    (400, "max_completion_tokens is too large: 9000.This model supports at most 8192 completion tokens.", SETUP),
]


@pytest.mark.parametrize("has_answered", [False, True])
@pytest.mark.parametrize(("status", "words", "verdict"), ERRORS)
def test_the_verdict_through_a_policy(peer, status, words, verdict, has_answered):
    replies = [chat("ok")] * has_answered + [(status, {"error": {"message": words}})]
    policy = OpenAIPolicy(peer(lambda _: replies.pop(0)).url, "m", retries=0)
    if has_answered:
        policy(STATE)
    with pytest.raises(PolicyError) as raised:
        policy(STATE)
    assert raised.value.kind == verdict[0]


@pytest.mark.parametrize("quotes_the_reply", [False, True])
@pytest.mark.parametrize(("status", "words", "verdict"), ERRORS)
def test_the_verdict_through_a_hosted_episode(status, words, verdict, quotes_the_reply):
    message = f"HTTP {status}: {json.dumps({'error': {'message': words}})}" if quotes_the_reply else words
    response = {"errors": [{"message": message, "extensions": {"code": "agent_error"}}]}
    episode = Episode.from_json({"status": "error", "reward": 0.9, "response": response})
    assert episode.error.kind == verdict[1]


IDS = {"prompt_token_ids": [1, 2], "token_ids": [7, 8, 9]}
USAGE = {"usage": {"prompt_tokens": 2, "completion_tokens": 3}}


def runner_of(box, policy, mode):
    return Runner(box.url, agent=chat_agent(policy, max_turns=2)) if mode == "chat" else Runner(box.url, policy)


@pytest.mark.parametrize("mode", ["step", "chat"])
@pytest.mark.parametrize(("reason", "kind"), [("length", "context_overflow"), ("content_filter", "content_filter")])
def test_a_completion_that_ends_its_episode_has_its_row_and_its_tokens_count(box, tasks, peer, mode, reason, kind):
    reply = chat("<think>hm</think>on and o", finish_reason=reason, **IDS) | USAGE
    policy = OpenAIPolicy(peer(lambda _: reply).url, "m", max_tokens=100, train=True)
    with runner_of(box, policy, mode) as runner, Collector(runner, tasks[:1], n=2, groups=1) as collector:
        [group] = next(collector).groups
    assert group[0].error.kind == kind
    assert group[0].completion_tokens == 3
    assert Episode.from_json(group[0].to_json()) == group[0]
    rows = training_rows([group], stage="all")
    assert token_arrays(rows)["input_ids"] == [[1, 2, 7, 8, 9]] * 2
    assert rows[0].items() >= {"completion": "on and o", "reasoning": "hm", "reward": 0, "version": 0}.items()


def test_an_unfinished_completion_is_kept_too(box, tasks, peer):
    reply = chat("aaaa", finish_reason=None) | {"usage": {"prompt_tokens": 0, "completion_tokens": 0}}
    policy = OpenAIPolicy(peer(lambda _: reply).url, "m")
    with Pool(box.url) as pool, pytest.raises(PolicyError), pool.step(tasks[0]) as session:
        session.send(policy(session.state))
    assert [turn.completion.text for turn in session.episode.turns] == ["aaaa"]


@pytest.mark.parametrize("wrap", [lambda one: one, lambda one: batched(lambda states: [one(s) for s in states])])
@pytest.mark.parametrize(("reason", "rows"), [("model_length", 1), ("SAFETY", 1), ("abort", 0)])
def test_a_functions_last_completion_is_kept_unless_a_fault_ended_it(box, tasks, wrap, reason, rows):
    policy = wrap(lambda _: Completion("on and o", finish_reason=reason, **IDS))
    [group] = Runner(box.url, policy, retries=0).run(tasks[:1])
    assert group[0].completion_tokens == 3 * rows
    assert len(training_rows([group], stage="all")) == rows


@pytest.mark.parametrize("mode", ["step", "chat"])
@pytest.mark.parametrize(
    "reply",
    [
        (400, {"error": {"message": "prompt is too long"}}),
        (400, {"error": {"code": "invalid_prompt"}}),
        (400, {"error": {"message": "Could not finish the message because max_tokens was reached"}}),
        (400, {"error": {"code": "json_validate_failed", "failed_generation": "{"}}),
        {"choices": [{"finish_reason": "content_filter: PROHIBITED_CONTENT"}]} | USAGE,
        {"choices": [{"finish_reason": "function_call_filter: MALFORMED_FUNCTION_CALL"}]} | USAGE,
        chat("half", finish_reason="SAFETY") | USAGE,
    ],
)
def test_tokens_that_the_endpoint_withheld_give_no_row_and_do_not_stop_training(box, tasks, peer, mode, reply):
    policy = OpenAIPolicy(peer(lambda _: reply).url, "m", max_tokens=100, train=True)
    [group] = runner_of(box, policy, mode).run(tasks[:1])
    assert group.rewards == [0]
    assert training_rows([group], stage="all") == []


def test_an_overflow_without_ids_stops_training_as_any_answer_would(box, tasks, peer):
    policy = OpenAIPolicy(peer(lambda _: chat("on", finish_reason="length") | USAGE).url, "m", max_tokens=9, train=True)
    with pytest.raises(RunAborted, match="without whole token ids"):
        Runner(box.url, policy).run(tasks[:1])


def test_an_overflow_from_weights_that_were_replaced_stops_the_run(peer, tmp_path):
    stale = chat("on", finish_reason="length", weight_versions=[{"version": "1", "start": 0, "end": 3}], **IDS) | USAGE
    server = Server(peer, refusals={"/v1/chat/completions": stale})
    policy = OpenAIPolicy(server.url, "m", max_tokens=100, train=True)
    load_weights(policy, tmp_path, version=2)
    with pytest.raises(PolicyError, match="missed its update"):
        policy(STATE)


def test_an_overflow_that_a_whole_batch_raises_counts_only_against_its_own_prompt(box, tasks, monkeypatch):
    monkeypatch.setattr(queue, "linger_after", lambda _: 1000)
    solve = Solver()

    def complete(states):
        if any(state.task_id == tasks[1].task_id for state in states):
            raise PolicyError("too long", kind="context_overflow", completion=Completion("on", **IDS))
        return list(map(solve, states))

    groups = Runner(box.url, batched(complete)).run(tasks[:3])
    assert [group.rewards for group in groups] == [[1], [0], [1]]
    assert [episode.turns[-1].completion.text == "on" for [episode] in groups] == [False, True, False]
    assert sum(len(episode.retried) for [episode] in groups) == 1
