"""Packs, checked against the rows that they came from."""

import copy
import itertools
import json
import random

import pytest

from graphjin_env import Completion, InvalidRequest, Runner, training_rows
from graphjin_env.sandbox import Solver
from graphjin_env.training import Collector, pack
from graphjin_env.training._log import read_batches


def row(prompt, sampled, advantage=1.0, **others):
    logprobs = [-0.5] * len(sampled or ())
    return {"prompt_token_ids": prompt, "token_ids": sampled, "logprobs": logprobs, "advantage": advantage, **others}


def random_rows(rng):
    """With so few different tokens, rows share prefixes of every length, repeat, and lie inside one another."""

    def tokens(least):
        return [rng.randrange(rng.choice([1, 2, 3])) for _ in range(rng.randint(least, 7))]

    rows = [row(tokens(1), tokens(0), rng.gauss(0, 1)) for _ in range(rng.randrange(25))]
    return [one | {"logprobs": [-rng.random() for _ in one["token_ids"]]} for one in rows]


def cases():
    for seed in range(200):
        rng = random.Random(seed)
        rows, max_tokens, ranks = random_rows(rng), rng.choice([14, 20, 40, 1000]), rng.randint(1, 5)
        yield rows, max_tokens, ranks, pack(rows, max_tokens=max_tokens, ranks=ranks)


def attended(tree, index):
    return [other for other, end in enumerate(tree["ends"]) if other <= index < end]


def sizes(packs):
    return [len(tree["input_ids"]) for tree in packs]


def prefixes(rows):
    """Each different run of tokens after which a trainer needs logits, or that leads to one."""
    inputs = [(one["prompt_token_ids"] + one["token_ids"])[:-1] for one in rows if one["token_ids"]]
    return {tuple(tokens[: end + 1]) for tokens in inputs for end in range(len(tokens))}


def test_a_small_tree():
    assert pack([row([1, 2], [5, 6], -1.0), row([1, 2], [3, 4], 1.0)]) == [
        {
            "input_ids": [1, 2, 3, 5],
            "position_ids": [0, 1, 2, 2],
            "ends": [4, 4, 3, 4],
            "sources": [1, 2, 1, 3],
            "targets": [3, 4, 5, 6],
            "advantages": [1.0, 1.0, -1.0, -1.0],
            "logprobs": [-0.5] * 4,
            "temperatures": [1.0] * 4,
            "rows": [1, 1, 0, 0],
        }
    ]


def test_each_sampled_token_is_a_target_once_and_sees_just_what_came_before_it():
    for rows, _, _, packs in cases():
        found = [[] for _ in rows]
        for tree in packs:
            columns = [tree[key] for key in ("rows", "sources", "targets", "advantages", "logprobs")]
            for number, source, *values in zip(*columns, strict=True):
                found[number].append([[tree["input_ids"][index] for index in attended(tree, source)], *values])
        assert found == [
            [
                [one["prompt_token_ids"] + one["token_ids"][:place], token, one["advantage"], one["logprobs"][place]]
                for place, token in enumerate(one["token_ids"])
            ]
            for one in rows
        ]


def test_a_tokens_position_counts_the_tokens_that_it_sees():
    for *_, packs in cases():
        for tree in packs:
            assert tree["position_ids"] == [len(attended(tree, index)) - 1 for index in range(len(tree["input_ids"]))]


def test_no_pack_holds_a_prefix_twice():
    for rows, _, _, packs in cases():
        for tree in packs:
            assert len(tree["input_ids"]) == max(1, len(prefixes(rows[number] for number in set(tree["rows"]))))


def test_no_pack_passes_max_tokens():
    for _, max_tokens, _, packs in cases():
        assert max(sizes(packs)) <= max_tokens


def test_every_rank_gets_the_same_number_of_packs():
    for _, _, ranks, packs in cases():
        assert len(packs) >= ranks
        assert len(packs) % ranks == 0


def test_rows_that_fit_one_tree_take_one_pack_a_rank():
    for rows, max_tokens, ranks, packs in cases():
        if len(prefixes(rows)) <= max_tokens:
            assert len(packs) == ranks


def test_no_other_cuts_of_the_sorted_rows_give_a_smaller_largest_pack():
    for seed in range(50):
        rows = [one for one in random_rows(random.Random(seed)) if one["token_ids"]] + [row([0], [0])]
        rows.sort(key=lambda one: (one["prompt_token_ids"] + one["token_ids"])[:-1])
        best = min(
            max(len(prefixes(part)) for part in (rows[:first], rows[first:second], rows[second:]))
            for first, second in itertools.combinations_with_replacement(range(len(rows)), 2)
        )
        assert max(sizes(pack(rows, ranks=3))) == best


def test_the_largest_packs_come_first():
    for *_, packs in cases():
        assert sizes(packs) == sorted(sizes(packs), reverse=True)


def test_groups_of_one_size_are_shared_evenly():
    rows = [row([9] * 100 + [group] * 10, [attempt] * 5) for attempt in range(8) for group in range(4)]
    assert sizes(pack(rows, ranks=4)) == [100 + 10 + 8 * 4] * 4


def test_without_rows_each_rank_has_a_token_to_run_on():
    nothing = {key: [] for key in ("sources", "targets", "advantages", "logprobs", "temperatures", "rows")}
    assert pack([], ranks=2) == [{"input_ids": [0], "position_ids": [0], "ends": [1], **nothing}] * 2


def test_packs_are_plain_json():
    packs = pack([row((1, 2), (3, 4))], ranks=2)
    assert json.loads(json.dumps(packs)) == packs


def test_changing_a_pack_leaves_the_rows_alone():
    rows = [row([1, 2], [3, 4])]
    before = copy.deepcopy(rows)
    for column in pack(iter(rows))[0].values():
        column.clear()
    assert rows == before


def test_logprobs_are_none_if_the_policy_gave_none():
    assert [tree["logprobs"] for tree in pack([row([1], [2], logprobs=None)], ranks=2)] == [None, None]


def test_each_target_has_its_rows_temperature():
    [tree] = pack([row([1], [2, 3], temperature=0.7), row([1], [4], temperature=2)])
    assert dict(zip(tree["targets"], tree["temperatures"], strict=True)) == {2: 0.7, 3: 0.7, 4: 2.0}


@pytest.mark.parametrize("temperature", [0, None])
def test_a_greedy_row_and_one_of_unknown_temperature_are_scored_at_1(temperature):
    assert pack([row([1], [2], temperature=temperature)])[0]["temperatures"] == [1.0]


def test_a_completions_temperature_reaches_the_pack_also_through_the_log(sandbox, tmp_path):
    solve, log = Solver(), tmp_path / "train.jsonl"

    def policy(state):
        return Completion(solve(state), prompt_token_ids=[1], token_ids=[2], temperature=0.7)

    with (
        Runner(sandbox(step=True).url, policy) as runner,
        Collector(runner, runner.tasks(), n=2, groups=1, log=log) as collector,
    ):
        played = next(collector).rows()
    [stored] = read_batches(log)
    for rows in played, training_rows(stored.groups):
        assert set(pack(rows)[0]["temperatures"]) == {0.7}


def test_a_row_of_exactly_max_tokens_fits():
    assert pack([row([1, 2], [3, 4])], max_tokens=4)[0]["targets"] == [3, 4]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (row([1] * 7, [2] * 2), "row 1 has 9 tokens, and is never cut: raise max_tokens=8"),
        (row([1], None), "row 1 has no token_ids"),
        (row(None, [2]), "row 1 has no prompt_token_ids"),
        (row([1], [2], logprobs=[-1.0, -1.0]), "row 1 has 2 logprobs for 1 sampled tokens"),
        (row([1], [2], logprobs=None), "row 1 has no logprobs, and other rows have them"),
        (row([1], [2], float("nan")), "row 1's advantage must be a finite number"),
        (row([1], [2], temperature=float("inf")), "row 1's temperature must be a finite number"),
        (row([1], [2], temperature=-1), "row 1's temperature must not be negative"),
    ],
)
def test_a_bad_row_is_named(bad, message):
    with pytest.raises(InvalidRequest, match=message):
        pack([row([1], [2]), bad], max_tokens=8)


@pytest.mark.parametrize("name", ["max_tokens", "ranks"])
@pytest.mark.parametrize("value", [0, 1.5, None])
def test_a_bad_option_is_named(name, value):
    with pytest.raises(InvalidRequest, match=f"{name} must be a whole number"):
        pack([], **{name: value})
