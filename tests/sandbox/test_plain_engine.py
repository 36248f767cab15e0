"""What the sandbox's plain engine follows, and that it does not guess at the rest."""

import re

import pytest
from support import program, python

from graphjin_env import Runner, run_episode
from graphjin_env.sandbox import Solver

CARD = 'await query_catalog({id: "table:app:main.accounts"});'
COUNT = 'const r = await execute_graphql({query: "{ accounts { count_id } }"});'
N = "r.data.accounts[0].count_id"
FINAL = f"await final({{status: 'answered', answer: 'There are ' + {N} + '.'}});"


@pytest.fixture
def play(sandbox, tasks):
    """Writes the programs in turn, and the last one from then on."""
    url = sandbox(step=True, support_model=True).url

    def play(*programs, task=tasks[0]):
        texts = iter(programs)
        return run_episode(url, task, lambda _: program(next(texts, programs[-1])))

    return play


@pytest.mark.parametrize(
    "ending",
    [
        FINAL,
        f"return final({{answer: String({N})}})",
        f"const n = {N}\nlet answer = `${{n}} accounts`\nanswer = answer + '.'\nfinal({{answer, data: r.data,}})",
        "const {data: {accounts: [row]}} = r; final({'answer': row['count_id'].toFixed(0)})",
        "final({answer: ((r.errors?.[0].text ?? r.data?.accounts[0].count_id) || 0).toLocaleString()})",
        "final({answer: JSON.stringify(r.data, null, 2)}) // done",
        "final({status: 'answered', data: r.data})",
        f"final('Give the count', {{count: {N}}})",
    ],
)
def test_an_answer_made_of_text_and_a_result_passes(play, ending):
    assert play(CARD + COUNT + ending).passed


@pytest.mark.parametrize("answer", ["r.data.accounts[0].count", "'It is ' + r.data", f"{N} + '000'", "r.data.length"])
def test_an_answer_is_what_javascript_would_make_it(play, answer):
    assert play(CARD + COUNT + f"final({{answer: {answer}}})").score["failure_category"] == "value_mismatch"


@pytest.mark.parametrize(
    "ending",
    [
        "if (!r.data) final({status: 'error'});" + FINAL,
        "for (const row of r.data.accounts) " + FINAL,
        f"final({{answer: {N} * 1000}})",
        f"final({{answer: {N} + 1}})",
        "final({answer: r.data.accounts.map(row => row.count_id)})",
        "and then I call " + FINAL,
        FINAL + " That is all!",
        FINAL[:-3],
        f"final({{answer: null ?? {N} || 0}})",
        COUNT + FINAL,
        "let s = 'x';" + "s = s + s;" * 60 + FINAL,
        "let a = [];" + "a = [a, a];" * 60 + "final({answer: a})",
        "(" * 5000,
    ],
    ids=lambda text: text[:30],
)
def test_a_program_that_it_cannot_follow_earns_nothing_and_is_told_so(play, tasks, ending):
    episode = play(CARD + COUNT + ending)
    assert "The plain engine cannot follow this program" in episode.turns[1].messages[1]["content"]
    assert (episode.reward, len(episode.turns), play(CARD + COUNT + ending, task=tasks[-2]).reward) == (0, 8, 0)
    assert play(CARD + COUNT + ending, CARD + COUNT + FINAL).reward == 1


def test_a_model_can_look_at_a_result_and_answer_in_the_next_turn(play):
    episode = play(CARD + COUNT + f"console.log('seen', {N})", FINAL)
    assert (episode.passed, '["seen", 37]' in episode.turns[1].messages[1]["content"]) == (True, True)


def test_a_search_finds_a_card_and_only_reading_it_opens_the_table(play):
    search = "const {cards} = await query_catalog({search: 'How many accounts?'});"
    assert play(search + "await query_catalog({ids: [cards[0].id]});" + COUNT + FINAL).passed
    assert not play(search + COUNT + FINAL).passed


@pytest.mark.parametrize("step", [True, False])
def test_the_solver_repeats_a_run_in_order_and_later_groups_differ(sandbox, tasks, step):
    def two_runs():
        solver = Solver(0.5, seed=1)
        runner = Runner(sandbox(6, step=step, policy=solver, latency=0.002).url, solver if step else None)
        return [[episode.reward for group in runner.run(tasks[:10], 3) for episode in group] for _ in range(2)]

    first, later = two_runs()
    assert two_runs() == [first, later]
    assert first != later


def test_the_ax_engine_without_its_packages_says_what_to_install():
    with python("-S", "-m", "graphjin_env", "sandbox", "--engine", "ax", "--listen", "127.0.0.1:0") as process:
        error = process.communicate(timeout=30)[1]
    assert re.search("pip install axllm.* quickjs", error)
    assert "Traceback" not in error
