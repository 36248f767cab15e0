"""What the commands make of external episodes that keep their chat."""

import itertools
import json
import re

import pytest
from support import SAMPLES, chat, jsonl, tool_calls

from graphjin_env import OpenAIPolicy, Runner, chat_agent
from graphjin_env.evaluation import compare, load_run, measure
from graphjin_env.evaluation._report._transcript import transcript
from graphjin_env.sft import convert
from graphjin_env.training import Collector, metrics

SAMPLE = SAMPLES / "run-v1-chat.jsonl"
CARD = "query_catalog", '{"id": "table:app:main.accounts"}'
COUNT = "execute_graphql", '{"query": "query { accounts { count_id } }"}'
UNKNOWN, BROKEN = ("invented", "{}"), ("execute_graphql", '{"query": ')
BAD_QUERY, BAD_TYPE = ("execute_graphql", '{"query": "query { nothing { id } }"}'), ("execute_graphql", '{"query": 1}')
CLUMSY = [UNKNOWN], [BROKEN, CARD], [BAD_QUERY, BAD_TYPE], [COUNT]


@pytest.fixture
def model(peer):
    """The URL of a model that thinks, makes these calls, one list a turn, and then gives its `last` reply."""
    ids = itertools.count()

    def start(*script, last=None):
        def respond(request):
            done = sum(message["role"] == "assistant" for message in request.json["messages"])
            reply = tool_calls(*script[done]) if done < len(script) else last or chat("37")
            message = reply["choices"][0]["message"]
            message["reasoning"] = f"thought {done}"
            for call in message.get("tool_calls", []):
                call["id"] = f"random-{next(ids)}"
            return reply | {"usage": {"prompt_tokens": 100, "completion_tokens": 10}}

        return peer(respond).url

    return start


@pytest.fixture
def played(box, tasks, model, tmp_path):
    names = itertools.count()

    def run(*script, last=None, repeats=1):
        agent = chat_agent(OpenAIPolicy(model(*script, last=last), "m"), max_turns=5)
        return measure(Runner(box.url, agent=agent), tasks=tasks[:1], repeats=repeats, out=tmp_path / f"{next(names)}")

    return run


def called(messages):
    return [[call["function"] for call in one.get("tool_calls", [])] for one in messages if one["role"] == "assistant"]


def functions(*script):
    return [[{"name": name, "arguments": json.loads(text)} for name, text in turn] for turn in script]


def test_the_sandbox_has_a_scripted_model_for_each_command(cli, tmp_path):
    flags, log = ("--sandbox", "--external"), tmp_path / "run"
    first = cli("measure", *flags, "--limit", 10, "--repeats", 2, "--out", log, "--json")
    assert (first.code, 0 < json.loads(first.out)["pass_rate"] < 1) == (0, True)
    again = cli("measure", *flags, "--limit", 10, "--repeats", 3, "--out", log, "--resume")
    assert (again.code, load_run(log).summary.graded, "identical" in again.err) == (0, 30, False)
    assert "5 of 5 graded, 5 passed" in cli("rollout", *flags, "--trajectories", tmp_path / "rolled").out
    assert [len(record["tools"]) for record in jsonl(cli("sft", tmp_path / "rolled").out)] == [2] * 5
    assert "reward 1.0" in cli("debug", *flags, "--out", tmp_path).out


@pytest.mark.parametrize("command", ["measure", "rollout", "debug"])
def test_the_flag_says_what_it_lacks(cli, sandbox, model, tmp_path, command):
    command = command, "--env", sandbox(step=True).url, *["--out", tmp_path] * (command == "debug")
    for flags, code, cause in [
        (["--external"], 2, "--external needs --policy"),
        (["--max-turns", 3], 2, "--max-turns needs --external"),
        (["--external", "--policy", model(), "--model", "m"], 1, "--external"),
    ]:
        result = cli(*command, *flags)
        assert (result.code, cause in result.err.splitlines()[-1]) == (code, True)


def test_debug_shows_each_call_before_the_next_is_made(cli, box, model, tmp_path):
    flags = "debug", "--env", box.url, "--external", "--out", tmp_path, "--model", "m", "--policy"
    whole = cli(*flags, model(*CLUMSY))
    order = [
        "[system]",
        "thought 0",
        "invented({})",
        "an error",
        "no tool",
        '({"query": )',
        CARD[1],
        "cards",
        "reward 1",
    ]
    assert re.search("(?s)" + ".*".join(map(re.escape, order)), whole.out)
    assert (whole.code, whole.err, whole.out.count("[system]"), "!!!" in whole.out) == (0, "", 1, False)
    assert '"count_id": 37' in (tmp_path / "episode-1" / "04-result-1.txt").read_text()
    stopped = cli(*flags, model(*CLUMSY), "--max-turns", 2)
    assert (stopped.code, "cards" in stopped.out, "max_turns=2" in stopped.err) == (1, True, True)
    assert "but it writes a tool call as text" in cli(*flags, model(last=chat("<tool_call>{}"))).out


def test_a_record_holds_the_whole_chat_without_its_invalid_calls(played, cli):
    run = played(*CLUMSY)
    result, [episode] = cli("sft", run.path), run.episodes()
    [record] = jsonl(result.out)
    assert called(record["messages"]) == functions([CARD], [BAD_QUERY, BAD_TYPE], [COUNT], [])
    made = [call["id"] for message in record["messages"] for call in message.get("tool_calls", [])]
    replies = [(one["tool_call_id"], one["content"]) for one in record["messages"] if one["role"] == "tool"]
    assert replies == list(zip(made, [call.result for call in episode.calls[2:]], strict=True))
    assert (record["tools"], record["stage"], record["messages"][-1]["content"]) == (episode.tools, "agent", "37")
    assert ("thought" in result.out, "dropped 2 tool calls: an unknown tool" in result.err) == (False, True)

    [record] = jsonl(cli("sft", run.path, "--drop-errors", "--keep-reasoning", "--no-metadata").out)
    assert (called(record["messages"]), list(record)) == (functions([CARD], [COUNT], []), ["messages", "tools"])
    assert re.findall(r"<think>\\nthought (\d)", json.dumps(record)) == ["1", "3", "4"]


def test_prompt_completion_has_a_record_for_each_model_call(played, cli):
    path = played(*CLUMSY).path
    [whole] = jsonl(cli("sft", path).out)
    records = jsonl(cli("sft", path, "--format", "prompt-completion", "--keep-reasoning").out)
    assert [record["prompt"] for record in records] == [whole["messages"][:end] for end in (2, 4, 7, 9)]
    assert [called(record["completion"])[0] for record in records] == called(whole["messages"])
    assert all("<think>" in record["completion"][0]["content"] and record["tools"] for record in records)


def test_chats_are_chosen_as_other_episodes_are(played, cli):
    other_card = "query_catalog", '{"ids": ["table:app:main.accounts"]}'
    paths = played([UNKNOWN], [other_card], [COUNT]).path, played([CARD], [COUNT], repeats=2).path

    def first_calls(*flags):
        return [called(record["messages"])[0] for record in jsonl(cli("sft", *paths, *flags).out)]

    assert first_calls("--dedupe") == functions([other_card], [CARD])
    assert first_calls("--best-of", 1) == functions([CARD])
    assert (len(first_calls("--stage", "agent")), first_calls("--stage", "executor")) == (3, [])


def test_a_broken_answer_is_not_taught(played, cli):
    last = chat("37 <tool_call>{")
    result = cli("sft", played([CARD], [COUNT], last=last).path, "--min-reward", 0, "--include-failed")
    assert called(jsonl(result.out)[0]["messages"]) == functions([CARD], [COUNT])
    assert "dropped 1 step: a last reply" in result.err


def test_a_training_log_gives_the_same_records(box, tasks, model, played, cli, tmp_path):
    runner = Runner(box.url, agent=chat_agent(OpenAIPolicy(model(*CLUMSY), "m", train=False)))
    with Collector(runner, tasks[:1], n=2, groups=1, log=tmp_path / "log") as collector:
        batch = next(iter(collector))
    assert jsonl(cli("sft", tmp_path / "log").out) == jsonl(cli("sft", played(*CLUMSY).path).out) * 2
    figures = metrics(batch.groups)
    assert [figures[name] for name in ("turns", "tokens/prompt", "completions/unparsable")] == [10, 1000, 2 / 5]


def test_sft_says_how_to_get_a_chat_and_where_one_is_damaged(cli, tmp_path):
    assert "only if `chat_agent` played it" in cli("sft", SAMPLES / "run-v1-external.jsonl").err
    record = jsonl(SAMPLE.read_text())[1]
    record["chat"][-3]["tool_calls"][0]["function"]["arguments"] = "[]"
    (tmp_path / "in").write_text(json.dumps(record))
    assert "in:1: a tool call's `arguments`" in cli("sft", tmp_path / "in").err


def test_the_summary_rows_and_comparison_count_invalid_calls(played):
    clumsy, tidy = played(*CLUMSY, repeats=2), played([CARD], [COUNT], repeats=2)
    assert clumsy.summary.completions == {"agent": {"total": 10, "cut_off": 0, "unparsable": 4}}
    assert clumsy.summary.parse_problems["agent"] == {
        "it calls an unknown tool": 2,
        "a call's arguments are invalid": 2,
    }
    assert [[row[key] for key in ("turns", "tokens", "cut_off", "unparsable")] for row in clumsy.rows()] == [
        [5, 550, 0, 2]
    ] * 2
    moved = compare(clumsy, tidy).moved
    assert (moved["unparsable"], moved["mean_turns"]) == ((4, 0), (5, 3))
    assert "the repeats were identical" in str(tidy.summary)


def test_repeats_that_differ_only_in_their_calls_are_not_identical(box, tasks, peer):
    words = itertools.count()

    def respond(request):
        asked = "query_catalog", json.dumps({"search": str(next(words))})
        return chat("37") if request.json["messages"][-1]["role"] == "tool" else tool_calls(asked)

    run = measure(Runner(box.url, agent=chat_agent(OpenAIPolicy(peer(respond).url, "m"))), tasks=tasks[:1])
    assert (run.summary.graded, "identical" in str(run.summary)) == (3, False)


@pytest.mark.parametrize(
    ("script", "last", "cause"),
    [
        ([[CARD]], chat("There are", finish_reason="length"), "cut off at the token limit"),
        ([[UNKNOWN]] * 5, None, "invalid tool call (most often, it calls an unknown tool). Check"),
        ([], chat('{"name": "query_catalog", "arguments": {}}'), "it writes a tool call as text"),
        ([], chat("I cannot know."), "answered before any tool was called"),
        ([[UNKNOWN], [CARD]], chat("2"), None),
    ],
)
def test_the_summary_says_why_a_tool_calling_model_failed(played, script, last, cause):
    assert [cause in sentence for sentence in played(*script, last=last).summary.diagnosis] == [True] * bool(cause)


def test_a_transcript_has_each_call_with_its_result(played, box, tasks):
    def shown(episode):
        return [part[1:] for part in transcript(episode) if part.title in ("Tool call", "Result", "The call failed")]

    [looping] = played([UNKNOWN, CARD], *[[COUNT]] * 4).episodes()
    assert [title for title, _ in shown(looping)] == ["Tool call", "The call failed", *["Tool call", "Result"] * 5]
    assert [text for _, text in shown(looping)[2::2]] == ["{}({})".format(*CARD), *[COUNT[0]] * 4]
    [[own]] = Runner(box.url, agent=lambda lease: lease.call(CARD[0], json.loads(CARD[1])).text).run(tasks[:1])
    assert shown(own) == shown(looping)[2:4]


def test_the_stored_chat_of_version_1_opens_whole(tmp_path):
    run = load_run(SAMPLE)
    [episode], [stored] = run.episodes(), jsonl(SAMPLE.read_text())[1:]
    del stored["reward_version"], stored["split_side"]
    assert stored.items() <= episode.to_json().items()
    assert ([len(turn.messages) for turn in episode.turns], len(episode.calls)) == ([2, 4, 7, 10, 12], 6)
    assert (run.summary.pass_rate, convert(SAMPLE, tmp_path / "sft", format="prompt-completion").records) == (1, 4)
