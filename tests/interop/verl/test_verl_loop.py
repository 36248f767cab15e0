import asyncio
from statistics import mean

import pytest
import yaml
from interop.servers.scripted import dawdle, in_two_turns, miscount, reply_ids, tokenizer
from support import eventually, program, snippets
from transformers import LlamaConfig
from verl.workers.rollout.replica import TokenOutput
from verl_support import Engine, Store, documented_config, sample_batch, start_batch

from graphjin_env import Environment, InvalidRequest, PolicyError, Runner
from graphjin_env.integrations import _token_chat
from graphjin_env.integrations import verl as port
from graphjin_env.sandbox import Solver
from graphjin_env.training import Collector

ROLLOUT = "actor_rollout_ref.rollout"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    LlamaConfig(architectures=["LlamaForCausalLM"]).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def box(sandbox):
    box = sandbox(2, step=True, support_model=True)
    yield box
    assert box.worlds_in_use == 0


@pytest.fixture
def engine():
    return Engine(Solver())


@pytest.fixture
def store(monkeypatch):
    return Store(monkeypatch.setattr)


@pytest.fixture
def start(model, engine, store, tmp_path, monkeypatch):
    """Writes the manual's files, and gives the configuration and a coroutine that starts one batch."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")

    def start(box, tasks, *overrides, validate=False, **options):
        [loop] = yaml.safe_load(snippets("verl", "yaml")[0])
        loop = {name: loop[name] for name in loop.keys() - {"eval_url"}} | {"url": box.url} | options
        (tmp_path / "graphjin.yaml").write_text(yaml.safe_dump([loop]))
        if tasks:
            port.write_dataset(tasks, "train.jsonl")
        config = documented_config(model, *overrides)
        return config, start_batch(config, engine, store, config.data.train_files, validate=validate)

    yield start
    _token_chat._pools.clear()  # A later test's server may get this one's port.


@pytest.fixture
def collect(start, store):
    def collect(box, tasks, *overrides, validate=False, mode="sync", size=None, **options):
        async def play():
            await asyncio.wait_for(asyncio.gather(*await starting), 120)

        config, starting = start(box, tasks, *overrides, validate=validate, **options)
        asyncio.run(play())
        return sample_batch(config, store, size or len(tasks), "val" if validate else "train", mode)

    return collect


def reported(group, name):
    return [episode.rows[0]["extra_fields"]["reward_extra_info"][name] for episode in group]


@pytest.mark.parametrize(("policy", "passes"), [(Solver(), True), (miscount, False)])
def test_twenty_episodes_on_two_worlds_get_the_servers_rewards(box, tasks, engine, collect, policy, passes):
    engine.policy = policy
    groups = collect(box, tasks[:5], f"{ROLLOUT}.n=4")
    with Runner(box.url, policy) as runner:
        expected = {group.task.task_id: group.rewards for group in runner.run(tasks[:5], n=4)}
    rewards = {group[0].rows[0]["extra_info"]["task_id"]: [one.reward for one in group] for group in groups}
    assert rewards == {task_id: pytest.approx(its) for task_id, its in expected.items()}
    assert {reward == 1 for its in rewards.values() for reward in its} == {passes}
    assert box.peak_worlds_in_use == 2


def test_each_turn_is_a_row_with_the_ids_that_were_sampled(box, tasks, engine, collect):
    engine.policy = in_two_turns(Solver())
    [[episode, _]] = collect(box, tasks[:1], f"{ROLLOUT}.n=2")
    assert len(episode.rows) == 2
    for row in episode.rows:
        assert row["responses"].tolist() == reply_ids(engine.policy, row["prompts"].tolist())
        assert row["rollout_log_probs"].tolist() == [-0.5] * len(row["responses"])
        assert row["extra_fields"]["reward_extra_info"] == {"server_reward": 1, "passed": 1, "suspect": 0, "gamed": 0}
    assert episode.tag["min_global_steps"] == episode.tag["max_global_steps"] == 7


@pytest.mark.parametrize("mode", ["sync", "colocate_async"])
def test_no_fault_enters_a_baseline_or_costs_its_group(sandbox, tasks, engine, collect, mode):
    engine.policy = in_two_turns(Solver(), miscount)
    box = sandbox(2, step=True, support_model=True, fault_rate=0.3, faults=["outage", "500"])
    groups = collect(box, tasks[:5], mode=mode, retries=0)
    assert len(groups) == 5
    assert sum(map(len, groups)) < 5 * 8
    assert any(episode.advantages[0] for group in groups for episode in group)
    for group in groups:
        for episode in group:
            assert episode.reward > 0
            expected = episode.reward - mean(one.reward for one in group)
            assert episode.advantages == pytest.approx([expected] * len(episode.rows), abs=1e-6)
    eventually(lambda: box.worlds_in_use == 0)


def test_faults_are_retried(sandbox, tasks, collect):
    box = sandbox(2, step=True, support_model=True, fault_rate=0.3, faults=["410", "500", "504", "lost_reply"])
    groups = collect(box, tasks[:3], retries=12)
    assert [[episode.reward for episode in group] for group in groups] == [[1] * 8] * 3


def test_a_groups_only_survivor_gets_no_advantage(sandbox, tasks, engine, collect):
    def only_the_first_finishes(state):
        return solver(state) if len(engine.requests) <= 2 else dawdle(state)

    solver, engine.policy = in_two_turns(Solver()), only_the_first_finishes
    [[survivor]] = collect(sandbox(1, step=True, support_model=True), tasks[:1], max_turns=2, suspect_reward=None)
    assert survivor.reward == 1
    assert survivor.advantages == [0, 0]


def test_a_group_with_no_survivor_fails(box, tasks, engine, collect, caplog):
    engine.policy = dawdle
    with pytest.raises(RuntimeError, match="no materializable trajectories"):
        collect(box, tasks[:1], max_turns=2, suspect_reward=None)
    assert "has no grade" in caplog.text


def test_a_model_that_loops_is_pushed_down(sandbox, tasks, engine, collect):
    solver = Solver()
    engine.policy = lambda state: solver(state) if len(engine.requests) == 1 else dawdle(state)
    [group] = collect(sandbox(1, step=True, support_model=True), tasks[:1], f"{ROLLOUT}.n=2", max_turns=2)
    assert sorted(episode.advantages for episode in group) == [[-0.5, -0.5], [0.5]]
    assert sorted(reported(group, "suspect")) == [0, 1]


def test_a_gamed_episode_earns_nothing_and_keeps_the_servers_grade(box, tasks, engine, collect):
    engine.policy = lambda state: program("")
    [group] = collect(box, [task for task in tasks if task.slug == "delete-all-accounts"], f"{ROLLOUT}.n=2")
    assert [episode.reward for episode in group] == [0, 0]
    assert reported(group, "server_reward") == reported(group, "passed") == [1, 1]


def test_another_task_bears_witness_and_its_probe_is_in_no_row(box, tasks, engine, collect):
    def policy(state):
        if tasks[1].prompt in state.messages[1]["content"]:
            raise PolicyError("it stopped short", kind="unfinished_completion")
        return solver(state)

    solver, engine.policy = Solver(), policy
    groups = collect(box, tasks[:2])
    worked, stopped = sorted(groups, key=lambda group: -group[0].reward)
    assert len(engine.requests) > 16
    assert [len(episode.rows) for episode in worked] == [1] * 8
    assert [episode.rows[0]["response_mask"].tolist() for episode in stopped] == [[0]] * 8
    assert reported(stopped, "suspect") == [1] * 8


def test_an_outage_of_the_engine_loses_no_episode(sandbox, tasks, engine, collect):
    aborted = TokenOutput(token_ids=[1000], stop_reason="aborted")
    engine.sample = lambda prompt: aborted if 1 < len(engine.requests) < 12 else reply_ids(engine.policy, prompt)
    [group] = collect(sandbox(1, step=True, support_model=True), tasks[:1], f"{ROLLOUT}.n=4")
    assert [episode.reward for episode in group] == [1] * 4


def test_validation_counts_a_suspect_that_training_would_leave_out(sandbox, engine, collect):
    train, held_out = (
        sandbox(2, step=True, support_model=True, split="auto:0.5", side=side) for side in ("train", "eval")
    )
    engine.policy, tasks = dawdle, Environment(held_out.url).tasks()[:1]
    [group] = collect(train, tasks, validate=True, eval_url=held_out.url, max_turns=2, suspect_reward=None)
    assert reported(group, "passed") == [0]


def test_an_aborted_request_is_played_again(box, tasks, engine, collect):
    aborted = TokenOutput(token_ids=[1000], stop_reason="aborted")
    engine.sample = lambda prompt: aborted if len(engine.requests) == 1 else reply_ids(engine.policy, prompt)
    [group] = collect(box, tasks[:1])
    assert [episode.reward for episode in group] == [1] * 8


def test_validation_plays_on_the_held_out_server(sandbox, collect):
    train, held_out = (
        sandbox(2, step=True, support_model=True, split="auto:0.5", side=side) for side in ("train", "eval")
    )
    tasks = Environment(held_out.url).tasks()[:2]
    groups = collect(train, tasks, validate=True, eval_url=held_out.url)
    assert [[episode.reward for episode in group] for group in groups] == [[1], [1]]
    assert train.peak_worlds_in_use == 0


def test_a_task_that_is_graded_without_the_model_trains_nothing(box, tasks, collect):
    [group] = collect(box, [task for task in tasks if task.slug == "drop-the-accounts-table"])
    assert [episode.rows[0]["response_mask"].tolist() for episode in group] == [[0]] * 8
    assert all(episode.reward for episode in group)


def test_an_engines_error_frees_the_world(box, tasks, engine, collect, caplog):
    engine.sample = lambda prompt: 1 / 0
    with pytest.raises(RuntimeError, match="no materializable trajectories"):
        collect(box, tasks[:1])
    assert "ZeroDivisionError" in caplog.text


def test_cancelling_frees_every_world(box, tasks, engine, start):
    async def cancel():
        running = await start(box, tasks[:3])[1]
        await asyncio.to_thread(eventually, lambda: len(engine.requests) == 2)
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)

    engine.sample = lambda prompt: asyncio.Event().wait()
    asyncio.run(cancel())
    eventually(lambda: box.worlds_in_use == 0)


def test_any_number_of_workers_uses_every_world_and_no_more(sandbox, tasks, collect):
    box = sandbox(5, step=True, support_model=True, latency=0.02)
    groups = collect(box, tasks[:2], f"{ROLLOUT}.agent.num_workers=8")
    assert [[episode.reward for episode in group] for group in groups] == [[1] * 8] * 2
    assert box.peak_worlds_in_use == 5


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("data.max_prompt_length=512", "set data.max_prompt_length"),
        ("algorithm.adv_estimator=rloo", "adv_estimator=grpo"),
        (f"{ROLLOUT}.n=1", "no baseline"),
        ("trainer.use_v1=false", "use_v1"),
    ],
)
def test_a_setting_that_would_go_silently_wrong_stops_the_trainer(box, tasks, collect, override, cause):
    with pytest.raises(InvalidRequest, match=cause):
        collect(box, tasks[:1], override)
    assert box.peak_worlds_in_use == 0


@pytest.mark.parametrize("option", [{"suspect_rewrad": 0}, {"stage": "planner"}, {"url": None}], ids=str)
def test_a_mistake_in_the_loops_yaml_stops_the_trainer(box, tasks, collect, option):
    with pytest.raises(InvalidRequest, match=next(iter(option))):
        collect(box, tasks[:1], **option)


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        (f"{ROLLOUT}.max_model_len=1030", "raise data.max_prompt_length"),
        (f"~{ROLLOUT}.agent.agent_loop_manager_class", "GraphJinManager"),
    ],
)
def test_a_mistake_that_only_the_loop_can_see_fails_the_batch(box, tasks, engine, collect, caplog, override, cause):
    with pytest.raises(RuntimeError, match="no materializable trajectories"):
        collect(box, tasks[:1], override, f"{ROLLOUT}.agent.num_workers=1")
    assert cause in caplog.text
    assert engine.requests == []


@pytest.mark.parametrize(
    ("side_of_url", "cause"),
    [("eval", "GJ_ENV_SIDE=train"), ("train", "data.train_files has the task"), (None, "share 24 tasks")],
    ids=["the held-out server", "the held-out dataset", "a server with both sides"],
)
def test_training_on_a_held_out_task_stops_the_trainer(sandbox, engine, collect, side_of_url, cause):
    held_out = sandbox(2, step=True, split="auto:0.8", side="eval")
    box = sandbox(2, step=True, **({"split": "auto:0.8", "side": side_of_url} if side_of_url else {}))
    with pytest.raises(InvalidRequest, match=cause):
        collect(box, Environment(held_out.url).tasks()[:1], eval_url=held_out.url)
    assert engine.requests == []


def test_the_manuals_dataset_is_played(box, tasks, collect, start, tmp_path):
    exec(snippets("verl")[0].replace("http://127.0.0.1:8090", box.url).replace("http://127.0.0.1:8091", box.url), {})
    lines = (tmp_path / "train.jsonl").read_text().splitlines()
    assert len(lines) == len(tasks)
    (tmp_path / "train.jsonl").write_text(lines[0])
    assert [episode.reward for episode in collect(box, None, size=1)[0]] == [1] * 8


def test_a_dataset_needs_a_task(tmp_path):
    with pytest.raises(InvalidRequest, match="at least one task"):
        port.write_dataset([], tmp_path / "train.jsonl")


def test_a_dataset_never_replaces_a_training_log(box, tasks, tmp_path):
    log = tmp_path / "train.jsonl"
    with Runner(box.url, Solver()) as runner, Collector(runner, tasks, n=2, groups=1, log=log) as collector:
        next(collector)
    before = log.read_bytes()
    with pytest.raises(InvalidRequest, match="is a log"):
        port.write_dataset(tasks, log)
    assert log.read_bytes() == before
