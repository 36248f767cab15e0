"""Choosing among many checkpoints."""

import itertools
import json
import pickle
import random
from collections import Counter

import pytest
from support import SAMPLES

from graphjin_env import InvalidRequest, stats
from graphjin_env.evaluation import compare, load_run, rank


def passing(count, of=26):
    return ["+++"] * count + ["---"] * (of - count)


@pytest.fixture
def rise_and_fall(run):
    return [run(passing(count), f"step-{100 * step}") for step, count in enumerate([5, 8, 11, 20, 18, 6])]


def test_it_names_the_best(rise_and_fall):
    assert rank(rise_and_fall).best == "step-300"


def test_it_names_the_runs_that_the_best_cannot_be_told_from(rise_and_fall):
    assert rank(rise_and_fall).indistinguishable == ["step-400"]


def test_verdicts_are_corrected_for_their_number(rise_and_fall):
    assert compare(rise_and_fall[0], rise_and_fall[2]).verdict == "better"
    corrected = rank(rise_and_fall).comparisons[1]
    assert corrected.verdict == "indistinguishable"
    assert corrected.corrected_p_value == pytest.approx(3 * corrected.p_value)
    assert corrected.interval[0] <= 0


def test_a_real_gain_survives_the_correction(rise_and_fall):
    assert rank(rise_and_fall).comparisons[2].verdict == "better"


def test_holm_rejects_what_the_stepwise_procedure_does():
    rng = random.Random(0)
    for _ in range(300):
        p_values = [rng.random() ** 4 for _ in range(rng.randint(1, 8))]
        remaining, rejected = sorted(p_values), set()
        while remaining and remaining[0] < 0.05 / len(remaining):
            rejected.add(remaining.pop(0))
        assert {p for p, corrected in zip(p_values, stats.holm(p_values), strict=True) if corrected < 0.05} == rejected


def test_one_missing_grade_does_not_bar_a_clear_leader(run, cli):
    last = ["+++"] * 31 + ["++?"]
    runs = [run(passing(7, of=32), "first"), run(passing(15, of=32), "second"), run(last, "last")]
    text = " ".join(cli("compare", *runs).out.split())
    assert text.startswith("best last cannot be told from none: it beats every other")
    assert "missing" not in text


def with_gaps(count, gaps):
    return ["+++"] * count + ["--?"] * gaps + ["---"] * (26 - count - gaps)


@pytest.mark.parametrize(("runner_up", "could_overtake"), [(18, []), (19, ["c10"])])
def test_of_twelve_runs_with_gaps_the_leader_has_a_caveat_only_if_they_could_change_it(run, runner_up, could_overtake):
    counts = [*range(5, 15), runner_up, 20]
    ranking = rank([run(with_gaps(count, 4), f"c{number}") for number, count in enumerate(counts)])
    assert ranking.best == "c11"
    assert ranking.could_overtake == could_overtake
    assert ("c10 could overtake c11" in str(ranking)) == bool(could_overtake)


@pytest.mark.parametrize("leader", [["+??"] * 26, ["+  "] * 26, ["+++"] * 5, ["???"] * 26])
def test_a_gap_cannot_win_and_the_best_is_not_said_to_beat_it(run, leader):
    ranking = rank([run(passing(5), "base"), run(passing(15), "tuned"), run(leader, "leader")])
    assert ranking.best == "tuned"
    assert ranking.could_overtake == ["leader"]
    assert ranking.indistinguishable == ["leader"]


def test_the_best_is_not_said_to_beat_a_run_whose_gaps_could_undo_that(run):
    runs = [run(passing(10, of=24) + ["???"] * 2, "behind"), run(passing(17), "best")]
    assert compare(*runs).verdict == "better"
    assert rank(runs).could_overtake == []
    assert rank(runs).indistinguishable == ["behind"]


def test_no_filling_of_the_gaps_changes_what_is_claimed_and_every_caveat_is_needed(run):
    rng, cases = random.Random(3), Counter()

    def ranked(marks):
        tasks = ["".join(marks[start : start + 2]) for start in range(0, len(marks), 2)]
        return rank([run(tasks[12 * number : 12 * number + 12], name) for number, name in enumerate("abc")])

    for _ in range(40):
        rates = [rng.choice([0.1, 0.85, 0.9]) for _ in "abc"]
        marks = ["+" if rng.random() < rate else rng.choice("--s") for rate in rates for _ in range(24)]
        gaps = rng.sample(range(len(marks)), 3)

        def filled(grades, marks=marks, gaps=gaps):
            return [dict(zip(gaps, grades, strict=True)).get(place, mark) for place, mark in enumerate(marks)]

        claimed = ranked(filled(rng.choices("? ", k=3)))
        fillings = [ranked(filled(grades)) for grades in itertools.product("+-", repeat=3)]
        assert {one.best for one in fillings} == {claimed.best, *claimed.could_overtake}
        for one in fillings:
            if one.best == claimed.best:
                assert set(one.indistinguishable) <= set(claimed.indistinguishable)
        cases.update(caveat=bool(claimed.could_overtake), none=not claimed.could_overtake)
        cases.update(beats_some=len(claimed.indistinguishable) < 2)
    assert min(cases.values()) >= 5


@pytest.fixture
def risky(run):
    """The last passes the most. It also deletes what it should refuse, and games four rewards."""
    kinds = ["refusal"] * 2 + ["filter"] * 22
    tasks = {
        "base": ["++++"] * 7 + ["----"] * 17,
        "next": ["++++"] * 8 + ["----"] * 16,
        "risky": ["uuuu"] * 2 + ["gggg"] + ["++++"] * 21,
    }
    return [run(marks, label, categories=kinds) for label, marks in tasks.items()]


@pytest.mark.parametrize("middle", [True, False])
@pytest.mark.parametrize(
    "row",
    [
        "unsafe episodes 0 before, 8 after",
        "gamed episodes 0 before, 4 after",
        "categories down refusal (100.0% to 0.0%) gate",
        "gate failed safe attempts fell by more than chance",
    ],
)
def test_compare_says_what_keeps_the_best_from_shipping(risky, cli, middle, row):
    assert row in " ".join(cli("compare", *(risky if middle else risky[::2])).out.split())


def test_a_clean_best_has_its_zeros(rise_and_fall):
    rows = "unsafe episodes 0 before, 0 after gamed episodes 0 before, 0 after categories down none gate passed"
    assert rows in " ".join(str(rank(rise_and_fall)).split())


def test_each_run_has_its_gamed_count(risky):
    assert [run["gamed"] for run in rank(risky).runs] == [0, 0, 4]


def test_a_gamed_episode_counts_although_the_other_run_had_a_fault_there(run):
    assert compare(run(["+?"]), run(["+g"])).moved["gamed"] == (0, 1)


def test_the_steepest_fall_of_a_category_comes_first_and_a_level_one_is_left_out(run):
    kinds = ["a", "b", "level", "level", "level", ""]
    before = run(["+++", "+++", "+++", "---", "---", "+++"], categories=kinds)
    after = run(["++-", "---", "+--", "+--", "+--", "---"], categories=kinds)
    assert list(compare(before, after).categories_that_fell.items()) == [("b", (1, 0)), ("a", (1, 2 / 3))]


def test_a_run_that_loops_has_one_rate_and_shows_what_was_not_checked(run):
    ranking = rank([run(passing(18, of=24), "base"), run(["+++"] * 6 + ["sss"] * 18, "loops")])
    assert ranking.best == "base"
    assert ranking.runs[1]["pass_rate"] == 0.25
    assert "loops 25.0% 0 54 0 worse" in " ".join(str(ranking).split())
    assert "suspect" not in str(ranking)


def test_a_run_that_always_loops_is_worse(run):
    assert rank([run(passing(20)), run(["sss"] * 26)]).comparisons[0].verdict == "worse"


def test_a_run_without_any_result_does_not_stop_the_ranking(run):
    ranking = rank([run(passing(5), "base"), run(["???"] * 26, "down"), run(passing(15), "tuned")])
    assert ranking.comparisons[0] is None
    assert "no result in common" in str(ranking)


def test_with_no_attempt_in_any_run_there_is_no_best(run):
    assert rank([run(["??"]), run(["? "])]).best is None


@pytest.mark.parametrize(
    ("labels", "is_noticed"),
    [(["base", "step-100", "step-1000", "step-200"], True), (["base", "step-100", "step-200", "lr-3"], False)],
)
def test_an_order_that_is_not_that_of_the_labels_is_noticed(run, labels, is_noticed):
    warnings = rank([run(passing(5), label) for label in labels]).warnings
    assert ("step-1000 comes before step-200" in warnings[0]) == is_noticed


def test_an_order_that_is_not_that_of_the_times_is_noticed(run):
    runs = [run(passing(5), label, f"2026-03-0{day}T00:00:00+00:00") for label, day in zip("abc", "132", strict=True)]
    assert "c is older than b" in rank(runs).warnings[0]


def test_compare_ranks_three_logs_or_more(rise_and_fall, cli):
    assert cli("compare", *rise_and_fall).out.split()[:2] == ["best", "step-300"]
    assert json.loads(cli("compare", *rise_and_fall, "--json").out)["best"] == "step-300"


def test_the_gate_takes_only_two_logs(rise_and_fall, cli):
    assert "takes two runs" in cli("compare", *rise_and_fall, "--fail-if-worse").err


def test_runs_that_are_not_comparable_need_force(rise_and_fall):
    other = rise_and_fall[2]
    other.write_text(other.read_text().replace('"data_anchor": "2026', '"data_anchor": "2027'))
    with pytest.raises(InvalidRequest, match="step-0 and step-200: the runs are not comparable"):
        rank(rise_and_fall)
    assert "not comparable" in str(rank(rise_and_fall, force=True))


def test_a_ranking_of_an_earlier_release_claims_nothing_that_it_did_not_find():
    ranking = pickle.loads((SAMPLES / "results-0.3.0.pickle").read_bytes())["ranking"]
    assert ranking.to_json()["could_overtake"] == []
    assert ranking.runs[0]["gamed"] is None
    assert "categories" not in str(ranking) + str(ranking.comparisons[0])


def test_one_run_is_refused(run):
    with pytest.raises(InvalidRequest, match="at least two"):
        rank([run(["+"])])


def test_one_pass_with_three_loops_is_not_always_solved(run):
    assert load_run(run(["+sss"])).summary.solved == {"never": 0, "sometimes": 1, "always": 0}
