"""Records of tool-calling chats, through `datasets`, real chat templates and TRL's SFTTrainer."""

import json
from importlib.resources import files

import datasets
import pytest
from sft.test_chat_records import CARD, COUNT, stored_chat, turn
from support import SAMPLES, jsonl
from transformers import AutoTokenizer
from trl import SFTConfig, SFTTrainer
from trl_support import random_model

from graphjin_env.sft import convert

SAMPLE = SAMPLES / "run-v1-chat.jsonl"
QUERY = "query { accounts { count_id } }"


def tokenizer_with(template):
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.chat_template = (files("trl") / "chat_templates" / f"{template}.jinja").read_text("utf-8")
    return tokenizer


def loaded(tmp_path, *inputs, **options):
    convert(inputs, tmp_path / "sft.jsonl", **options)
    return datasets.load_dataset("json", data_files=str(tmp_path / "sft.jsonl"), split="train", cache_dir=tmp_path)


@pytest.mark.parametrize("format", ["messages", "prompt-completion"])
def test_differing_schemas_and_arguments_load_as_written(tmp_path, format):
    other = jsonl(SAMPLE.read_text())[1]
    other["tools"][0]["function"]["parameters"] = {
        "type": "object",
        "properties": {"id": {"type": ["integer", "null"]}},
    }
    arguments = {"id": 7, "variables": {"at": "2026-01-01", "to": [1.5, "x", None], "\ud83d": "é/😀"}, "query": {}}
    other["chat"][-3]["tool_calls"][0]["function"]["arguments"] = json.dumps(arguments)
    (tmp_path / "other").write_text(json.dumps(other))
    rows = loaded(tmp_path, SAMPLE, tmp_path / "other", format=format)
    assert [json.dumps(row) for row in rows] == (tmp_path / "sft.jsonl").read_text().splitlines()


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", "qwen3_5_think", "llama3_1", "glm4moe", "gptoss", "gemma4"])
def test_templates_render_the_arguments_once_and_unquoted(tmp_path, template):
    [row] = loaded(tmp_path, SAMPLE, drop_errors=True)
    text = tokenizer_with(template).apply_chat_template(row["messages"], tools=row["tools"], tokenize=False)
    assert (text.count(QUERY), '\\"query\\"' in text, "Run GraphQL" in text) == (1, False, True)


@pytest.mark.parametrize("format", ["messages", "prompt-completion"])
def test_the_trainer_learns_the_calls_and_the_answer_and_nothing_else(tmp_path, format):
    tokenizer = tokenizer_with("qwen2_5")
    config = SFTConfig(
        str(tmp_path),
        assistant_only_loss=format == "messages",
        max_length=None,
        max_steps=3,
        learning_rate=1e-2,
        per_device_train_batch_size=3,
        logging_steps=1,
        use_cpu=True,
        bf16=False,
        save_strategy="no",
        report_to="none",
    )
    rows = loaded(tmp_path, SAMPLE, format=format, drop_errors=True)
    trainer = SFTTrainer(random_model(), config, train_dataset=rows, processing_class=tokenizer)
    batch = trainer.data_collator(list(trainer.train_dataset))
    taught, seen = (tokenizer.decode(batch[key][batch[key] >= 0]) for key in ("labels", "input_ids"))
    calls = [("query_catalog", {"id": "table:app:main.accounts"}), ("execute_graphql", {"query": QUERY})]
    turns = [f"<tool_call>\n{json.dumps({'name': name, 'arguments': given})}\n</tool_call>" for name, given in calls]
    assert [turn.strip() for turn in taught.split("<|im_end|>")] == [*turns, "There are 37 accounts.", ""]
    assert ("Run GraphQL" in seen, '"count_id": 37' in seen, "Invalid tool call" in seen) == (True, True, False)
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert losses[-1] < losses[0]


def rendered(template, row):
    messages = row.get("messages") or row["prompt"] + row["completion"]
    return tokenizer_with(template).apply_chat_template(messages, tools=row["tools"], tokenize=False)


@pytest.mark.parametrize(
    ("template", "field", "opening"),
    [
        ("qwen3", "reasoning_content", "assistant\n<think>\n"),
        ("qwen3_8", "reasoning_content", "assistant\n<think>\n"),
        ("glm4moe", "reasoning_content", "<|assistant|>\n<think>"),
        ("gemma4", "reasoning_content", "<|channel>thought\n"),
        ("gptoss", "thinking", "<|channel|>analysis<|message|>"),
    ],
)
def test_a_thought_in_its_field_is_rendered_once_as_a_thought_before_its_call(tmp_path, template, field, opening):
    path = stored_chat(tmp_path / "in", turn("", CARD), turn("Counting.", COUNT, thought="I should count."), turn("37"))
    text = rendered(template, loaded(tmp_path, path, format="prompt-completion", reasoning_field=field)[1])
    assert (text.count("I should count."), opening + "I should count." in text, "Counting." in text) == (1, True, True)
    assert text.index("I should count.") < text.index(QUERY)


@pytest.mark.parametrize(("template", "field"), [("qwen3_8", "reasoning_content"), ("gptoss", "thinking")])
def test_a_whole_chat_renders_when_only_some_turns_have_a_thought(tmp_path, template, field):
    turns = turn("Looking.", CARD, thought="Look."), turn("", COUNT), turn("37", thought="That is all.")
    [row] = loaded(tmp_path, stored_chat(tmp_path / "in", *turns), reasoning_field=field)
    assert rendered(template, row).count("That is all.") == 1


@pytest.mark.parametrize("template", ["qwen3_8", "llama3_1", "gptoss", "gemma4"])
def test_split_calls_are_all_rendered_each_before_its_result(tmp_path, template):
    [row] = loaded(tmp_path, stored_chat(tmp_path / "in", turn("", CARD, COUNT), turn("37")), split_calls=True)
    text = rendered(template, row)
    places = [text.rindex(part) for part in ("main.accounts", "result of query_catalog", QUERY, "result of execute")]
    assert places == sorted(places)


def test_without_splitting_gpt_oss_loses_a_call_as_the_warning_says(tmp_path):
    [row] = loaded(tmp_path, stored_chat(tmp_path / "in", turn("", CARD, COUNT), turn("37")))
    assert QUERY not in rendered("gptoss", row)
