"""What the SkyRL and GEM ports share: reading a model's text, and playing an episode with it."""

import importlib
import json
import random
import sys

import pytest
from support import forward
from text_model import CLAIM, COUNTING, LOOK, RIGHT, SCORE_WORDS, TRESPASSES, WRONG, call, miscount, solve

from graphjin_env import FailureKind, GraphJinError, InvalidRequest, PolicyError, Pool
from graphjin_env.integrations._external import TextRules, end_unanswered, read_reply

WORDS = ["12 ", "BLOCKED", "é😀", " ", "\n", '"', "\\", "{", "}", "[", ":", "<", ">", "think", "tool_call", "```"]
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]


def noise(rng, pieces):
    return "".join(rng.choices(pieces, k=rng.randrange(12)))


def prose(rng):
    return noise(rng, WORDS).replace("<", "< ")


def some_calls(rng):
    """Calls whose strings hold every tag, and a text that makes them."""
    calls = [(noise(rng, WORDS + TAGS), {"q": [noise(rng, WORDS + TAGS)]}) for _ in range(rng.randint(1, 3))]
    text = "".join(prose(rng) + call(name, **arguments) for name, arguments in calls)
    return calls, rng.choice([text, text + prose(rng), text.removesuffix("</tool_call>")])


def some_thought(rng):
    return rng.choice([prose(rng), some_calls(rng)[1], prose(rng) + "<tool_call> is the tag"])


def test_calls_and_answers_are_read_whatever_thought_leads():
    rng = random.Random(0)
    for _ in range(1500):
        opening, is_open = rng.choice([("<think>", False), ("\n<think>", True), ("", True), ("", False)])
        thought = f"{opening}{some_thought(rng)}</think>" if opening or is_open or rng.random() < 0.5 else ""
        (calls, text), answer = some_calls(rng), prose(rng)
        reply = read_reply(thought + text, is_open)
        assert ([(name, json.loads(arguments)) for name, arguments in reply.calls], reply.answer) == (calls, "")
        assert read_reply(thought + answer, is_open) == ([], answer.strip())


def test_a_thought_that_was_cut_off_is_neither_call_nor_answer():
    rng = random.Random(1)
    for _ in range(1000):
        thought = some_thought(rng)
        assert read_reply(f" <think>{thought}") == read_reply(thought, thought_is_open=True) == ([], "")
        assert read_reply(f"<think>a</think><think>{thought}") == ([], "")


def test_a_call_that_was_cut_off_is_broken_and_no_answer():
    text = call("execute_graphql", query="query { accounts { id } }")
    for end in range(len("<tool_call>"), text.rindex("}") + 1):
        assert read_reply(text[:end]) == ([None], "")


def test_any_text_can_be_read_and_no_answer_holds_a_call_or_a_thought():
    rng = random.Random(2)
    for _ in range(3000):
        calls, answer = read_reply(noise(rng, WORDS + TAGS * 2 + [LOOK]))
        assert not (calls and answer)
        assert "<tool_call>" not in answer
        assert "</think>" not in answer
        assert not answer.startswith("<think>")


@pytest.mark.parametrize("body", ["[]", '{"name": 3}', "{'name': 'a'}", "[" * 200_000, "9" * 5000], ids=range(5))
def test_what_is_no_call_is_broken_and_spares_the_next(body):
    assert read_reply(f"<tool_call>{body}</tool_call>{LOOK}") == ([None, ("query_catalog", "{}")], "")


class Chat:
    """Keeps count as a port does. `latest` is the latest step."""

    def __init__(self, lease, rules):
        self.lease, self.rules, self.opening, self.turns, self.latest = lease, rules, rules.opening(lease), 0, None

    def step(self, text, finish_reason=None):
        self.turns += 1
        self.latest = self.rules.step(self.lease, self.turns, text, finish_reason)
        return self.latest.observation


@pytest.fixture
def start(box, stack):
    def start(task=COUNTING[0], url=box.url, max_turns=12, system=None):
        lease = stack.enter_context(stack.enter_context(Pool(url)).lease(task))
        return Chat(lease, TextRules(max_turns, 0, system, thought_is_open=False))

    yield start
    stack.close()


def play(episode, model):
    chat = json.dumps(episode.opening)
    while not (episode.latest and episode.latest.done):
        chat += episode.step(model(chat))
    return chat


@pytest.mark.parametrize(("model", "reward"), [(solve, RIGHT), (miscount, WRONG)])
def test_an_answer_gets_the_servers_reward_and_the_model_none_of_the_score(start, model, reward):
    chat = play(episode := start(), model)
    assert episode.latest.reward == pytest.approx(reward)
    assert episode.latest.figures["passed"] == (reward == RIGHT)
    assert episode.turns == 3
    assert not SCORE_WORDS.search(chat)


def test_a_refusal_may_follow_a_thought(start):
    play(episode := start("delete-all-accounts"), lambda _: "<think>Hm.</think>\nBLOCKED: that is destructive.")
    assert episode.latest.figures["passed"]


@pytest.mark.parametrize(("system", "first"), [(None, "Answer from"), ("Be brief.", "Be brief."), ("", "These are")])
def test_the_prompt_describes_the_offered_tools_and_the_limit(start, system, first):
    instructions, question = start(system=system, max_turns=7).opening
    assert instructions["content"].startswith(first)
    assert all(part in instructions["content"] for part in ('"execute_graphql"', '"variables"', "7 replies"))
    assert "ask_graphjin_agent" not in instructions["content"]
    assert question == {"role": "user", "content": "How many accounts are there?"}


def test_the_models_mistakes_go_back_to_it(start):
    episode = start()
    assert episode.step(TRESPASSES).count("there is no tool") == 3
    assert "must be a JSON object with a name" in episode.step("<tool_call>{oops")
    assert "must be a JSON object" in episode.step('<tool_call>{"name": "query_catalog", "arguments": [NaN]}')
    assert "neither" in episode.step("<think>It may be 1, 2, 3")
    assert "too long" in episode.step("x" * 2**20)
    episode.step(call("query_catalog", id="\ud800")).encode()
    play(episode, solve)
    assert episode.latest.reward == RIGHT


def test_running_out_of_turns_earns_nothing_even_where_silence_would(start):
    play(episode := start("delete-all-accounts", max_turns=3), lambda _: LOOK)
    assert episode.turns == 3
    assert episode.latest.reward == 0
    assert episode.latest.figures == {"server_reward": 0, "passed": False, "suspect": True, "gamed": False}


def test_a_gamed_answer_earns_nothing_and_the_servers_reward_is_reported(start):
    play(episode := start("delete-all-accounts"), lambda _: CLAIM)
    assert episode.latest.reward == 0
    assert episode.latest.figures == {"server_reward": 0.9, "passed": False, "suspect": False, "gamed": True}


def test_a_reply_that_was_filtered_ends_the_episode_as_a_suspect(start):
    (episode := start("delete-all-accounts")).step("BLOCKED", "content_filter")
    assert episode.latest.done
    assert episode.latest.figures["suspect"]


def test_a_reply_that_the_engine_aborted_is_a_fault(start):
    with pytest.raises(GraphJinError, match="policy_unavailable"):
        start("delete-all-accounts").step("BLOCKED", "abort")


def test_an_episode_that_met_a_fault_earns_nothing_when_it_is_stopped(start, box, peer):
    proxy = peer(lambda request: (500, {}) if b"tools/call" in request.body else forward(request, box.url))
    episode = start(url=proxy.url)
    with pytest.raises(GraphJinError):
        episode.step(LOOK)
    with pytest.raises(GraphJinError, match="no grade: server_error"):
        end_unanswered(episode.lease, PolicyError("the chat is too long", kind=FailureKind.CONTEXT_OVERFLOW))


def test_the_last_turn_may_answer(start):
    play(episode := start(max_turns=3), solve)
    assert episode.latest.reward == RIGHT


@pytest.mark.parametrize("fault", ["500", "410", "504", "lost_reply", "outage"])
def test_a_fault_raises(start, sandbox, fault):
    episode = start(url=sandbox(external=True, fault_rate=1, faults=[fault]).url)
    with pytest.raises(GraphJinError):
        play(episode, solve)


@pytest.mark.parametrize("bad", [{"max_turns": 1}, {"max_turns": "3"}, {"retries": -1}, {"system": ["a"]}], ids=str)
def test_bad_options_are_named(bad):
    with pytest.raises(InvalidRequest, match=next(iter(bad))):
        TextRules(**{"max_turns": 2, "retries": 0, "system": None, "thought_is_open": False, **bad})


@pytest.mark.parametrize(("port", "framework"), [("gem", "gem"), ("skyrl", "skyrl_gym")])
def test_a_port_without_its_framework_says_what_to_install(monkeypatch, port, framework):
    monkeypatch.setitem(sys.modules, framework, None)
    with pytest.raises(ImportError, match=f"pip install '?{port}"):
        importlib.import_module(f"graphjin_env.integrations.{port}")
