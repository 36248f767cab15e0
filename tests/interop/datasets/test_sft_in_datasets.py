"""SFT records through the loader and the chat template that a trainer uses."""

import json

import datasets
import numpy as np
import pytest
import transformers
from support import SAMPLES, jsonl

from graphjin_env.evaluation import compare
from graphjin_env.sft import convert


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.mark.parametrize("format", ["messages", "prompt-completion"])
def test_records_load_and_render(tmp_path, tokenizer, format):
    awkward = jsonl((SAMPLES / "export.jsonl").read_text())[0] | {"reward": 1}
    awkward["steps"][0]["program"] += " // \ud83d \u2028 é 😀"
    (tmp_path / "awkward.jsonl").write_text(json.dumps(awkward))
    inputs = [tmp_path / "awkward.jsonl", SAMPLES / "export.jsonl", SAMPLES / "run-v1-step.jsonl"]
    summary = convert(inputs, tmp_path / "sft.jsonl", format=format)

    rows = datasets.load_dataset("json", data_files=str(tmp_path / "sft.jsonl"), split="train", cache_dir=tmp_path)
    assert len(rows) == summary.records == 7
    assert rows.to_list() == jsonl((tmp_path / "sft.jsonl").read_text())
    for row in rows:
        *prompt, answer = row["messages"] if format == "messages" else row["prompt"] + row["completion"]
        asked = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=False)
        whole = tokenizer.apply_chat_template([*prompt, answer], return_dict=False)
        assert whole[: len(asked)] == asked
        taught = tokenizer.decode(whole[len(asked) :], skip_special_tokens=True)
        assert json.loads(taught) == json.loads(answer["content"])


def test_numpys_numbers_are_options(tmp_path):
    record = jsonl((SAMPLES / "export.jsonl").read_text())[0] | {"reward": 0.1}
    (tmp_path / "in").write_text(json.dumps(record) * 3)
    assert convert(tmp_path / "in", tmp_path / "out", min_reward=np.float32(0.1), best_of=np.int64(2)).episodes == 2
    log = SAMPLES / "run-v1-step.jsonl"
    assert compare(log, log, force=np.True_).difference == 0
