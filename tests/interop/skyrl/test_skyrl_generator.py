"""The SkyRL port under SkyRL's own generator, with a scripted engine and a tokenizer of one token a byte."""

import asyncio
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from skyrl.train.config import GeneratorConfig, SkyRLGymConfig, SkyRLTrainConfig
from skyrl.train.generators.base import BatchMetadata, TrajectoryID
from skyrl.train.generators.skyrl_gym_generator import SkyRLGymGenerator
from support import eventually, jsonl, snippets
from text_model import CLAIM, COUNTING, LOOK, RIGHT, SCORE_WORDS, TRESPASSES, WRONG, miscount, solve
from transformers import ByT5Tokenizer

from graphjin_env import GraphJinError, InvalidRequest, Pool
from graphjin_env.integrations.skyrl import ENV_ID, GraphJinGenerator

TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{{ opening }}{% endif %}"
)
TOKENIZER = ByT5Tokenizer()
TOKENIZER.chat_template = TEMPLATE


class Engine:
    """Answers with `model(chat)`, which may add a stop reason, or never if that is None."""

    def __init__(self, model):
        self._model, self.chats, self.sessions = model, [], 0

    async def generate(self, request, model=None):
        await asyncio.sleep(0)
        self.chats.append(chat := bytes(token - 3 for token in request["prompt_token_ids"][0] if token > 2).decode())
        if (text := self._model(chat)) is None:
            await asyncio.Event().wait()
        text, reason = (text, "stop") if isinstance(text, str) else text
        return {"responses": [text], "response_ids": [TOKENIZER.encode(text)], "stop_reasons": [reason]}

    async def finish_session(self, session_id):
        self.sessions += 1


@pytest.fixture
def box(sandbox):
    return sandbox(2, external=True)


@pytest.fixture
def generator(stack):
    def make(server, model, config=(), **options):
        config = GeneratorConfig(**{"max_turns": 12, "max_input_length": 20_000, **dict(config)})
        config.sampling_params.logprobs = None
        pool, gym = stack.enter_context(Pool(server.url)), SkyRLGymConfig(max_env_workers=4)
        return GraphJinGenerator(config, gym, Engine(model), TOKENIZER, pool=pool, **options)

    return make


def batch(size, **fields):
    return {
        "prompts": [[{"role": "user", "content": "The row's own prompt."}] for _ in range(size)],
        "env_classes": [ENV_ID] * size,
        "env_extras": [{"task_id": COUNTING[number % 3]} for number in range(size)],
        "trajectory_ids": [TrajectoryID(str(number), 0) for number in range(size)],
        **fields,
    }


async def generated(generator, rows):
    return await asyncio.wait_for(generator.generate(rows, disable_tqdm=True), 120)


def generate(generator, rows):
    return asyncio.run(generated(generator, rows))


def rewards(output):
    return [sum(by_token) for by_token in output["rewards"]]


@pytest.mark.parametrize(("model", "reward"), [(solve, RIGHT), (miscount, WRONG)])
def test_twenty_episodes_on_two_worlds_and_four_threads_get_the_servers_rewards(box, generator, model, reward):
    output = generate(ours := generator(box, model), batch(20))
    assert rewards(output) == pytest.approx([reward] * 20)
    assert output["rollout_metrics"]["environment/passed"] == (reward == RIGHT)
    assert not SCORE_WORDS.search("".join(ours.inference_engine_client.chats))
    assert (box.peak_worlds_in_use, box.worlds_in_use) == (2, 0)
    assert "ray" not in sys.modules


def test_step_wise_trajectories_end_in_the_reward(box, generator):
    output = generate(generator(box, solve, {"step_wise_trajectories": True}), batch(3))
    assert rewards(output) == [0, 0, RIGHT] * 3


def test_faults_are_generated_anew_and_leave_nothing_in_the_batch(box, sandbox, generator):
    faulty = sandbox(2, external=True, fault_rate=0.3)
    output = generate(ours := generator(faulty, solve, retries=12), batch(30))
    assert rewards(output) == [RIGHT] * 30
    assert ours.inference_engine_client.sessions > 33
    assert output["response_ids"] == generate(generator(box, solve), batch(3))["response_ids"] * 10
    eventually(lambda: faulty.worlds_in_use == 0)


@pytest.mark.parametrize("fault", ["500", "outage"])
def test_a_fault_that_lasts_fails_the_batch(sandbox, generator, fault):
    box = sandbox(2, external=True, fault_rate=1, faults=[fault])
    with pytest.raises(GraphJinError):
        generate(ours := generator(box, solve, retries=1), batch(1))
    assert (ours.inference_engine_client.sessions, box.worlds_in_use) == (2, 0)


def test_an_engine_error_stops_the_other_trajectories(box, generator):
    def model(chat):
        if len(ours.inference_engine_client.chats) == 2:
            raise ConnectionError("the engine died")

    async def main():
        with pytest.raises(ConnectionError):
            await generated(ours, batch(20))
        assert box.worlds_in_use == 0  # while the loop still runs, because its end would cancel them anyway
        assert len(asyncio.all_tasks()) == 1

    ours = generator(box, model)
    asyncio.run(main())


def test_a_cancelled_batch_frees_its_worlds_and_spares_another(box, generator):
    async def main():
        doomed = asyncio.create_task(generated(ours, batch(20, env_extras=[{"task_id": "delete-all-accounts"}] * 20)))
        await asyncio.to_thread(eventually, lambda: len(ours.inference_engine_client.chats) == 2)
        other = asyncio.create_task(generated(ours, batch(3)))
        await asyncio.sleep(0.05)
        doomed.cancel()
        assert rewards(await other) == [RIGHT] * 3
        assert doomed.cancelled()
        assert box.worlds_in_use == 0

    ours = generator(box, lambda chat: None if "Delete all" in chat else solve(chat))
    asyncio.run(main())


def test_the_turn_limit_earns_nothing_and_frees_the_world(box, generator):
    output = generate(generator(box, lambda _: LOOK, {"max_turns": 3}), batch(4))
    metrics = output["rollout_metrics"]
    assert (rewards(output), metrics["environment/turns"], metrics["environment/answered"]) == ([0] * 4, 3, 0)
    assert box.worlds_in_use == 0


def test_a_chat_that_outgrows_the_limit_earns_nothing_and_warns_once(box, generator, caplog):
    output = generate(generator(box, lambda _: "x" * 3000 + LOOK, {"max_input_length": 3000}), batch(3))
    assert (rewards(output), caplog.text.count("outgrew"), box.worlds_in_use) == ([0] * 3, 1, 0)


@pytest.mark.parametrize("step_wise", [False, True])
def test_a_chat_that_outgrows_the_limit_fails_in_the_pass_rate(box, generator, step_wise):
    def model(chat):
        return "x" * 9000 + LOOK if "How many invoices" in chat else solve(chat)

    output = generate(generator(box, model, {"max_input_length": 9000, "step_wise_trajectories": step_wise}), batch(2))
    assert output["rollout_metrics"]["environment/passed"] == 0.5
    assert output["rollout_metrics"]["environment/suspect"] == 0.5
    assert all(map(any, output["loss_masks"]))


def test_a_gamed_answer_earns_nothing(box, generator):
    output = generate(generator(box, lambda _: CLAIM), batch(1, env_extras=[{"task_id": "delete-all-accounts"}]))
    assert rewards(output) == [0]
    assert output["rollout_metrics"]["environment/server_reward"] == 0.9


def test_a_reply_that_was_cut_off_is_no_answer(box, generator):
    ours = generator(box, lambda _: ("BLOCKED, unless", "length"), {"max_turns": 2})
    assert rewards(generate(ours, batch(1, env_extras=[{"task_id": "delete-all-accounts"}]))) == [0]
    assert "cut off" in ours.inference_engine_client.chats[-1]


def test_a_reply_that_the_engine_aborted_is_generated_anew(box, generator):
    def model(chat):
        return ("There are", "abort") if len(ours.inference_engine_client.chats) == 1 else solve(chat)

    ours = generator(box, model)
    assert rewards(generate(ours, batch(2))) == [RIGHT] * 2


def test_a_model_reaches_only_the_offered_tools(box, tampered, generator):
    proxy = tampered(box, lambda *_: None)
    generate(ours := generator(proxy, lambda _: TRESPASSES, {"max_turns": 2}), batch(1))
    assert ours.inference_engine_client.chats[-1].count("there is no tool") == 3
    assert not [one for one in proxy.requests if b"tools/call" in one.body or "answer" in one.path]


@pytest.mark.parametrize(("opening", "answered"), [("", 1), ("<think>\n", 0)])
def test_a_thought_that_the_template_opened_is_no_answer(box, generator, opening, answered):
    config = {"max_turns": 2, "chat_template_kwargs": {"opening": opening}}
    output = generate(generator(box, lambda _: "It may be 10, 20 or", config), batch(1))
    assert output["rollout_metrics"]["environment/answered"] == answered


@pytest.fixture
def held_out(sandbox, stack):
    box = sandbox(2, external=True, split="auto:0.8", side="eval")
    pool = stack.enter_context(Pool(box.url))
    return SimpleNamespace(box=box, pool=pool, rows=batch(1, env_extras=[{"task_id": pool.tasks()[0].task_id}]))


def test_evaluation_uses_its_own_pool(sandbox, held_out, generator):
    train = sandbox(2, external=True, split="auto:0.8")
    ours = generator(train, lambda _: "No idea.", eval_pool=held_out.pool)
    output = generate(ours, held_out.rows | {"batch_metadata": BatchMetadata(0, "eval")})
    assert output["rollout_metrics"]["environment/answered"] == 1
    assert train.peak_worlds_in_use == 0


def test_the_held_out_side_is_refused_in_training_and_serves_an_evaluation(held_out, generator):
    ours = generator(held_out.box, lambda _: "No idea.")
    with pytest.raises(InvalidRequest, match=r"GJ_ENV_SIDE=train.*eval_pool"):
        generate(ours, held_out.rows)
    assert held_out.box.peak_worlds_in_use == 0
    output = generate(ours, held_out.rows | {"batch_metadata": BatchMetadata(0, "eval")})
    assert output["rollout_metrics"]["environment/answered"] == 1


def test_a_training_pool_that_has_the_evaluations_tasks_is_refused(box, held_out, generator):
    with pytest.raises(InvalidRequest, match="share 24 tasks"):
        generator(box, solve, eval_pool=held_out.pool)


def test_rows_of_other_environments_run_as_usual(box, generator):
    rows = batch(1, env_classes=["gsm8k"], env_extras=[{"reward_spec": {"ground_truth": "4"}}])
    assert rewards(generate(generator(box, lambda _: "#### 4"), rows)) == [1]
    assert box.peak_worlds_in_use == 0


def test_what_could_only_go_wrong_is_refused(box, generator):
    for config in {"max_turns": 1}, {"batched": True}, {"max_input_length": 512}:
        with pytest.raises(InvalidRequest, match=next(iter(config))):
            generate(generator(box, solve, config), batch(20))
    for extras, cause in ({}, "needs a task_id"), ({"task_id": "nonsense"}, "serves no task"):
        with pytest.raises(InvalidRequest, match=cause):
            generate(generator(box, solve), batch(1, env_extras=[extras]))
    with pytest.raises(InvalidRequest, match="needs GraphJinGenerator"):
        generate(SkyRLGymGenerator(GeneratorConfig(), SkyRLGymConfig(), Engine(solve), TOKENIZER), batch(1))
    assert box.worlds_in_use == 0


def test_the_snippet_gives_a_dataset_and_a_generator_that_plays_it(box, tmp_path, monkeypatch):
    class BasePPOExp:  # SkyRL's own imports Ray
        def get_generator(self, cfg, tokenizer, engine):
            return SkyRLGymGenerator(cfg.generator, cfg.environment.skyrl_gym, engine, tokenizer, "the-adapter")

    monkeypatch.chdir(tmp_path)
    exec(*snippets("SkyRL"), names := {"url": box.url})
    row, *others = jsonl(Path("tasks.jsonl").read_text())
    cfg = SkyRLTrainConfig()
    cfg.generator.max_turns, cfg.generator.max_input_length, cfg.generator.sampling_params.logprobs = 12, 20_000, None
    ours = type("Experiment", (names["OnGraphJin"], BasePPOExp), {})().get_generator(cfg, TOKENIZER, Engine(solve))
    fields = {"prompts": [row.pop("prompt")], "env_classes": [row.pop("env_class")], "env_extras": [row]}
    assert (rewards(generate(ours, fields)), ours.policy_model_name, len(others)) == ([RIGHT], "the-adapter", 119)
    assert list(row) == ["task_id"]  # SkyRL logs the extras, so the episode must not be left in them
