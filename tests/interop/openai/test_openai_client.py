"""The official client against the fake policy."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from support import program

from graphjin_env.sandbox import PolicyServer

ASK = {"model": "policy", "messages": [{"role": "user", "content": "Count the accounts."}]}
TOOL = {"type": "function", "function": {"name": "__axOutput", "parameters": {"type": "object"}}}
EXPECTED = program("final()")


@pytest.fixture(params=["", "/v1"])
def client(request):
    with (
        PolicyServer("final()") as server,
        openai.OpenAI(base_url=server.url + request.param, api_key="x", max_retries=0) as client,
    ):
        yield client


def test_a_chat_completion_is_valid(client):
    reply = client.chat.completions.create(**ASK)
    openai.types.chat.ChatCompletion.model_validate(reply.to_dict())
    assert (reply.choices[0].message.content, reply.usage.total_tokens > 0) == (EXPECTED, True)


def test_a_streamed_completion(client):
    with client.chat.completions.stream(**ASK, stream_options={"include_usage": True}) as stream:
        reply = stream.get_final_completion()
    assert (reply.choices[0].message.content, reply.usage.total_tokens > 0) == (EXPECTED, True)


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "__axOutput"}}])
def test_a_forced_tool_call_streamed_or_not(client, choice):
    options = {**ASK, "tools": [TOOL], "tool_choice": choice}
    with client.chat.completions.stream(**options) as stream:
        for reply in stream.get_final_completion(), client.chat.completions.create(**options):
            [call] = reply.choices[0].message.tool_calls
            assert (call.function.name, call.function.arguments) == ("__axOutput", EXPECTED)


def test_models_and_errors(client):
    assert [model.id for model in client.models.list()] == ["policy"]
    with pytest.raises(openai.NotFoundError):
        client.embeddings.create(model="policy", input="text")


def test_128_callers(client):
    with ThreadPoolExecutor(128) as pool:
        replies = pool.map(lambda _: client.chat.completions.create(**ASK), range(128))
        assert {reply.choices[0].message.content for reply in replies} == {EXPECTED}


def test_logprobs_are_valid_streamed_or_not(client):
    with client.chat.completions.stream(**ASK, logprobs=True) as stream:
        streamed = stream.get_final_completion()
    reply = client.chat.completions.create(**ASK, logprobs=True)
    openai.types.chat.ChatCompletion.model_validate(reply.to_dict())
    for one in streamed, reply:
        assert "".join(entry.token for entry in one.choices[0].logprobs.content) == EXPECTED
