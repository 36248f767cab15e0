"""An error about the context has one verdict, whether our policy got it or the server's own agent did."""

import json

import pytest
from support import chat

from graphjin_env import Episode, OpenAIPolicy, PolicyError, StepState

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
