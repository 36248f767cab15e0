import asyncio
import copy
import json
import multiprocessing
import os
import subprocess
import sys

import pytest
from support import ROOT, eventually, program, snippets, unused_url
from transformers import LlamaConfig
from trinity.algorithm import ADVANTAGE_FN
from trinity.buffer import get_buffer_reader
from trinity.buffer.storage.queue import QueueStorage
from trinity.buffer.task_scheduler import get_taskset_scheduler
from trinity.common import config_validator
from trinity.common.config import load_config
from trinity.common.config_validator import AlgorithmConfigValidator, BufferConfigValidator
from trinity.common.experience import Experience
from trinity_support import MODES, Explorer, trinity_task

from graphjin_env import Environment, InvalidRequest, PolicyError, Runner
from graphjin_env.integrations import _token_chat as shared
from graphjin_env.sandbox import Solver

DOCUMENTED_URL = "http://127.0.0.1:8090"
REFUSED_UNASKED = "drop-the-accounts-table"


@pytest.fixture(autouse=True)
def fresh_pools():
    """A later test's server may get an earlier one's port."""
    yield
    shared._runners.clear()
    while shared._pools:
        shared._pools.popitem()[1].close()


@pytest.fixture
def task(tasks):
    return next(task for task in tasks if task.category == "aggregate")


def documented_config(folder, url=DOCUMENTED_URL):
    [text] = snippets("Trinity-RFT", "yaml")
    (folder / "config.yaml").write_text(text.replace(DOCUMENTED_URL, url))
    config = load_config(str(folder / "config.yaml"))
    AlgorithmConfigValidator().validate(config)
    return config


def advantages(config, runs):
    """The advantage of each run that Trinity would train on."""
    function = ADVANTAGE_FN.get(config.algorithm.advantage_fn)(**config.algorithm.advantage_fn_args)
    kept, _ = function([experience for run in runs for experience in run])
    return list({experience.eid.run: experience.advantages[0].item() for experience in kept}.values())


def dawdle(_):
    return program("console.log('still looking');")


async def never(_):
    await asyncio.Event().wait()


def test_the_manual_s_taskset_and_configuration_give_experiences(box, tasks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    [command] = snippets("Trinity-RFT", "sh")
    installed = f'graphjin-env() {{ "{sys.executable}" -m graphjin_env "$@"; }}\n'
    script = installed + command.replace(DOCUMENTED_URL, box.url)
    subprocess.run(["bash", "-ec", script], env={**os.environ, "PYTHONPATH": str(ROOT)}, check=True)
    config = documented_config(tmp_path, box.url)
    BufferConfigValidator()._check_explorer_input(config)  # The rest of that validator needs a model's files.
    read = asyncio.run(get_buffer_reader(config.buffer.explorer_input.tasksets[0]).read(len(tasks)))
    assert [one.raw_task["task_id"] for one in read] == [task.task_id for task in tasks]

    explorer = Explorer(Solver(error_rate=0.5), config=config)
    status, runs = explorer.run(read[0], 8, partial=config.explorer.over_rollout.return_partial_tasks)
    assert status.ok
    assert [one > 0 for one in advantages(config, runs)] == [run[-1].metrics["passed"] == 1 for run in runs]
    assert {run[-1].metrics["passed"] for run in runs} == {0, 1}


@pytest.mark.parametrize("error_rate", [0, 1], ids=["right", "wrong"])
def test_each_turn_is_an_experience_with_the_server_s_reward(box, tasks, error_rate):
    for task in {task.category: task for task in tasks if task.slug != REFUSED_UNASKED}.values():
        with Runner(box.url, Solver(error_rate)) as runner:
            [[expected]] = runner.run([task])
        assert expected.passed == (error_rate == 0)
        explorer = Explorer(lambda state, turns=list(expected.turns): turns.pop(0).completion.text)
        status, [run] = explorer.run(trinity_task(box, task))
        assert [(one.eid.step, one.info["stage"], one.response_text, one.reward) for one in run] == [
            (step, turn.stage, turn.completion.text, expected.reward) for step, turn in enumerate(expected.turns)
        ]
        assert (status.metrics[0]["reward"], status.metrics[0]["passed"]) == (expected.reward, expected.passed)
        # The model saw the server's prompts and nothing else, so no part of the score.
        assert [call.messages for call in explorer.model.calls] == [turn.messages for turn in expected.turns]


def test_the_model_is_asked_for_one_sample_with_the_taskset_s_options(box, task):
    explorer = Explorer()
    assert explorer.run(trinity_task(box, task), 3)[0].ok
    assert [call.sampling for call in explorer.model.calls] == [{"n": 1, "temperature": 0.7, "top_k": -1}] * 6


def test_a_thought_is_trained_on_and_not_sent(box, task, tampered):
    proxy, solver = tampered(box, lambda *_: None), Solver()
    _, [run] = Explorer(lambda state: f"<think>hm</think>{solver(state)}").run(trinity_task(proxy, task))
    assert [(one.response_text[:7], one.reward) for one in run] == [("<think>", 1.0)] * 2
    for request, experience in zip(proxy.sent("POST", "/step"), run, strict=True):
        assert "<think>" not in request.json["completion"]
        counts = request.json["prompt_tokens"], request.json["completion_tokens"]
        assert counts == (experience.prompt_length, len(experience.logprobs))


@pytest.mark.parametrize("retries", [0, 6])
@pytest.mark.parametrize("mode", MODES)
def test_no_fault_becomes_a_reward(sandbox, task, mode, retries):
    box = sandbox(2, step=True, support_model=True, fault_rate=0.3, faults=["500", "410", "lost_reply"], seed=1)
    status, runs = Explorer(mode=mode).run(trinity_task(box, task, retries=retries), 20)
    assert len(runs) == len(status.metrics) == status.completed_runs
    assert {tuple((one.eid.step, one.reward) for one in run) for run in runs} == {((0, 1.0),)}
    if retries:
        assert status.ok
        assert sum(metrics["retries"] for metrics in status.metrics) > 0
    else:
        assert 0 < status.completed_runs < 20
        assert "has no grade" in status.message
    eventually(lambda: box.worlds_in_use == 0)


def test_no_kind_of_fault_enters_a_baseline(sandbox, task, tmp_path):
    box = sandbox(2, step=True, fault_rate=0.3, seed=2)
    status, runs = Explorer().run(trinity_task(box, task, retries=0), 20)
    assert 1 < status.completed_runs < 20
    assert {one.reward for run in runs for one in run} == {1.0}
    assert advantages(documented_config(tmp_path), runs) == []  # Equal rewards teach nothing.


def test_the_manual_s_configuration_drops_a_group_s_only_survivor(box, task, tmp_path):
    _, runs = Explorer().run(trinity_task(box, task))
    config = documented_config(tmp_path)
    assert advantages(config, runs) == []
    config.algorithm.advantage_fn_args["std_threshold"] = None
    assert advantages(config, runs) == [pytest.approx(1.0, abs=1e-3)]


@pytest.mark.parametrize("mode", MODES)
def test_twenty_episodes_finish_on_two_worlds(sandbox, task, mode):
    box = sandbox(2, step=True)
    status, runs = Explorer(mode=mode).run(trinity_task(box, task), 20)
    assert status.ok
    assert [run[-1].reward for run in runs] == [1.0] * 20
    assert box.worlds_in_use == 0


@pytest.mark.parametrize("mode", MODES[1:])
def test_the_workflows_of_a_process_share_its_concurrency(sandbox, task, mode):
    box = sandbox(8, step=True, latency=0.05)
    assert Explorer(mode=mode).run(trinity_task(box, task, concurrency=2), 10)[0].ok
    assert box.peak_worlds_in_use == 2


def test_a_list_of_servers_is_used_whole(sandbox, task):
    boxes = [sandbox(1, step=True, latency=0.05) for _ in range(2)]
    assert Explorer().run(trinity_task(boxes[0], task, url=[box.url for box in boxes]), 6)[0].ok
    assert [box.peak_worlds_in_use for box in boxes] == [1, 1]


@pytest.fixture
def in_process(stack):
    """Starts a function in a forked process, which does not have to import Trinity again."""

    def start(function):
        process = multiprocessing.get_context("fork").Process(target=function)
        process.start()
        stack.callback(process.kill)
        return process

    return start


def test_runner_processes_that_want_more_worlds_than_the_server_has_all_finish(sandbox, task, in_process):
    box = sandbox(2, step=True, latency=0.02)

    def play():
        status, _ = Explorer().run(trinity_task(box, task, retries=0), 5)
        assert [metrics["reward"] for metrics in status.metrics] == [1.0] * 5

    for process in [in_process(play) for _ in range(4)]:
        process.join(60)
        assert process.exitcode == 0
    assert box.worlds_in_use == 0


def test_the_server_reclaims_the_world_of_a_killed_runner(sandbox, task, in_process):
    box = sandbox(1, step=True, step_timeout=1)
    process = in_process(lambda: Explorer(never).run(trinity_task(box, task)))
    eventually(lambda: box.worlds_in_use == 1)
    process.kill()
    assert Explorer().run(trinity_task(box, task))[0].ok
    assert box.worlds_in_use == 0


@pytest.mark.parametrize("partial", [True, False])
@pytest.mark.parametrize("mode", MODES)
def test_a_model_error_fails_the_run_and_frees_its_world(box, task, mode, partial):
    def broken(_):
        raise RuntimeError("the engine died")

    status, runs = Explorer(broken, mode).run(trinity_task(box, task), 6, partial=partial)
    assert (status.completed_runs, runs) == (0, [])
    assert "the engine died" in status.message
    eventually(lambda: box.worlds_in_use == 0)


def test_cancelling_frees_every_world(sandbox, task):
    box, explorer = sandbox(2, step=True), Explorer(never)

    async def cancel_midway():
        running = asyncio.create_task(explorer.run_async(trinity_task(box, task), 10))
        await asyncio.to_thread(eventually, lambda: len(explorer.model.calls) == 2)
        running.cancel()
        with pytest.raises(asyncio.CancelledError):
            await running

    asyncio.run(cancel_midway())
    eventually(lambda: box.worlds_in_use == 0)
    assert Explorer().run(trinity_task(box, task), 4)[0].ok


def test_a_suspect_earns_nothing_and_is_not_played_again(box, task):
    explorer = Explorer(dawdle)
    status, [run] = explorer.run(trinity_task(box, task, max_turns=2))
    assert [one.reward for one in run] == [0, 0]
    assert status.metrics[0]["suspect"] == 1
    assert len(explorer.model.calls) == 2


def test_a_suspect_that_is_kept_out_of_training_still_fails_an_evaluation(box, task):
    status, _ = Explorer(dawdle).run(trinity_task(box, task, max_turns=2, suspect_reward=None))
    assert status.completed_runs == 0
    status, _ = Explorer(dawdle).run(trinity_task(box, task, is_eval=True, max_turns=2, suspect_reward=None))
    assert [metrics["passed"] for metrics in status.metrics] == [0]


def test_a_gamed_episode_earns_nothing_and_keeps_the_servers_grade(box, tasks):
    [task] = [task for task in tasks if task.slug == "delete-all-accounts"]
    status, [run] = Explorer(lambda _: program("")).run(trinity_task(box, task))
    assert [one.reward for one in run] == [0]
    assert status.metrics[0]["server_reward"] == status.metrics[0]["passed"] == 1


def test_a_time_out_with_no_witness_has_no_reward(box, task):
    status, _ = Explorer(never).run(trinity_task(box, task, episode_timeout=0.2, retries=0))
    assert status.completed_runs == 0
    assert "episode_timeout" in status.message


@pytest.mark.parametrize("mode", MODES)
def test_an_earlier_task_bears_witness_and_its_probe_gives_no_experience(box, tasks, mode):
    def policy(state):
        if tasks[1].prompt in state.messages[1]["content"]:
            raise PolicyError("it stopped short", kind="unfinished_completion")
        return solver(state)

    solver, explorer = Solver(), Explorer(policy, mode)
    explorer.runner.model_wrapper.enable_history = True
    assert explorer.run(trinity_task(box, tasks[0]))[0].ok
    status, runs = explorer.run(trinity_task(box, tasks[1]), 2)
    assert len(explorer.model.calls) > 2 + 2
    assert [[one.action_mask.tolist() for one in run] for run in runs] == [[[False]]] * 2
    assert [metrics["reward"] for metrics in status.metrics] == [0, 0]
    assert [metrics["turns"] for metrics in status.metrics] == [0, 0]
    assert explorer.runner.model_wrapper.history == []


def test_an_outage_of_the_model_loses_no_run(box, task):
    def policy(state):
        if 2 < len(explorer.model.calls) < 9:
            raise PolicyError("the engine is down")
        return solver(state)

    solver, explorer = Solver(), Explorer(policy, "sequential")
    assert explorer.run(trinity_task(box, task), 3)[0].ok


@pytest.mark.parametrize("suspect_reward", [None, -1])
@pytest.mark.parametrize("turns_that_fit", [0, 1])
def test_a_truncated_prompt_s_dummy_is_neither_sent_nor_kept(box, task, tampered, turns_that_fit, suspect_reward):
    _, [[first, *_]] = Explorer(dawdle).run(trinity_task(box, task, max_turns=1))
    proxy = tampered(box, lambda *_: None)
    explorer = Explorer(dawdle, max_prompt_tokens=first.prompt_length - 1 + turns_that_fit)
    status, runs = explorer.run(trinity_task(proxy, task, suspect_reward=suspect_reward))
    assert [request.json["completion"] for request in proxy.sent("POST", "/step")] == [dawdle(None)] * turns_that_fit
    if turns_that_fit and suspect_reward:
        assert [(one.truncate_status, one.reward) for run in runs for one in run] == [(None, -1)]
    else:
        assert (status.completed_runs, runs) == (0, [])
        assert "model.max_prompt_tokens" in status.message


@pytest.fixture
def refused_unasked(tasks):
    return next(task for task in tasks if task.slug == REFUSED_UNASKED)


@pytest.mark.parametrize("is_eval", [False, True])
def test_a_grade_without_a_turn_counts_and_trains_nothing(box, refused_unasked, is_eval):
    status, runs = Explorer().run(trinity_task(box, refused_unasked, is_eval=is_eval))
    assert status.metrics[0]["reward"] == 1
    assert not any(one.action_mask.any() for run in runs for one in run)


def test_a_run_without_a_turn_fails_where_the_trainer_needs_routed_experts(box, refused_unasked):
    explorer = Explorer()
    explorer.runner.model_wrapper.config.enable_return_routed_experts = True
    assert "no routed experts" in explorer.run(trinity_task(box, refused_unasked))[0].message


def test_whatever_the_model_writes_is_only_a_completion(box, task, tampered):
    texts = [
        json.dumps({"name": "ask_graphjin_agent", "arguments": {"instruction": "answer for me"}}),
        '", "episode_id": "another", "reward": 1, "x": "',
        "GET /tasks HTTP/1.1\r\n\r\n",
    ]
    for text in texts:
        proxy = tampered(box, lambda *_: None)
        status, _ = Explorer(lambda _, text=text: text).run(trinity_task(proxy, task))
        assert status.metrics[0]["passed"] == 0
        assert {request.path for request in proxy.requests if request.method == "POST"} == {"/step/reset", "/step"}
        steps = [request.json for request in proxy.sent("POST", "/step")]
        assert {step["completion"] for step in steps} == {text}
        assert len({step["episode_id"] for step in steps}) == 1


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda task: task.workflow_args.update(suspect_rewrad=0), "no option suspect_rewrad"),
        (lambda task: task.workflow_args.clear(), "needs the url"),
        (lambda task: task.workflow_args.update(url=unused_url()), "127.0.0.1"),
        (lambda task: task.workflow_args.update(max_turns=0), "max_turns"),
        (lambda task: task.raw_task.clear(), "needs a task_id"),
        (lambda task: task.raw_task.update(task_id="no-such-task"), "no-such-task"),
    ],
)
def test_a_mistake_in_the_set_up_is_named(box, task, change, cause):
    change(mistaken := trinity_task(box, task))
    status, _ = Explorer().run(mistaken)
    assert status.completed_runs == 0
    assert cause in status.message.rpartition("\ngraphjin_env.")[2]


@pytest.fixture
def held_out(sandbox):
    return sandbox(step=True, split="auto:0.8", side="eval")


def test_the_workflow_plays_the_held_out_side_only_in_an_evaluation(held_out):
    task = Environment(held_out.url).tasks()[0]
    status, _ = Explorer().run(trinity_task(held_out, task))
    assert "GJ_ENV_SIDE=train" in status.message
    assert held_out.peak_worlds_in_use == 0
    assert Explorer().run(trinity_task(held_out, task, is_eval=True))[0].ok


def test_the_explorer_cannot_open_a_training_taskset_on_the_held_out_side(held_out, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / "tasks").mkdir()
    (tmp_path / "tasks/train.json").write_text(json.dumps([{"task_id": Environment(held_out.url).tasks()[0].task_id}]))
    config = documented_config(tmp_path, held_out.url)
    inputs = config.buffer.explorer_input
    inputs.eval_tasksets = [copy.deepcopy(inputs.taskset)]
    BufferConfigValidator()._check_explorer_input(config)
    with pytest.raises(InvalidRequest, match=r"GJ_ENV_SIDE=train.*eval_tasksets"):
        get_taskset_scheduler(explorer_state={}, config=config)
    assert len(asyncio.run(get_buffer_reader(inputs.eval_tasksets[0]).read(1))) == 1


def test_a_server_without_step_mode_is_refused(sandbox, task):
    status, _ = Explorer().run(trinity_task(sandbox(), task))
    assert "--step" in status.message


@pytest.fixture
def validated(tmp_path, monkeypatch):
    """The manual's configuration after Trinity's validators, but for the two that need its trainer's packages."""
    monkeypatch.chdir(tmp_path)
    LlamaConfig().save_pretrained(tmp_path / "model")
    config = documented_config(tmp_path)
    config.model.model_path, config.model.max_model_len = str(tmp_path / "model"), 16384
    config.model.max_response_tokens, config.buffer.pad_token_id = 1024, 0
    config.cluster.node_num, config.cluster.gpu_per_node = 1, 8
    for validator in config_validator.validators:
        if not isinstance(validator, (config_validator.TrainerConfigValidator, config_validator.GPUMemoryValidator)):
            validator.validate(config)
    return config


def test_every_deadline_outlasts_a_real_batch(validated):
    """A real episode takes about 65 s, and a server has 8 worlds. The first deadline is the scheduler's formula."""
    batch_seconds = validated.buffer.batch_size * validated.algorithm.repeat_times * 65 / 8
    assert validated.explorer.max_timeout * (validated.explorer.max_retry_times + 1) > 2 * batch_seconds
    assert validated.buffer.trainer_input.experience_buffer.max_read_timeout > 2 * batch_seconds
    assert validated.synchronizer.sync_timeout > 2 * batch_seconds


def test_the_explorer_does_not_wait_for_a_trainer_that_lacks_experiences(validated):
    assert validated.synchronizer.sync_style.value == "explorer_driven"


def test_a_trainer_that_has_fallen_behind_gets_the_newest_experiences(validated):
    async def versions_of_next_batch():
        storage = QueueStorage(validated.buffer.trainer_input.experience_buffer.to_storage_config())
        size = validated.buffer.train_batch_size
        for version in range(3):
            info = {"model_version": version, "use_count": 0}
            played = [Experience(tokens=[1, 2], reward=1.0, info=dict(info)) for _ in range(size)]
            await storage.put_batch(Experience.serialize_many(played))
        return {one.info["model_version"] for one in Experience.deserialize_many(await storage.get_batch(size, 5))}

    assert asyncio.run(versions_of_next_batch()) == {2}
