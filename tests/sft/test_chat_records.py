"""What a chat's records hold: its thoughts, its turns with several calls, and none of its mistakes."""

import json

import pytest
from support import SAMPLES, jsonl

from graphjin_env import InvalidRequest
from graphjin_env.sft import convert

FORMATS = ["messages", "prompt-completion"]
CARD = "query_catalog", '{"id": "table:app:main.accounts"}'
COUNT = "execute_graphql", '{"query": "query { accounts { count_id } }"}'


def turn(text="", *calls, thought="", correction="", finish_reason="stop"):
    return text, calls, thought, correction, finish_reason


def stored_chat(path, *turns, extra=None):
    """Write the stored sample's episode with these turns. `extra` goes on each assistant message and each call."""
    episode = jsonl((SAMPLES / "run-v1-chat.jsonl").read_text())[1]
    chat, first = episode["chat"][:2], episode["turns"][0]
    episode |= {"chat": chat, "turns": []}
    for text, calls, thought, correction, finish_reason in turns:
        completion = first["completion"] | {"text": text, "reasoning": thought, "finish_reason": finish_reason}
        episode["turns"].append(first | {"chat_length": len(chat), "completion": completion})
        made = [{"id": "x", "function": {"name": name, "arguments": given}, **(extra or {})} for name, given in calls]
        chat.append({"role": "assistant", "content": text, **({"tool_calls": made} if made else {}), **(extra or {})})
        chat += [{"role": "tool", "tool_call_id": "x", "content": f"result of {name}"} for name, _ in calls]
        chat += [{"role": "user", "content": f"Invalid reply: {correction}"}] * bool(correction)
    path.write_text(json.dumps(episode))
    return path


@pytest.mark.parametrize("format", FORMATS)
def test_invalid_replies_their_corrections_and_a_providers_fields_are_left_out(cli, tmp_path, format):
    good = turn("", CARD, thought="Look."), turn("", COUNT), turn("37")
    mistakes = [
        turn("", thought="Only a thought.", correction="it has only a thought"),
        turn("There are", finish_reason="length", correction="it was cut off"),
        turn("execute_graphql(query", correction="the endpoint could not parse the call"),
    ]
    mixed = [one for pair in zip(mistakes, good, strict=True) for one in pair]
    clumsy = stored_chat(tmp_path / "clumsy", *mixed, extra={"reasoning_content": "theirs", "signature": "theirs"})
    flags = "--format", format, "--keep-reasoning"
    result = cli("sft", clumsy, *flags)
    assert (result.code, result.out) == (0, cli("sft", stored_chat(tmp_path / "tidy", *good), *flags).out)
    assert "dropped 3 steps: a reply that the model was told to write again" in result.err


def test_a_corrected_reply_that_ends_the_chat_is_no_answer(cli, tmp_path):
    path = stored_chat(tmp_path / "in", turn("", CARD), turn("execute_graphql(query", correction="it did not parse"))
    assert jsonl(cli("sft", path).out)[0]["messages"][-1]["tool_calls"][0]["function"]["name"] == "query_catalog"


@pytest.mark.parametrize(
    ("field", "beside_a_call"), [("reasoning_content", ("First.", "Look.")), ("thinking", ("", "Look.\n\nFirst."))]
)
def test_a_thought_goes_into_the_field_that_is_named(cli, tmp_path, field, beside_a_call):
    turns = turn("First.", CARD, thought="Look."), turn("", COUNT), turn("37", thought="Done.")
    [record] = jsonl(cli("sft", stored_chat(tmp_path / "in", *turns), "--reasoning-field", field).out)
    written = [(message["content"], message.get(field)) for message in record["messages"][2::2]]
    assert written == [beside_a_call, ("", None), ("37", "Done.")]


def test_a_field_that_no_template_reads_is_refused():
    with pytest.raises(InvalidRequest, match="reasoning_field must be one of reasoning_content, thinking"):
        convert("-", reasoning_field="content")


@pytest.mark.parametrize("format", FORMATS)
def test_turns_with_several_calls_are_counted_or_split(cli, tmp_path, format):
    together = turn("Both.", CARD, COUNT, thought="Look."), turn("", COUNT, CARD), turn("37")
    apart = turn("Both.", CARD, thought="Look."), turn("", COUNT), turn("", COUNT), turn("", CARD), turn("37")
    path, flags = stored_chat(tmp_path / "together", *together), ("--format", format, "--keep-reasoning")
    whole, split = cli("sft", path, *flags), cli("sft", path, *flags, "--split-calls")
    assert "2 turns with several tool calls" in whole.err
    assert split.out == cli("sft", stored_chat(tmp_path / "apart", *apart), *flags).out
    assert "several tool calls" not in split.err


@pytest.mark.parametrize("format", FORMATS)
def test_a_chat_ends_before_a_call_that_was_cut_off_but_parses(cli, tmp_path, format):
    path = stored_chat(tmp_path / "in", turn("", CARD), turn("", COUNT, finish_reason="length"), turn("37"))
    result = cli("sft", path, "--format", format)
    [record] = jsonl(result.out)
    assert record.get("messages", record.get("completion"))[-1]["tool_calls"][0]["function"]["name"] == "query_catalog"
    assert "dropped 1 step: cut off at the token limit" in result.err


def test_a_tasks_earlier_chat_is_never_taught(cli, tmp_path):
    episode = json.loads(stored_chat(tmp_path / "in", turn("", COUNT), turn("37")).read_text())
    earlier = [{"role": "user", "content": "How many invoices?"}, {"role": "assistant", "content": "Sixty."}]
    episode["chat"][1:1] = earlier
    for one in episode["turns"]:
        one["chat_length"] += 2
    (tmp_path / "in").write_text(json.dumps(episode))
    whole = cli("sft", tmp_path / "in")
    assert whole.out == ""
    assert "the model did not write (--format prompt-completion masks them)" in whole.err
    masked = jsonl(cli("sft", tmp_path / "in", "--format", "prompt-completion").out)
    assert [record["prompt"][1:3] for record in masked] == [earlier] * 2
