"""The sandbox's Solver as an engine that takes and gives SmolLM2's token ids."""

import itertools
import json
import re
from functools import cache
from types import SimpleNamespace

from support import program
from transformers import AutoTokenizer

from graphjin_env.sandbox import Solver


@cache
def tokenizer():
    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


def reply_ids(policy, prompt_ids):
    """What `policy` answers to the chat in these ids, with the stop token."""
    turns = re.findall(r"(?s)<\|im_start\|>(\w+)\n(.*?)<\|im_end\|>", tokenizer().decode(prompt_ids))
    messages = [{"role": role, "content": content} for role, content in turns]
    stage = "responder" if "\nDraft: " in messages[1]["content"] else "executor"
    return [*tokenizer().encode(policy(SimpleNamespace(stage=stage, messages=messages))), tokenizer().eos_token_id]


def miscount(state):
    """A policy that works as the Solver does, and then always gives the same wrong answer."""
    work = json.loads(Solver()(state))["javascriptCode"].partition("final(")[0].removesuffix("await ")
    return program(work + "final({status: 'answered', answer: 'It is 99999.'});")


def in_two_turns(*policies):
    """A policy that first only looks. The `policies` take turns to give the second reply."""
    finishers = itertools.cycle(policies)
    return lambda state: next(finishers)(state) if "still looking" in str(state.messages) else dawdle(state)


def dawdle(state):
    return program("console.log('still looking');")
