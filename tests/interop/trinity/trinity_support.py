"""Trinity's own WorkflowRunner, in this process, with a scripted model where its Ray actor would be."""

import asyncio
import inspect
from types import SimpleNamespace
from unittest.mock import patch

import torch
from trinity.common.config import Config, GenerationConfig
from trinity.common.experience import Experience, group_by
from trinity.common.models.model import BaseInferenceModel
from trinity.common.workflows import Task
from trinity.explorer.workflow_runner import WorkflowRunner

from graphjin_env.integrations.trinity import GraphJinWorkflow
from graphjin_env.sandbox import Solver

MODES = ["sequential", "asynchronous", "multi-threading"]


class ByteTokenizer:
    def __call__(self, text, **_):
        return {"input_ids": torch.tensor([list(text.encode())])}

    def decode(self, ids):
        return bytes(ids).decode(errors="replace")


class ScriptedModel(BaseInferenceModel):
    """Answers with `policy`, after Trinity's own prompt truncation. `calls` has each prompt and its options."""

    def __init__(self, config, policy):
        super().__init__(config)
        self.tokenizer, self.policy, self.calls = ByteTokenizer(), policy, []

    async def chat(self, messages, lora_request=None, **sampling):
        self.calls.append(SimpleNamespace(messages=messages, sampling=sampling))
        prompt = "\n".join(message["content"] for message in messages)
        ids, fits = self._handle_prompt_truncation(prompt, **sampling)
        if not fits:
            return ids
        stage = "responder" if "\nDraft: " in messages[1]["content"] else "executor"
        text = self.policy(SimpleNamespace(stage=stage, messages=messages))
        text = await text if inspect.isawaitable(text) else text
        sampled = list(text.encode())
        fields = {"prompt_length": len(ids), "prompt_text": prompt, "response_text": text}
        return [
            Experience(tokens=ids + sampled, logprobs=[-0.5] * len(sampled), **fields) for _ in range(sampling["n"])
        ]

    async def get_model_version(self):
        return 0

    async def sync_model_weights(self, *_):
        raise NotImplementedError


class Explorer:
    """One WorkflowRunner and its model."""

    def __init__(self, policy=None, mode="asynchronous", max_prompt_tokens=None, config=None):
        config = config or Config()
        config.explorer.concurrent_mode = mode
        settings = config.explorer.rollout_model
        settings.model_path, settings.max_prompt_tokens = "scripted", max_prompt_tokens
        settings.enable_prompt_truncation = config.model.enable_prompt_truncation
        self.model = ScriptedModel(settings, policy or Solver())
        methods = {name: SimpleNamespace(remote=getattr(self.model, name)) for name in ("chat", "get_model_version")}
        with patch("ray.get_actor", return_value=SimpleNamespace(**methods)):
            self.runner = WorkflowRunner(config, 0)

    async def run_async(self, task, n=1, *, partial=True):
        """Trinity's status, and the experiences of each run that completed."""
        task.rollout_args.n = n  # as its scheduler does
        running = self.runner.run_task(task, "0", repeat_times=n, collect_partial_runs=partial)
        status, payload = await asyncio.wait_for(running, 60)
        return status, list(group_by(Experience.deserialize_many(payload), "run").values()) if payload else []

    def run(self, task, n=1, **options):
        return asyncio.run(self.run_async(task, n, **options))


def trinity_task(server, task, *, is_eval=False, **workflow_args):
    return Task(
        workflow=GraphJinWorkflow,
        raw_task={"task_id": task.task_id},
        workflow_args={"url": server.url, **workflow_args},
        rollout_args=GenerationConfig(temperature=0.7),
        is_eval=is_eval,
        batch_id=0,
        task_id=0,
    )
