"""`RolloutLoop` under TRL's own `AsyncRolloutLoop`. `AsyncGRPOTrainer` itself needs CUDA."""

import contextlib
import itertools
import multiprocessing
import queue
import threading
from collections import defaultdict
from statistics import mean, pstdev

import pytest
import torch
from accelerate import PartialState
from interop.servers.launch import MODEL
from interop.servers.scripted import dawdle, in_two_turns, miscount
from interop.servers.tiny_model import logprobs
from interop.trl.trl_support import REFUSAL, find_task, tokenizer
from support import eventually, program, snippets
from transformers import AutoModelForCausalLM
from trl import AsyncGRPOConfig
from trl.trainer.async_grpo_trainer import AsyncRolloutWorker, RolloutSample

from graphjin_env import Environment, OpenAIPolicy, PolicyError, Runner
from graphjin_env.integrations.trl import task_dataset
from graphjin_env.integrations.trl_async import RolloutLoop
from graphjin_env.sandbox import Solver
from graphjin_env.training import load_weights


@pytest.fixture
def box(sandbox):
    return sandbox(2, step=True, support_model=True)


def arguments(vllm, tasks, out, reward_funcs=(), **config):
    defaults = {"num_generations": 4, "max_concurrent_rollouts": 4, "max_completion_length": 512}
    return {
        "config": AsyncGRPOConfig(str(out), use_cpu=True, bf16=False, vllm_server_base_url=vllm, **defaults | config),
        "model_name": MODEL,
        "dataset": task_dataset(tasks),
        "reward_funcs": list(reward_funcs),
        "processing_class": tokenizer(),
        "eos_token_ids": [tokenizer().eos_token_id],
    }


class Running:
    """A loop on a thread of this process. `groups` gets each group that it scores."""

    def __init__(self, loop_class, arguments):
        PartialState()
        self.groups, self.samples, self.errors, self.metrics = [], queue.Queue(), queue.Queue(), queue.Queue()
        self.loop = loop_class(
            **arguments,
            rollout_buffer=self.samples,
            model_version_value=multiprocessing.Value("i", 0),
            token_allowance=multiprocessing.Value("q", 2**62),
            heartbeat_value=multiprocessing.Value("d", 0),
            failed_event=threading.Event(),
            exception_info_queue=self.errors,
            metrics_queue=self.metrics,
        )
        compute = self.loop.compute_advantages
        self.loop.compute_advantages = lambda group: (compute(group), self.groups.append(group))[0]
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def _run(self):
        with contextlib.suppress(Exception):  # The loop has put it in `errors`.
            self.loop._run()

    def collect(self, groups):
        """Stop after so many groups, and return the rows of each, by its id."""
        eventually(lambda: len(self.groups) >= groups or not self.errors.empty())
        assert self.errors.empty(), self.errors.get()[2]
        self.loop._loop.call_soon_threadsafe(self.loop._stop_event.set)
        self._thread.join(60)
        rows = defaultdict(list)
        for item in self.samples.queue:
            if isinstance(item, RolloutSample):
                rows[item.group_id].append(item)
        return rows

    def logged(self, name):
        """The pairs that TRL adds up for a metric."""
        return {figures[name] for figures in self.metrics.queue if name in figures}

    def failure(self):
        self._thread.join(60)
        return self.errors.get_nowait()[1]


@pytest.fixture
def run(scripted, tasks, tmp_path):
    def run(box, attributes=None, chosen=tasks[:5], **options):
        loop_class = type("Loop", (RolloutLoop,), {"url": box.url, **(attributes or {})})
        return Running(loop_class, arguments(scripted.url, chosen, tmp_path, **options))

    return run


@pytest.mark.parametrize(("policy", "passes"), [(Solver(), True), (miscount, False)])
def test_twenty_episodes_on_two_worlds_get_the_servers_rewards(box, tasks, scripted, run, policy, passes):
    scripted.policy = policy
    running = run(box)
    running.collect(5)
    with Runner(box.url, policy) as runner:
        expected = {group.task.task_id: group.rewards for group in runner.run(tasks[:5], n=4)}
    assert [group.rollout_rewards for group in running.groups] == [expected[one.prompts[0]] for one in running.groups]
    assert (box.peak_worlds_in_use, box.worlds_in_use) == (2, 0)
    assert running.logged("graphjin/pass_rate") == {(passes, 1)}


@pytest.mark.parametrize(
    "reward_funcs", [[], [lambda prompts, **_: [0.0] * len(prompts)]], ids=["alone", "with another"]
)
def test_every_turn_has_its_episodes_advantage_and_no_fault_enters_a_baseline(sandbox, scripted, run, reward_funcs):
    scripted.policy = in_two_turns(Solver(), miscount)
    box = sandbox(2, step=True, support_model=True, fault_rate=0.3, faults=["outage", "500"])
    running = run(box, {"runner_options": {"retries": 0}}, num_generations=8, reward_funcs=reward_funcs)
    rows = running.collect(5)
    trained = [group for group in running.groups if group.group_id in rows]
    assert any(None in group.rollout_rewards for group in trained)
    for group in trained:
        rewards = [reward for reward in group.rollout_rewards if reward is not None]
        expected = [
            (reward - mean(rewards)) / pstdev(rewards)
            for reward, turns in zip(group.rollout_rewards, group.completions, strict=True)
            for _ in turns
        ]
        assert len(expected) > len(rewards)
        assert [row.advantage for row in rows[group.group_id]] == pytest.approx(expected, abs=1e-5)
    eventually(lambda: box.worlds_in_use == 0)


def test_only_the_chosen_stage_is_trained(sandbox, run):
    box, counts = sandbox(2, step=True), []
    for stage in "executor", "all":
        running = run(box, {"stage": stage})
        running.collect(1)
        counts.append(len(running.groups[0].completions[0]))
    assert counts[1] == counts[0] + 1


@pytest.mark.parametrize(
    ("options", "reward"), [({}, 0), ({"suspect_reward": None}, None)], ids=["default", "kept out"]
)
def test_a_suspect_fails_in_the_pass_rate_whatever_it_earns(box, scripted, run, options, reward):
    scripted.policy = dawdle
    running = run(box, {"runner_options": {"max_turns": 2, **options}})
    running.collect(1)
    assert running.groups[0].rollout_rewards == [reward] * 4
    assert running.logged("graphjin/pass_rate") == {(0, 1)}


def test_a_gamed_episode_earns_nothing_and_the_servers_reward_is_logged(box, scripted, run):
    scripted.policy = lambda state: program("")
    running = run(box, chosen=[find_task(box.url, REFUSAL)])
    running.collect(1)
    assert running.groups[0].rollout_rewards == [0] * 4
    assert running.logged("graphjin/server_reward") == {(1, 1)}


def test_a_suspect_with_no_turn_is_in_the_baseline_and_its_probe_is_in_no_row(sandbox, tasks, run):
    async def complete(self, state):
        repeats.append(state.repeat)
        if state.repeat and next(calls) % 2:
            raise PolicyError("it stopped short", kind="unfinished_completion")
        return await RolloutLoop._complete(self, state)

    box, repeats, calls = sandbox(1, step=True, support_model=True), [], itertools.count()
    running = run(box, {"_complete": complete}, tasks[:1], num_generations=2, max_concurrent_rollouts=1)
    rows = running.collect(2)
    assert 0 in repeats
    assert running.groups[0].rollout_rewards == [1, 0]
    assert [row.advantage for row in rows[running.groups[0].group_id]] == pytest.approx([1])


def test_a_refusal_from_vllm_ends_the_loop_and_frees_the_worlds(box, scripted, run):
    scripted.sample = lambda prompt: (400, {"error": "no such option"})
    assert "no such option" in run(box).failure()
    assert box.peak_worlds_in_use
    assert box.worlds_in_use == 0


@pytest.mark.parametrize(
    ("attributes", "config", "cause"),
    [
        ({"url": ""}, {}, "must set `url`"),
        ({"stage": "planner"}, {}, "stage must be"),
        ({}, {"max_completion_length": 8190}, "--max-model-len"),
    ],
)
def test_a_mistake_in_the_set_up_is_named(box, run, attributes, config, cause):
    assert cause in run(box, attributes, **config).failure()
    assert box.worlds_in_use == 0


def test_the_held_out_side_ends_the_loop_before_any_episode(sandbox, run):
    held_out = sandbox(2, step=True, split="auto:0.8", side="eval")
    assert "GJ_ENV_SIDE=train" in run(held_out, chosen=Environment(held_out.url).tasks()).failure()
    assert held_out.peak_worlds_in_use == 0


def test_by_default_no_more_rollouts_wait_than_there_are_worlds(box, run):
    async def generate_one(self, *arguments, **options):
        open_rollouts.append(None)
        counts.append(len(open_rollouts))
        try:
            return await RolloutLoop.generate_one(self, *arguments, **options)
        finally:
            open_rollouts.pop()

    open_rollouts, counts = [], []
    default = AsyncGRPOConfig.max_concurrent_rollouts
    run(box, {"generate_one": generate_one}, max_concurrent_rollouts=default).collect(5)
    assert max(counts) == 4


def test_the_manuals_loop_samples_from_the_real_vllm_in_trls_own_process(box, server, start, tmp_path, monkeypatch):
    PartialState()
    load_weights(OpenAIPolicy(server, MODEL), start, version=0)
    [code] = snippets("TRL's async trainer")
    (tmp_path / "manuals_loop.py").write_text(code.replace("http://127.0.0.1:8090", box.url))
    monkeypatch.syspath_prepend(tmp_path)
    from manuals_loop import Trainer

    given = arguments(server, [find_task(box.url, REFUSAL)], tmp_path, num_generations=8, max_completion_length=24)
    worker = AsyncRolloutWorker(loop_cls=Trainer.loop_cls, **given)
    worker.start()
    try:
        while not isinstance(sample := worker.rollout_buffer.get(timeout=300), RolloutSample):
            pass
    finally:
        worker.stop()
    ids, first = sample.input_ids.tolist(), sample.completion_mask.tolist().index(1)
    with torch.no_grad():
        expected = logprobs(AutoModelForCausalLM.from_pretrained(start), ids[:first], ids[first:]).tolist()
    assert sample.old_log_probs[first:].tolist() == pytest.approx(expected, abs=1e-3)
    assert sample.advantage != 0
    assert box.worlds_in_use == 0
