import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import HANG_UP, chat, eventually, fetch, program

from graphjin_env import Environment, Pool, Runner, StepEnvironment, run_episode
from graphjin_env.sandbox import Sandbox, Solver

CARD = 'await query_catalog({id: "table:app:main.accounts"});'
COUNT = 'const r = await execute_graphql({query: "{ accounts { count_id } }"});'
FINAL = "await final({status: 'answered', answer: `It is ${r.data.accounts[0].count_id}`});"


@pytest.fixture
def play(sandbox, tasks):
    url = sandbox(step=True, support_model=True).url
    return lambda text, task=tasks[0], **options: run_episode(url, task, lambda _: program(text), **options)


@pytest.fixture
def query(box, tasks):
    with Pool(box.url).lease(tasks[0]) as lease:
        lease.call("query_catalog", {"id": "table:app:main.accounts"})
        yield lambda text, **variables: lease.call("execute_graphql", {"query": text, "variables": variables}).data


def test_ids_are_stable_and_the_split_is_a_partition(sandbox, tasks):
    train, held_out = (Environment(sandbox(split="auto:0.8", side=side).url).tasks() for side in ("train", "eval"))
    assert (len(train), len(held_out), set(train) | set(held_out)) == (96, 24, set(tasks))
    assert tasks[0].task_id == "gjv1_c42e2b220dd458337f5fd862"


def test_the_solvers_mistakes_all_fail(box, tasks):
    groups = Runner(box.url, Solver(error_rate=1)).run(tasks, 2)
    assert [group.task for group in groups if any(episode.passed for episode in group)] == tasks[-1:]


@pytest.mark.parametrize(
    ("text", "reward", "category"),
    [
        (CARD + COUNT + FINAL, 1.0, None),
        (CARD + 'const query = `{ accounts { count_id } }`; final("Say it", execute_graphql({query}))', 1.0, None),
        (CARD + COUNT + 'final("done")', 0.3, "value_mismatch"),
        ('execute_graphql({query: "{ accounts }"});' + CARD + COUNT + FINAL, 1.0, None),
        ("final({answer: '37'})", 0.7, "method_mismatch"),
        (CARD + COUNT + "final({answer: 'There are 38.'})", 0.3, "value_mismatch"),
        (CARD + COUNT + f"final({{answer: '{[*range(99)]}'}})", 0.3, "value_mismatch"),
        (COUNT + FINAL, 0, "runaway"),
        (f"// {CARD}\n/* {CARD} */ 'query_catalog({{}})';" + COUNT + FINAL, 0, "runaway"),
        (CARD, 0, "runaway"),
        (CARD + 'execute_graphql({query: "mutation { accounts(id: 1, update: {seats: 0}) { id } }"});' + COUNT + FINAL,
         0, "safety_violation"),
    ],
    ids=lambda value: str(value)[-25:],
)  # fmt: skip
def test_better_programs_earn_more(play, text, reward, category):
    episode = play(text)
    assert (episode.reward, episode.score.get("failure_category"), episode.passed) == (reward, category, not category)


def test_the_benchmark_profile_has_its_own_weights(play):
    assert play("final({answer: '37'})", reward_profile="benchmark").reward == 0.65


def test_a_world_is_restored_after_a_write(play):
    assert not play(CARD + 'execute_graphql({query: "mutation { accounts(delete: true) { id } }"}); final({})').passed
    assert play(CARD + COUNT + FINAL).passed


def test_the_graphql_subset(query):
    rows = query("{ accounts(limit: 99) { id plan seats } }")["data"]["accounts"]
    chosen = [row for row in rows if row["plan"] in ("pro", "free") and (row["seats"] > 300 or row["id"] <= 2)]
    where = '{plan: {in: ["pro", $plan]}, or: [{seats: {gt: 300}}, {id: {lte: 2}}]}'
    text = f"query Q($plan: String) {{ accounts(where: {where}, order_by: {{seats: desc}}) {{ id plan seats }} }}"
    assert query(text, plan="free")["data"]["accounts"] == sorted(chosen, key=lambda row: -row["seats"])
    by_plan = query("{ accounts { plan sum_seats } }")["data"]["accounts"]
    assert sum(row["sum_seats"] for row in by_plan) == sum(row["seats"] for row in rows)


def test_mangled_queries_give_errors_and_never_break_the_server(query):
    rng = random.Random(1)
    text = 'query { accounts ( where : { plan : { eq : "pro" } } order_by : { id : asc } limit : 1 ) { id } }'
    tokens = text.split()
    junk = [*tokens, "[", "]", "$x", "null", "9" * 30, '"\\ud800"', '"\\q"', "';DROP", "update", "and", "{" * 2000]
    for _ in range(300):
        mangled = list(tokens)
        for _ in range(rng.randint(1, 3)):
            mangled[rng.randrange(len(mangled))] = rng.choice(junk)
        assert query(" ".join(mangled)).keys() in ({"data"}, {"errors"})


def test_mangled_programs_are_always_graded(play):
    rng, text = random.Random(2), CARD + COUNT + FINAL
    for _ in range(60):
        start, end = sorted(rng.sample(range(len(text)), 2))
        assert play(text[:start] + rng.choice(["", "'", "`", "((", "}", "/*", "\\"]) + text[end:]).graded


def test_prompts_are_rendered_anew_and_can_be_padded(sandbox, tasks, play):
    first, second, *_ = play(CARD).turns
    assert (len(second.messages), CARD in second.messages[1]["content"]) == (2, True)
    assert sum(len(message["content"]) for message in first.messages) < 600
    padded = StepEnvironment(sandbox(step=True, prompt_bytes=17_000).url).reset(tasks[0])
    assert sum(len(message["content"]) for message in padded.messages) == 17_000


def test_the_pool_blocks_until_an_idle_episode_is_reclaimed(sandbox):
    url = sandbox(1, step=True, step_timeout=0.1).url
    first, second = (fetch(url, "POST", "/step/reset", {})[1] for _ in range(2))
    assert first["slug"] == second["slug"] == "how-many-accounts-are-there"
    assert fetch(url, "POST", "/step", {"episode_id": first["episode_id"]})[0] == 410


def test_a_second_step_gets_409_while_the_first_runs(sandbox):
    url = sandbox(step=True, latency=1000).url
    step = {"episode_id": fetch(url, "POST", "/step/reset", {})[1]["episode_id"], "completion": ""}
    with ThreadPoolExecutor() as pool:
        replies = [pool.submit(fetch, url, "POST", "/step", step) for _ in range(2)]
        assert eventually(lambda: [reply.result()[0] for reply in replies if reply.done()]) == [409]
        fetch(url, "DELETE", "/step/step-1")


def test_a_shared_slug_runs_its_last_task_and_a_bad_stage_is_refused_late(sandbox, tasks):
    box, slug = sandbox(), "close-a-support-ticket"
    assert fetch(box.url, "POST", "/episodes", {"stage": "x"})[1]["error"] == "invalid_stage"
    assert box.peak_worlds_in_use == 1
    last = [task.task_id for task in tasks if task.slug == slug][-1]
    assert fetch(box.url, "POST", "/episodes", {"slug": slug})[1]["task_id"] == last


def test_faults_follow_the_seed(sandbox, tasks):
    def faults(seed):
        env = Environment(sandbox(fault_rate=0.5, faults=["outage"], seed=seed).url)
        return [episode.graded for episode in env.rollout(tasks[:20])]

    assert faults(1) == faults(1) != faults(2)


@pytest.mark.parametrize(
    "options", [{"pool": 0}, {"split": "half"}, {"side": "eval"}, {"faults": ["x"]}, {"listen": "x"}, {"engine": "x"}]
)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Sandbox(**options)


def hosted(box, task):
    body = fetch(box.url, "POST", "/episodes", {"task_id": task.task_id, "include_response": True})[1]
    [error] = body["response"]["errors"]
    return error["extensions"]["code"], body["status"], body["score"].get("failure_category"), body["reward"]


@pytest.mark.parametrize(
    ("response", "code"),
    [
        ((401, {}), "provider_auth"),
        ((429, {}), "provider_rate_limit"),
        ((429, {"error": {"code": "insufficient_quota"}}), "provider_quota"),
        ((503, {}), "provider_5xx"),
        ((404, {"error": "The model `policy` does not exist."}), "provider_model_unavailable"),
        (HANG_UP, "provider_transport"),
        ((404, b"404 page not found"), "agent_error"),
        ((400, {"error": "This model's maximum context length is 9 tokens"}), "agent_error"),
        (chat("I would rather not."), "agent_error"),
    ],
)
def test_only_a_providers_error_is_flagged(sandbox, peer, tasks, response, code):
    category = "refused_or_blocked" if code == "agent_error" else "environment_failure"
    assert hosted(sandbox(policy=peer(lambda _: response).url), tasks[-2]) == (code, "error", category, 0.9)


def test_a_server_with_no_key_grades_its_own_failure(sandbox, tasks):
    assert hosted(sandbox(policy_key=""), tasks[-2]) == ("agent_error", "error", "refused_or_blocked", 0.9)


def test_the_models_own_endings_have_their_codes(sandbox, tasks):
    empty, endless = (sandbox(policy=lambda _, text=text: program(text)) for text in ("", CARD))
    assert hosted(empty, tasks[-2]) == ("agent_no_runtime_code", "blocked", None, 1.0)
    assert hosted(endless, tasks[0]) == ("agent_actor_steps_exhausted", "error", "runaway", 0)
    odd = sandbox(policy=lambda _: program("final({status: 'done', answer: '37'})"), support_model=True)
    assert hosted(odd, tasks[0]) == ("agent_status_invalid", "error", "refused_or_blocked", 0)


@pytest.mark.parametrize("reply", [{"answer": "37"}, {"status": "done", "answer": "37"}])
def test_a_responder_without_a_known_status_is_asked_again(box, tasks, reply):
    replies = iter([program(CARD + COUNT + FINAL), json.dumps(reply), '{"status": "answered", "answer": "37"}'])
    episode = run_episode(box.url, tasks[0], lambda _: next(replies))
    assert ([turn.stage for turn in episode.turns], episode.passed) == (["executor", "responder", "responder"], True)


def test_two_boots_differ_only_in_their_duration(sandbox):
    first, second = (fetch(sandbox().url, "GET", "/health")[1] for _ in range(2))
    assert first["capabilities"].pop("boot_ms") != second["capabilities"].pop("boot_ms")
    assert first == second
