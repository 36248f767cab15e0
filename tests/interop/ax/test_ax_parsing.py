"""Our verdict on what a stage can parse, against Ax's own: whether it asks that stage again."""

import json
import random

import pytest
from support import fetch, program

from graphjin_env._core.types.stages import parse_problem

VALUES = ["final('x')", "answered", "blocked", "error", "Answered", "done", "", " ", 5, None, True, ["a"], {"a": 1}]
LABELS = ["javascriptCode", "Javascript Code", "JavaScript Code", "status", "Status", "answer", "Answer", "Data"]
WRAPPERS = [
    *["{}"] * 8,
    *["```json\n{}\n```", "Sure!\n{}", "{}\nDone.", "<think>Hm.</think>{}", "[{}]", "{0}{0}"],
    *[" \n{}\n", "\ufeff{}", "\xa0{}\u3000", "\x1c{}", "{}\x1c"],
]


def completion(stage, rng):
    right = {"javascriptCode": "final('x')"} if stage == "executor" else {"status": "answered", "answer": "8"}
    fields = {key: value for key, value in right.items() if rng.random() < 0.9}
    fields |= {rng.choice([*LABELS, "data", "extra"]): rng.choice(VALUES) for _ in range(rng.randint(0, 2))}
    if rng.random() < 0.6:
        text = json.dumps(fields, indent=rng.choice([None, 1]))
    else:
        text = rng.choice(["\n", "\n", "\r\n  ", " "]).join(f"{key}: {value}" for key, value in fields.items())
    text = rng.choice(WRAPPERS).format(text)
    return text[: rng.randint(0, len(text))] if rng.random() < 0.1 else text


@pytest.mark.parametrize("stage", ["executor", "responder"])
def test_our_verdict_equals_axs(sandbox, stage):
    url, rng, verdicts = sandbox(step=True, engine="ax").url, random.Random(stage), []
    for _ in range(200):
        text = completion(stage, rng)
        episode_id = fetch(url, "POST", "/step/reset", {})[1]["episode_id"]
        for sent in [text] if stage == "executor" else [program("final('x')"), text]:
            state = fetch(url, "POST", "/step", {"episode_id": episode_id, "completion": sent})[1]
        fetch(url, "DELETE", f"/step/{episode_id}")
        asked_again = not state["done"] and len(state["observation"]["messages"]) > 2
        assert (parse_problem(stage, text) is not None) == asked_again, text
        verdicts.append(asked_again)
    assert 50 < sum(verdicts) < 150
