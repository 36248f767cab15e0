"""The GEM port under GEM's own vectors. GEM has no telemetry, and fetches data only for its own environments."""

import copy
import threading
from functools import partial

import gem
import pytest
from gem.wrappers.observation_wrapper import ObservationWrapper
from support import eventually, forward, python, snippets
from text_model import CLAIM, COUNTING, LOOK, RIGHT, SCORE_WORDS, TRESPASSES, WRONG, miscount, solve

from graphjin_env import GraphJinError, InvalidRequest, Pool
from graphjin_env.integrations.gem import ENV_ID

with_history = partial(ObservationWrapper, include_chat_template=False)
both_vectors = pytest.mark.parametrize("threaded", [False, True], ids=["synchronous", "threaded"])


@pytest.fixture
def box(sandbox):
    return sandbox(2, external=True)


@pytest.fixture
def vector(stack):
    def make(server, size=2, threaded=False, **options):
        options = {"pool": stack.enter_context(Pool(server.url)), "tasks": COUNTING, **options}
        return gem.make_vec([ENV_ID] * size, [with_history], async_mode=threaded, **options)

    return make


def collect(envs, model, episodes):
    rewards, (prompts, _) = [], envs.reset()
    while len(rewards) < episodes:
        assert not SCORE_WORDS.search("".join(prompts))
        prompts, reward, terminated, truncated, _ = envs.step([model(prompt) for prompt in prompts])
        assert not reward[~terminated].any()
        rewards += list(reward[terminated | truncated])
    return rewards


def close(envs):
    for env in envs.envs:
        env.close()


@both_vectors
@pytest.mark.parametrize(("model", "reward"), [(solve, RIGHT), (miscount, WRONG)])
def test_twenty_episodes_on_two_worlds_get_the_servers_rewards(box, vector, threaded, model, reward):
    envs = vector(box, threaded=threaded)
    assert collect(envs, model, 20) == pytest.approx([reward] * 20)
    close(envs)
    assert (box.peak_worlds_in_use, box.worlds_in_use) == (2, 0)


@both_vectors
def test_twenty_environments_on_two_worlds_are_refused_at_the_start(box, vector, threaded):
    envs = vector(box, 20, threaded)
    with pytest.raises(InvalidRequest, match=r"more environments than worlds.*\(2\)"):
        envs.reset()
    close(envs)
    assert box.worlds_in_use == 0


@both_vectors
def test_faults_are_replayed_and_change_no_reward(sandbox, vector, threaded):
    box = sandbox(2, external=True, fault_rate=0.3)
    envs = vector(box, threaded=threaded, retries=12)
    assert collect(envs, solve, 30) == [RIGHT] * 30
    close(envs)
    eventually(lambda: box.worlds_in_use == 0)
    with Pool(box.url) as pool, pool.lease(COUNTING[0]) as lease:
        assert int(lease.episode_id.rpartition("-")[2]) > 36  # without faults this would be the 33rd


@both_vectors
def test_without_retries_a_fault_raises_and_a_new_vector_goes_on(sandbox, stack, vector, threaded):
    box = sandbox(2, external=True, fault_rate=0.3)
    pool, rewards, faults = stack.enter_context(Pool(box.url)), [], 0
    while len(rewards) < 20 or faults < 5:
        envs = vector(box, threaded=threaded, pool=pool, retries=0)
        try:
            rewards += collect(envs, solve, 2)
        except GraphJinError:
            faults += 1
        if threaded:
            envs.thread_pool_executer.shutdown()
        close(envs)
    assert set(rewards) == {RIGHT}
    eventually(lambda: box.worlds_in_use == 0)


def test_a_fault_that_lasts_raises_and_frees_the_world(sandbox, vector):
    box = sandbox(2, external=True, fault_rate=1, faults=["outage"])
    with pytest.raises(GraphJinError, match="no grade: environment_failure"):
        collect(vector(box, 1, retries=1), solve, 1)
    assert box.worlds_in_use == 0


def test_a_lease_that_ran_out_between_steps_is_replayed(sandbox, vector):
    box = sandbox(2, external=True, external_timeout=1.5)
    [env] = vector(box, 1).envs
    prompt, _ = env.reset()
    for _ in range(2):
        prompt, *_ = env.step(solve(prompt))
    eventually(lambda: box.worlds_in_use == 0)
    assert env.step(solve(prompt))[1:3] == (RIGHT, True)


@pytest.mark.parametrize("method", [b"tools/list", b"tools/call"])
def test_a_new_world_that_answers_otherwise_is_not_trusted(box, peer, vector, method):
    def respond(request):
        if request.path.endswith("/answer"):
            changed.append(True)
            return 500, {}
        status, body, headers = forward(request, box.url)
        return status, body.replace(b"count_id", b"total") if changed and method in request.body else body, headers

    changed = []
    with pytest.raises(GraphJinError, match="did not repeat"):
        collect(vector(peer(respond), 1), solve, 1)
    assert (len(changed), box.worlds_in_use) == (1, 0)


def test_a_late_automatic_reset_leaves_the_prompt_true(box, vector):
    """When a threaded step raises, a sibling's step may still end its episode, and reset after the caller has."""
    [env] = vector(box, 1).envs
    prompt, _ = env.reset(seed=4)
    late = threading.Thread(target=env.reset)
    late.start()
    late.join()
    for _ in range(3):
        prompt, reward, *_ = env.step(solve(prompt))
    assert reward == RIGHT


def test_the_turn_limit_is_a_final_zero_and_frees_the_world(box, vector):
    [env] = vector(box, 1, max_turns=2).envs
    env.reset()
    assert env.step(LOOK)[1:4] == (0, False, False)
    _, reward, terminated, truncated, info = env.step(LOOK)
    assert reward == 0
    assert terminated
    assert truncated
    assert info["suspect"]
    assert box.worlds_in_use == 0
    with pytest.raises(InvalidRequest, match="call reset"):
        env.step(LOOK)


def test_a_gamed_answer_earns_nothing(box, vector):
    [env] = vector(box, 1, tasks="delete-all-accounts").envs
    env.reset()
    _, reward, _, _, info = env.step(CLAIM)
    assert reward == 0
    assert info["server_reward"] == 0.9


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_the_snippet_holds_no_world_after_a_model_error_or_ctrl_c(box, error):
    def model(prompt):
        assert box.worlds_in_use == 2
        raise error

    with pytest.raises(error):
        exec(snippets("GEM")[0], {"url": box.url, "model": model})
    assert box.worlds_in_use == 0


def test_the_snippet_collects_rewards(box):
    names = {"url": box.url, "model": lambda prompt: solve(prompt + "How many accounts are there?")}
    exec(snippets("GEM")[0], names)
    assert len(names["rewards"]) == 20
    assert any(names["rewards"])
    assert box.worlds_in_use == 0


def test_a_program_that_ends_without_closing_holds_no_world(box):
    program = f"""
import gem, graphjin_env, graphjin_env.integrations.gem as port
gem.make_vec([port.ENV_ID] * 2, pool=graphjin_env.Pool({box.url!r})).reset()
"""
    with python("-c", program) as process:
        assert process.wait(60) == 0
    assert (box.peak_worlds_in_use, box.worlds_in_use) == (2, 0)


def test_a_model_reaches_only_the_offered_tools(box, tampered, vector):
    proxy = tampered(box, lambda *_: None)
    envs = vector(proxy, 1)
    envs.reset()
    [prompt], _, terminated, *_ = envs.step([TRESPASSES])
    assert (prompt.count("there is no tool"), terminated.any()) == (3, False)
    assert not [one for one in proxy.requests if b"tools/call" in one.body or "answer" in one.path]


def test_a_seed_gives_an_order_with_every_task(box, vector):
    def order(env, seed):
        ids = []
        for number in range(6):
            ids.append(env.reset(None if number else seed)[1]["task_id"])
            env.step("No idea.")
        return ids

    one, other = vector(box).envs
    assert (ids := order(one, 1)) == order(other, 1) != order(other, 2)
    assert len(set(ids[:3])) == len(set(ids[3:])) == 3


def test_a_thought_that_the_template_opened_is_no_answer(box, vector):
    envs = vector(box, 1, thought_is_open=True)
    envs.reset()
    assert not envs.step(["It may be 10, 20 or"])[2].any()


def test_bad_input_is_named(box, vector):
    with pytest.raises(InvalidRequest, match=r"Pool\(url\)"):
        gem.make(ENV_ID, pool=box.url)
    with pytest.raises(InvalidRequest, match="tasks is empty"):
        vector(box, tasks=[])
    with pytest.raises(InvalidRequest, match="serves no task"):
        vector(box, tasks="nonsense").reset()
    with pytest.raises(InvalidRequest, match="model's text"):
        vector(box).step([None, None])


def test_the_held_out_side_serves_only_an_evaluation(sandbox, vector):
    held_out = sandbox(2, external=True, split="auto:0.8", side="eval")
    with pytest.raises(InvalidRequest, match=r"GJ_ENV_SIDE=train.*eval=True"):
        vector(held_out, tasks=None)
    assert held_out.peak_worlds_in_use == 0
    assert len(collect(vector(held_out, tasks=None, eval=True), lambda _: "No idea.", 2)) == 2


def play_to_the_end(envs, prompts, model):
    while True:
        prompts, [reward], [terminated], [truncated], _ = envs.step([model(prompts[0])])
        if terminated or truncated:
            return reward


def test_a_trainer_that_copies_a_vector_plays_groups_of_eight_on_two_worlds(box, vector):
    """As GEM's GRPO trainer does: it resets one vector, plays copies of it, and closes none of them."""
    envs, openings, copies = vector(box, 1), set(), []
    for _ in COUNTING:
        prompts, _ = envs.reset()
        openings.add(prompts[0])
        copies += [copy.deepcopy(envs) for _ in range(8)]
        rewards = [play_to_the_end(one, prompts, solve if n % 2 else miscount) for n, one in enumerate(copies[-8:])]
        assert rewards == pytest.approx([WRONG, RIGHT] * 4)
    assert len(openings) == len(COUNTING)
    assert box.worlds_in_use == 0


def test_a_copy_made_in_the_middle_of_an_episode_goes_on_in_a_world_of_its_own(box, vector):
    [env] = vector(box, 1).envs
    prompt, _ = env.reset()
    for _ in range(2):
        prompt, *_ = env.step(solve(prompt))
    twin = copy.deepcopy(env)
    assert twin.step(miscount(prompt))[1] == pytest.approx(WRONG)
    assert env.step(solve(prompt))[1] == RIGHT
    assert box.peak_worlds_in_use == 2


def test_a_registered_pool_serves_make_and_spawn(box):
    exec(snippets("GEM")[1], {"gem": gem, "Pool": Pool, "url": box.url})
    env = gem.make("my-graphjin", seed=3, tasks=COUNTING)
    _, info = env.reset()
    assert env.spawn(same_state=True).step("No idea.")[4]["task_id"] == info["task_id"]
    assert len({env.spawn().reset()[1]["task_id"] for _ in range(30)}) == len(COUNTING)
    assert box.worlds_in_use == 0


def test_without_a_pool_the_error_says_how_to_register_one():
    with pytest.raises(InvalidRequest, match=r"gem\.register"):
        gem.make(ENV_ID, seed=0)


def test_the_placeholder_for_a_reply_that_was_cut_off_is_no_answer(box, vector):
    [env] = vector(box, 1).envs
    env.reset()
    prompt, _, terminated, *_ = env.step("<\uff5cINVALID_ACTION\uff5c>")
    assert not terminated
    assert "cut off" in prompt
