"""`Rollout` in server mode. A script answers in place of the model, so that it can be right, wrong or broken."""

import re
from types import SimpleNamespace

import pytest
from interop.servers.scripted import miscount, reply_ids
from interop.trl.trl_support import WatchedTrainer
from support import snippets
from trl import GRPOConfig
from weights_on_disk import send_weights_through

from graphjin_env import RunAborted, Runner
from graphjin_env.integrations.trl import Rollout
from graphjin_env.sandbox import Solver


@pytest.fixture
def box(sandbox):
    box = sandbox(2, step=True, support_model=True)
    yield box
    assert box.worlds_in_use == 0


@pytest.fixture
def make_trainer(start, scripted, tasks, tmp_path, monkeypatch):
    send_weights_through(tmp_path / "weights", start, monkeypatch.setattr)
    server = {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": scripted.url}
    return lambda rollout=None, **config: WatchedTrainer(
        str(start), rollout, tasks[:1], tmp_path, **{"max_completion_length": 512, **server, **config}
    )


@pytest.fixture
def play(box, tasks, stack):
    def play(trainer, count=1, **options):
        return stack.enter_context(Rollout(box.url, **options))([task.task_id for task in tasks[:count]], trainer)

    return play


@pytest.mark.parametrize(("policy", "passes"), [(Solver(), True), (miscount, False)])
def test_twenty_episodes_on_two_worlds_get_the_servers_rewards(
    box, tasks, scripted, make_trainer, play, policy, passes
):
    scripted.policy = policy
    rows = play(make_trainer(), 20)
    with Runner(box.url, policy) as runner:
        assert rows["episode_reward"] == [group[0].reward for group in runner.run(tasks[:20])]
    assert {episode.passed for episode in rows["episode"]} == {passes}
    assert rows["completion_ids"][0] == reply_ids(scripted.policy, rows["prompt_ids"][0])


def test_a_reply_that_the_engine_broke_off_is_played_again(scripted, make_trainer, play):
    def sample(prompt):
        calls.append(prompt)
        return reply_ids(scripted.policy, prompt)[: 5 if len(calls) == 1 else None]

    calls, scripted.sample = [], sample
    [episode] = play(make_trainer())["episode"]
    assert episode.reward == 1
    assert [fault.kind for fault in episode.retried] == ["policy_unavailable"]


def test_a_refusal_from_vllm_stops_training_and_frees_the_worlds(scripted, make_trainer, play):
    scripted.sample = lambda prompt: (400, {"error": "no such option"})
    with pytest.raises(Exception, match="no such option"):
        play(make_trainer(), 4)


def test_an_engine_that_never_finishes_a_reply_stops_training(scripted, make_trainer, play):
    scripted.sample = lambda prompt: [1000]
    with pytest.raises(RunAborted, match="broke off"):
        play(make_trainer(), 30)


def test_ctrl_c_frees_the_worlds(make_trainer, play):
    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        play(make_trainer(), 8, on_episode=interrupt)


def test_a_prompt_that_does_not_fit_is_never_sent(scripted, make_trainer, play):
    scripted.sample = None
    [episode] = play(make_trainer(), context_length=520)["episode"]
    assert episode.error.kind == "context_overflow"


def test_a_sharded_model_is_allowed(make_trainer, play):
    trainer = make_trainer()
    trainer.is_fsdp_enabled = True
    assert play(trainer)["episode_reward"] == [1]


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"top_k": 20}, "biased"),
        ({"generation_kwargs": {"min_p": 0.1}}, "biased"),
        ({"generation_kwargs": {"top_p": 0.9}}, "biased"),
        ({"generation_kwargs": {"seed": 1}}, "attempts equal"),
        ({"generation_kwargs": {"stop": ["}"]}}, "stop_token_ids"),
        ({"vllm_structured_outputs_regex": ".*", "vllm_importance_sampling_correction": False}, "format of its own"),
        ({"max_completion_length": 8192}, "no room for a prompt"),
    ],
)
def test_a_setting_that_would_go_wrong_is_refused(make_trainer, play, config, cause):
    with pytest.raises(ValueError, match=cause):
        play(make_trainer(**config))


def test_filters_are_allowed_without_the_importance_ratio(make_trainer, play):
    assert play(make_trainer(top_p=0.9, vllm_importance_sampling_correction=False))["episode_reward"] == [1]


def test_a_penalty_is_warned_of(make_trainer, play, caplog):
    play(make_trainer(generation_kwargs={"presence_penalty": 0.5}))
    assert "vLLM applies presence_penalty" in caplog.text


def test_raw_logprobs_are_refused_at_another_temperature(scripted, make_trainer, play):
    def as_if_started_without_the_flag(request, reply):
        if request.path.startswith("/server_info"):
            reply[1]["vllm_config"]["model_config"]["logprobs_mode"] = "raw_logprobs"
        return reply

    scripted.change = as_if_started_without_the_flag
    assert play(make_trainer())["episode_reward"] == [1]
    with pytest.raises(ValueError, match="--logprobs-mode processed_logprobs"):
        play(make_trainer(temperature=0.7))


@pytest.mark.parametrize("setting", [{"tensor_parallel_size": 2}, {"enable_sleep_mode": True}])
def test_a_colocated_engine_that_cannot_be_served_is_refused(make_trainer, play, setting):
    trainer = make_trainer()
    trainer.vllm_generation = SimpleNamespace(**vars(trainer.vllm_generation) | {"mode": "colocate"} | setting)
    with pytest.raises(ValueError, match="use a server"):
        play(trainer)


def test_the_manuals_configuration_plays_episodes(scripted, make_trainer, play):
    code = re.sub(r"http://127\.0\.0\.1:8000", scripted.url, snippets("TRL with vLLM")[0])
    exec(code, names := {"GRPOConfig": lambda _, **config: config})
    assert set(names["config"]) <= set(GRPOConfig.__dataclass_fields__)
    assert play(make_trainer(**names["config"]))["episode_reward"] == [1]
