"""A tiny model behind vLLM's routes. It restarts in no time, where the real one, in the vllm suite, takes a minute."""

import json
import threading
import time
import zlib
from types import SimpleNamespace

import torch
from support import HANG_UP, Peer, chat
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

from graphjin_env.sandbox import Solver

VOCABULARY = 64
NO_PROGRAM = json.dumps({"javascriptCode": "final({status: 'error'})"})


def tiny_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, initializer_range=0.1, **sizes))


def token_ids(messages):
    return [zlib.crc32(word.encode()) % VOCABULARY for message in messages for word in message["content"].split()]


@torch.no_grad()
def sample(model, prompt):
    """Two to four tokens, and their logprobs."""
    tokens, logprobs = [], []
    while not tokens or len(tokens) < 2 + tokens[0] % 3:
        distribution = torch.distributions.Categorical(logits=model(torch.tensor([prompt + tokens])).logits[0, -1])
        token = distribution.sample()
        tokens.append(token.item())
        logprobs.append(distribution.log_prob(token).item())
    return tokens, logprobs


class ModelServer(Peer):
    """A completion whose first token is even reads as the task's solution, and any other as giving up."""

    def __init__(self, folder):
        self._first_folder, self._changed = folder, threading.Condition()
        self._held_from = None
        self.calls_held = 0
        self._start(after=0)
        super().__init__(self._respond)

    def hold_calls(self, from_version):
        """Keep the calls to this version and later ones waiting, so that a test can strike in the middle of a batch."""
        with self._changed:
            self._held_from, self.calls_held = from_version, 0
            self._changed.notify_all()

    def restart(self):
        """It is away for a few seconds, and comes back with the weights that it was started with."""
        with self._changed:
            self.drop_connections()
            self._start(after=3)
            self._changed.notify_all()

    def _start(self, after):
        self._model = AutoModelForCausalLM.from_pretrained(self._first_folder)
        self._label, self._paused, self._up_at = "default", False, time.monotonic() + after

    def _is_holding(self):
        return self._held_from is not None and self._label != "default" and int(self._label) >= self._held_from

    def _respond(self, request):
        path = request.path.partition("?")[0]
        with self._changed:
            if time.monotonic() < self._up_at:
                return HANG_UP
            if path == "/v1/chat/completions":
                return self._complete(request.json["messages"], request.json.get("return_weight_versions"))
            if path == "/v1/models":
                return {"data": [{"owned_by": "vllm", "root": str(self._first_folder)}]}
            if path == "/collective_rpc":
                self._model = AutoModelForCausalLM.from_pretrained(request.json["kwargs"]["weights_path"])
            elif path == "/update_weight_version":
                self._label = request.json["new_version"]
            elif path in ("/pause", "/resume"):
                self._paused = path == "/pause"
                self._changed.notify_all()
            return {}

    def _complete(self, messages, names_its_weights):
        while self._paused or self._is_holding():
            self.calls_held += self._is_holding()
            self._changed.wait()
        prompt = token_ids(messages)
        tokens, logprobs = sample(self._model, prompt)
        return chat(
            NO_PROGRAM if tokens[0] % 2 else Solver()(SimpleNamespace(stage="executor", messages=messages)),
            prompt_token_ids=prompt,
            token_ids=tokens,
            logprobs={"content": [{"logprob": logprob} for logprob in logprobs]},
            weight_versions=[{"version": self._label, "start": 0, "end": len(tokens)}] if names_its_weights else None,
        )
