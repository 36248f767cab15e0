"""verl's own configuration, dataset, workers, client, buffers and advantages, around a store and an engine of ours."""

import asyncio
import inspect
import shlex
import uuid
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
import transfer_queue
import verl
from hydra import compose, initialize_config_dir
from interop.servers.scripted import reply_ids, tokenizer
from support import snippets
from verl.protocol import DataProto
from verl.trainer.ppo.v1.agent_loop_tq import AgentLoopManagerTQ, AgentLoopWorkerTQ
from verl.trainer.ppo.v1.replay_buffer import ReplayBuffer, ReplayBufferAsync
from verl.trainer.ppo.v1.utils import compute_advantage_for_multi_trajectories
from verl.utils import tensordict_utils
from verl.utils.dataset.rl_dataset import RLHFDataset, collate_fn
from verl.utils.import_utils import load_class_from_fqn
from verl.workers.rollout.llm_server import LLMServerClient
from verl.workers.rollout.replica import TokenOutput


def documented_config(model, *overrides):
    [command] = snippets("verl", "sh")
    documented = [word for word in shlex.split(command.replace("\\\n", " ")) if "=" in word]
    with initialize_config_dir(str(Path(verl.__file__).parent / "trainer/config"), version_base=None):
        ours = [f"actor_rollout_ref.model.path={model}", "actor_rollout_ref.rollout.name=vllm", *overrides]
        return compose("ppo_trainer", [*documented, *ours])


class Store:
    """It stands in for TransferQueue, which needs Ray."""

    def __init__(self, patch):
        self.tags, self.fields = defaultdict(dict), {}
        for name in "init", "async_kv_put", "async_kv_batch_put", "kv_list", "kv_clear":
            patch(transfer_queue, name, getattr(self, name))

    def init(self):
        pass

    async def async_kv_put(self, key, partition_id, tag):
        self.tags[partition_id].setdefault(key, {}).update(tag)

    async def async_kv_batch_put(self, keys, fields, tags, partition_id):
        self.tags[partition_id].update(zip(keys, tags, strict=True))
        self.fields.update({key: {name: fields[name][i] for name in fields.keys()} for i, key in enumerate(keys)})  # noqa: SIM118

    def kv_list(self):
        return self.tags

    def kv_clear(self, partition_id, keys):
        for key in keys:
            del self.tags[partition_id][key]


class Engine:
    """The load balancer and one server. `sample(prompt)` gives the tokens, or a whole TokenOutput."""

    def __init__(self, policy):
        self.policy, self.requests = policy, []
        self.sample = lambda prompt: reply_ids(self.policy, prompt)
        server = SimpleNamespace(generate=SimpleNamespace(remote=self._generate))
        self.acquire_server = SimpleNamespace(remote=lambda **_: asyncio.sleep(0, ("server", server)))
        self.release_server = SimpleNamespace(remote=lambda **_: None)
        self.require_acquire_fields = self.require_release_fields = SimpleNamespace(remote=lambda: asyncio.sleep(0, []))

    async def _generate(self, prompt_ids, sampling_params, **_):
        self.requests.append(sampling_params)
        tokens = self.sample(prompt_ids)
        tokens = await tokens if inspect.isawaitable(tokens) else tokens
        if isinstance(tokens, TokenOutput):
            return tokens
        fields = {"log_probs": [-0.5] * len(tokens), "stop_reason": "completed", "extra_fields": {"global_steps": 7}}
        return TokenOutput(token_ids=tokens, **fields)


async def start_batch(config, engine, store, path, *, validate=False):
    """Hand every row of the dataset to the manager, as the trainer does. Return the tasks that its workers start."""

    def play(chunk):
        """A worker takes seconds to build, so only one that gets rows is built."""
        workers.append(AgentLoopWorkerTQ.__ray_metadata__.modified_class(config, client))
        return workers[-1].generate_sequences(chunk)

    agents, client, workers, calls = config.actor_rollout_ref.rollout.agent, LLMServerClient(config, engine), [], []
    name = agents.get("agent_loop_manager_class")
    manager = (load_class_from_fqn(name) if name else AgentLoopManagerTQ)(config, client)
    manager.agent_loop_workers = [SimpleNamespace(generate_sequences=SimpleNamespace(remote=play))] * agents.num_workers
    dataset = RLHFDataset([str(path)], tokenizer(), config.data)
    rows = collate_fn([dataset[i] for i in range(len(dataset))])
    rows["uid"] = np.array([str(uuid.uuid4()) for _ in range(len(dataset))], dtype=object)
    batch = tensordict_utils.get_tensordict(rows)
    tensordict_utils.assign_non_tensor_data(batch, "global_steps", 8)
    if validate:
        tensordict_utils.assign_non_tensor_data(batch, "validate", True)
    for uid in rows["uid"]:
        store.tags["val" if validate else "train"][uid] = {"is_prompt": True, "status": "pending", "global_steps": 8}
    with patch("ray.get", calls.extend):
        manager.generate_sequences(batch)
    await asyncio.gather(*calls)
    return [task for worker in workers for task in worker.background_tasks]


def sample_batch(config, store, size, partition="train", mode="sync"):
    """The episodes that verl would train on, by group. Each has its rows' advantages."""
    buffer = (ReplayBuffer if mode == "sync" else ReplayBufferAsync)(mode, {}, 8, "drop", {})
    meta, _ = buffer.sample(global_steps=8, partition_id=partition, batch_size=size)
    rows = [store.fields[key] for key in meta.keys]

    def padded(name):
        return torch.nn.utils.rnn.pad_sequence([row[name] for row in rows], batch_first=True)

    data = DataProto.from_dict(
        {"token_level_rewards": padded("rm_scores"), "response_mask": padded("response_mask")},
        {"uid": np.array([key.split("_")[0] for key in meta.keys], dtype=object)},
    )
    estimator = config.algorithm.adv_estimator
    data = compute_advantage_for_multi_trajectories(data, meta.keys, estimator, norm_adv_by_std_in_grpo=False)
    groups = defaultdict(dict)
    for key, tag, row, advantages in zip(meta.keys, meta.tags, rows, data.batch["advantages"], strict=True):
        uid, session, _ = key.split("_")
        episode = SimpleNamespace(reward=row["rm_scores"].sum().item(), advantages=[], rows=[], tag=tag)
        episode = groups[uid].setdefault(session, episode)
        episode.advantages.append(advantages[0].item())
        episode.rows.append(row)
    return [list(group.values()) for group in groups.values()]
