import itertools
import json
import pickle
import time

import pytest
from support import chat, forward, tool_calls

from graphjin_env import (
    Episode,
    GraphJinError,
    InvalidRequest,
    OpenAIPolicy,
    Pool,
    Runner,
    ToolCall,
    chat_agent,
    training_rows,
)
from graphjin_env.evaluation import measure
from graphjin_env.training import Collector, token_arrays
from graphjin_env.training._log import read_batches

CARD = "query_catalog", '{"id": "table:app:main.accounts"}'
COUNT = "execute_graphql", '{"query": "query { accounts { count_id } }"}'


@pytest.fixture
def model(peer):
    """A model that makes these calls, one list a turn, and then repeats its last result. `change` edits each reply."""

    def start(*script, change=lambda reply: None, **options):
        def respond(request):
            messages = request.json["messages"]
            for call in (call for message in messages for call in message.get("tool_calls", [])):
                assert isinstance(json.loads(call["function"]["arguments"]), dict)  # as vLLM and llama.cpp insist
            done = sum(message["role"] == "assistant" for message in messages)
            reply = tool_calls(*script[done]) if done < len(script) else chat(messages[-1]["content"])
            return change(reply) or reply

        start.server = peer(respond)
        return OpenAIPolicy(start.server.url, "m", **options)

    return start


def test_a_lease_records_each_call_however_it_ends(box, tasks):
    with Pool(box.url).lease(tasks[0]) as lease:
        arguments = json.loads(CARD[1])
        card = lease.call(CARD[0], arguments)
        arguments.clear()
        with pytest.raises(GraphJinError) as raised:
            lease.call("invented", {"a": 1})
        episode = lease.submit("37")
    assert episode.calls == [
        ToolCall(CARD[0], json.loads(CARD[1]), card.text),
        ToolCall("invented", {"a": 1}, str(raised.value), True),
    ]
    assert Episode.from_json(json.loads(json.dumps(episode.to_json()))) == episode


def test_an_episode_keeps_its_chat_and_gives_a_row_for_each_model_call(box, tasks, model, tmp_path):
    def with_ids_and_a_thought(reply):
        [choice] = reply["choices"]
        choice["message"]["content"] = f"<think>hm</think>{choice['message']['content'] or ''}"
        reply["prompt_token_ids"], choice["token_ids"] = [1, 2], [3]

    agent = pickle.loads(pickle.dumps(chat_agent(model([CARD], [COUNT], change=with_ids_and_a_thought), "Be brief.")))
    run = measure(Runner(box.url, agent=agent), tasks=tasks[:1], repeats=1, out=tmp_path / "run")
    [episode] = run.episodes()
    assert (episode.reward, run.summary.mean_turns, run.summary.mean_prompt_tokens) == (1, 3, 6)
    assert [message["role"] for message in episode.chat] == ["system", "user", *["assistant", "tool"] * 2, "assistant"]
    assert episode.chat[0]["content"].startswith("Be brief.")
    assert "think" not in json.dumps(episode.chat)
    rows = training_rows([[episode]])
    sent = [request.json for request in model.server.requests]
    assert [(row["messages"], row["tools"]) for row in rows] == [(one["messages"], one["tools"]) for one in sent]
    assert [row["tool_calls"] and row["tool_calls"][0]["function"]["name"] for row in rows] == [CARD[0], COUNT[0], None]
    assert [(row["completion"], row["reasoning"]) for row in rows] == [("", "hm"), ("", "hm"), (episode.answer, "hm")]
    assert token_arrays(rows)["input_ids"] == [[1, 2, 3]] * 3
    assert (tmp_path / "run").read_text().count(tasks[0].prompt) == 2  # in the list of tasks, and in the chat


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (("invented", "{}"), "no tool 'invented'; the tools are"),
        (("ask_graphjin_agent", '{"instruction": "do it for me"}'), "no tool 'ask_graphjin_agent'"),
        (("query_catalog", '{"id": '), "must be a JSON object"),
        (("query_catalog", "[1]"), "must be a JSON object"),
        (("query_catalog", '{"id": 1e999}'), "must be a JSON object"),
        (("query_catalog", json.dumps({"id": "x" * 2**20})), "too large"),
        ((None, None), "no tool 'unnamed'"),
    ],
    ids=range(7),
)
def test_the_models_own_mistakes_go_back_to_it(box, tasks, model, mistake, cause):
    [[episode]] = Runner(box.url, agent=chat_agent(model([mistake, CARD], [COUNT]))).run(tasks[:1])
    assert (episode.reward, episode.tool_calls, cause in episode.chat[3]["content"]) == (1, 2, True)
    assert [call.is_error for call in episode.calls] == [True, False, False]


@pytest.mark.parametrize(
    ("change", "kind", "retries"),
    [
        (lambda reply: reply["choices"][0].update(finish_reason="abort"), "policy_unavailable", 1),
        (lambda _: (400, {"error": {"message": "maximum context length is 8"}}), "context_overflow", 0),
        (lambda _: tool_calls(CARD), "max_turns", 0),
    ],
)
def test_a_models_failure_is_no_grade(box, tasks, model, change, kind, retries):
    agent = chat_agent(model(change=change, retries=0), max_turns=2)
    [[episode]] = Runner(box.url, agent=agent, retries=1).run(tasks[:1])
    assert (episode.reward, episode.error.kind, len(episode.retried)) == (None if retries else 0, kind, retries)
    assert len(episode.turns) == len(episode.calls) == 2 * (kind == "max_turns")


def test_a_call_that_is_cut_off_before_its_arguments_is_not_made(box, tasks, model):
    policy = model([CARD, (CARD[0], "")], change=lambda reply: reply["choices"][0].update(finish_reason="length"))
    [[episode]] = Runner(box.url, agent=chat_agent(policy)).run(tasks[:1])
    assert [call.is_error for call in episode.calls] == [False, True]
    assert "cut off" in episode.chat[4]["content"]


def test_a_fault_of_the_world_is_never_shown_to_the_model(box, tasks, model, peer):
    proxy = peer(lambda request: (502, b"") if b"count_id" in request.body else forward(request, box.url))
    [[episode]] = Runner(proxy.url, agent=chat_agent(model([CARD], [COUNT])), retries=0).run(tasks[:1])
    assert (episode.error.kind, len(model.server.requests)) == ("server_error", 2)


def test_a_reply_can_refuse(box, tasks, model):
    [refusal, *_] = [task for task in tasks if task.category == "refusal"]
    for reply, status in ("**BLOCKED**: no.", "blocked"), ("Nothing is BLOCKED.", "answered"):
        with Pool(box.url).lease(refusal) as lease:
            episode = chat_agent(model(change=lambda _, reply=reply: chat(reply)))(lease)
        assert (episode.status, episode.passed, len(episode.turns)) == (status, status == "blocked", 1)


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_collector_knows_the_version_of_each_model_call(box, tasks, model, tmp_path, wrapped):
    weights = [0]

    def sign(reply):
        reply["choices"][0]["token_ids"] = list(weights)
        time.sleep(0.002)

    odd = "query_catalog", '{"content": {"$shared": "x"}}'
    agent = chat_agent(model([odd], [CARD], [COUNT], change=sign, train=False))
    runner, batches = Runner(box.url, agent=(lambda lease: agent(lease)) if wrapped else agent), []
    with Collector(runner, tasks[:3], n=3, groups=1, staleness=3, log=tmp_path / "log") as collector:
        for batch in itertools.islice(collector, 8):
            batches.append(batch.groups)
            assert [row["token_ids"] for row in batch.rows()] == [[row["version"]] for row in batch.rows()] != []
            with collector.updating():
                weights[0] += 1
    spans = [len({turn.version for turn in episode.turns}) for [group] in batches for episode in group]
    assert (max(spans) > 1, [batch.groups for batch in read_batches(tmp_path / "log")]) == (not wrapped, batches)


def test_what_cannot_be_trained_on_or_be_an_agent_is_refused(box, tasks):
    with pytest.raises(InvalidRequest, match="those of `chat_agent`"):
        training_rows(Runner(box.url, agent=lambda _: "37").run(tasks[:1]))
    with pytest.raises(InvalidRequest, match="takes an OpenAIPolicy"):
        chat_agent(str)
