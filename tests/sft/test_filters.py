"""Filters only remove, `drop_errors` reads step episodes, and what cannot be checked is said."""

import contextlib
import itertools
import json
import random
from collections import Counter

import pytest
from sft.test_convert import step, trajectory
from support import SAMPLES, jsonl, program

from graphjin_env import Environment, GraphJinError, Runner
from graphjin_env.evaluation import measure
from graphjin_env.sandbox import Solver
from graphjin_env.sft import Summary, convert

EVERYTHING = {"min_reward": 0, "include_failed": True, "allow_eval_side": True}
FILTERS = {
    "min_reward": 0.85,
    "include_failed": False,
    "allow_eval_side": False,
    "holdout": "auto:0.5",
    "stage": "executor",
    "best_of": 2,
    "dedupe": True,
    "drop_errors": True,
}
CARD = 'await query_catalog({id: "table:app:main.accounts"});'
BAD_QUERY = 'const bad = await execute_graphql({query: "query { accounts { nothing } }"});'


def random_trajectory(rng):
    steps = [
        step(program=rng.choice(["", *"abcdef"]), stage=rng.choice(["executor", "distiller"]), is_error=failed)
        for failed in rng.choices([True, False], k=rng.randint(1, 3))
    ]
    task = rng.randrange(5)
    side = {"split_side": "eval" if task == 4 else "train"}
    grade = {"pass": rng.random() < 0.5, "reward": rng.choice([0.7, 0.8, 0.9, 1])}
    return trajectory(task_id=f"t{task}", steps=steps, provenance=side, **grade)


def random_chat(rng):
    """The stored chat, which has failed calls, as an attempt at one of the same tasks."""
    chat = jsonl((SAMPLES / "run-v1-chat.jsonl").read_text())[1]
    return chat | {"task_id": f"t{rng.randrange(4)}", "turns": chat["turns"][: rng.randint(2, 5)]}


@pytest.mark.parametrize("format", ["messages", "prompt-completion"])
@pytest.mark.parametrize("seed", range(3))
def test_adding_any_filter_to_any_others_only_removes_records(tmp_path, capsys, seed, format):
    rng, path = random.Random(seed), tmp_path / "in"
    episodes = [random_trajectory(rng) for _ in range(20)] + [random_chat(rng) for _ in range(2)]
    path.write_text("\n".join(map(json.dumps, episodes + rng.choices(episodes[:20], k=8))))

    def records(names):
        with contextlib.suppress(GraphJinError):  # nothing was kept
            convert(path, format=format, metadata=False, **EVERYTHING | {name: FILTERS[name] for name in names})
        return capsys.readouterr().out.splitlines()

    def counts(lines, added):
        """`drop_errors` also takes failed calls out of a chat's history, so there only the chats' number compares."""
        return Counter("chat" if added == "drop_errors" and '"tools"' in line else line for line in lines)

    sizes = range(len(FILTERS) + 1)
    kept = {frozenset(names): records(names) for size in sizes for names in itertools.combinations(FILTERS, size)}
    for names, added in itertools.product(kept, FILTERS):
        assert counts(kept[names | {added}], added) <= counts(kept[names], added), (sorted(names), added)
    assert [name for name in FILTERS if kept[frozenset([name])] == kept[frozenset()]] == []


def test_an_episode_that_two_filters_drop_is_counted_once(tmp_path):
    path = tmp_path / "in"
    path.write_text("\n".join(json.dumps(trajectory(reward=reward)) for reward in (0.5, 1, 1, 0.5)))
    assert +convert(path, tmp_path / "out", best_of=1).dropped == {"low_reward": 2, "best_of": 1}


def test_an_episode_that_can_never_teach_takes_no_place_among_the_best(tmp_path):
    useless = [trajectory(prompts_recorded=False), trajectory(steps=[step(prompt=None)])]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, [*useless, trajectory(steps=[step(), step()])])))
    assert convert(tmp_path / "in", tmp_path / "out", best_of=1).records == 2


def played(url, path, completions):
    """A log of one episode in which the executor writes these completions, and then the solver goes on."""
    waiting = list(completions)

    def policy(state):
        if state.stage == "unknown":
            return "A summary of the work so far."
        return waiting.pop(0) if waiting else Solver()(state)

    return measure(Runner(url, policy), tasks=Environment(url).tasks()[:1], repeats=1, out=path).path


def programs_kept(path, **options):
    """The executor's programs that `drop_errors` keeps, and its warning if it has one."""
    out = path.with_name("out")
    summary = convert(path, out, target="program", stage="executor", drop_errors=True, **EVERYTHING | options)
    warning = "".join(warning for warning in summary.warnings if "drop_errors" in warning)
    return [record["messages"][-1]["content"] for record in jsonl(out.read_text())], warning


@pytest.mark.parametrize("support_model", [False, True])
def test_drop_errors_reads_a_step_episodes_next_prompt(sandbox, tmp_path, support_model):
    sound = [CARD, 'console.log("no errors here")']
    written = [program("nope.x()"), "prose", program(sound[0]), program(BAD_QUERY), program(sound[1])]
    kept, warning = programs_kept(played(sandbox(step=True, support_model=support_model).url, tmp_path / "in", written))
    assert (kept[:-1], "final(" in kept[-1], warning) == (sound, True, "")


def test_drop_errors_says_when_no_prompt_follows(box, tmp_path):
    kept, warning = programs_kept(played(box.url, tmp_path / "in", [program("nope.x()")] * 8))
    assert (len(kept), "cannot tell whether 1 kept program failed" in warning) == (1, True)


def test_drop_errors_says_when_it_does_not_know_the_prompts(box, tmp_path):
    path = played(box.url, tmp_path / "in", [program("nope.x()"), program(CARD)])
    path.write_text(path.read_text().replace("Program: ", "You ran "))
    kept, warning = programs_kept(path)
    assert (len(kept), "cannot tell whether 2 kept programs failed" in warning) == (3, True)
    assert "cannot tell" not in str(convert(path, tmp_path / "out"))


def test_records_from_a_server_that_holds_nothing_out_get_a_warning(box, sandbox, cli, tmp_path):
    whole = played(box.url, tmp_path / "whole", [])
    train = played(sandbox(step=True, split="auto:0.8", side="train").url, tmp_path / "train", [])
    assert "for 1 kept episode the file names no side" in cli("sft", whole, train).err
    assert "give --holdout their split" in cli("sft", SAMPLES / "export.jsonl").err
    for arguments in [train], [whole, "--holdout", "auto:0.999"]:
        result = cli("sft", *arguments)
        assert (result.code, "held nothing out" in result.err) == (0, False)


def test_a_reason_without_words_of_its_own_is_still_printed():
    assert "dropped 2 episodes: some new reason" in str(Summary(dropped=Counter(some_new_reason=2)))
