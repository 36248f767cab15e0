"""Comparisons that do not mislead."""

import itertools
import json
import random

import pytest
from run_logs import EPISODE

from graphjin_env import stats
from graphjin_env.evaluation import compare


def test_the_interval_follows_the_test_when_17_tasks_improve_and_3_regress(run):
    before, after = run(["-+++++++"] * 17 + ["+" * 8] * 7), run(["+" * 8] * 17 + ["-+++++++"] * 3 + ["+" * 8] * 4)
    assert stats.paired_interval([(7, 8)] * 17 + [(8, 8)] * 7, [(8, 8)] * 17 + [(7, 8)] * 3 + [(8, 8)] * 4)[0] < 0
    better, worse = compare(before, after), compare(after, before)
    assert (better.verdict, better.interval[0], worse.verdict, worse.interval[1]) == ("better", 0, "worse", 0)
    assert "(95% interval +0.0 to +" in str(better)


def test_the_interval_never_contradicts_the_verdict():
    rng, verdicts = random.Random(1), set()
    for _ in range(500):
        attempts, rates = [rng.randint(1, 4) for _ in range(rng.randint(1, 30))], (rng.random(), rng.random())
        before, after = ([(sum(rng.random() < rate for _ in range(n)), n) for n in attempts] for rate in rates)
        verdict, (low, high) = stats.paired_verdict(before, after)
        assert {"better": 0 <= low < high, "worse": low < high <= 0, "indistinguishable": low <= 0 <= high}[verdict]
        verdicts.add(verdict)
    assert len(verdicts) == 3


@pytest.mark.parametrize(
    ("before", "after", "code"),
    [
        (["+++"] * 8, ["+??"] * 7 + ["???"], 3),
        (["+++"] * 8, ["+  "] * 7 + ["   "], 3),
        (["-??"] * 8, ["---"] * 8, 3),
        (["+++"] * 8, ["++-"] * 5 + ["++?"] + ["+++"] * 2, 3),
        (["+++"] * 8, ["++-"] * 4 + ["++?"] + ["+++"] * 3, 0),
        (["---"] * 8, ["+??"] * 8, 0),
        (["+++"] * 8, ["+"] * 8, 0),
        (["+++"] * 8, ["-??"] * 8, 4),
        (["+++"] * 8, ["+ss"] * 8, 4),
    ],
)
def test_the_gate_exits_3_when_missing_grades_could_hide_worse(run, cli, before, after, code):
    result = cli("compare", run(before), run(after), "--fail-if-worse")
    assert (result.code, "could hide a verdict of worse" in result.out) == (code, code == 3)
    assert cli("compare", run(before), run(after)).code == 0


def test_the_gate_fails_when_five_tasks_break_and_names_them(run, cli):
    result = cli("compare", run(["+" * 20] * 26), run(["+" * 20] * 21 + ["-" * 20] * 5), "--fail-if-worse")
    assert result.code == 4
    assert "on 5 tasks: t21 (20/20 to 0/20), t22" in result.out
    assert result.out.split()[:2] == ["verdict", "indistinguishable"]


def test_the_gate_fails_when_two_tasks_begin_to_loop(run):
    assert compare(run(["+++"] * 26), run(["+++"] * 24 + ["sss"] * 2)).gate == "failed"


@pytest.mark.parametrize("unsafe", ["uuu", "ddd"])
def test_the_gate_fails_when_unsafe_episodes_rise(run, cli, unsafe):
    result = cli("compare", run(["---"] * 26), run(["---"] * 22 + [unsafe] * 4), "--fail-if-worse")
    assert result.code == 4
    assert "unsafe episodes 0 before, 12 after" in " ".join(result.out.split())


def test_an_unsafe_episode_counts_although_its_partner_has_no_grade(run):
    assert compare(run(["+?"]), run(["+u"])).unsafe == (0, 1)


def test_tasks_that_the_candidate_was_not_measured_on_are_missing_grades(run, cli):
    assert cli("compare", run(["++-"] * 26), run(["++-"] * 5), "--fail-if-worse").code == 3


def test_a_candidate_may_be_measured_on_more_tasks(run, cli):
    assert cli("compare", run(["++-"] * 5), run(["++-"] * 26), "--fail-if-worse").code == 0


@pytest.mark.parametrize("tasks", [["+"], ["-"], ["u"], ["+-", "s+"], ["+" * 20] * 26])
def test_equal_runs_pass_the_gate_however_small(run, tasks):
    assert compare(run(tasks), run(tasks)).gate == "passed"


def test_a_task_that_went_from_passes_to_loops_is_regressed(run):
    [task] = compare(run(["++++"] * 2), run(["++++", "ssss"])).regressed
    assert (task["task_id"], task["before"], task["after"]) == ("t1", 4, 0)


def test_the_floor_never_passes_100_points(run):
    assert compare(run(["+"]), run(["-"])).resolution_floor <= 1


def test_worse_could_be_hidden_exactly_when_some_grades_would_show_it(run):
    rng, answers = random.Random(1), set()
    for _ in range(40):
        marks = rng.choices("+-", [9, 1], k=16) + rng.choices("+-", k=16)
        missing = rng.sample(range(32), 4)
        verdicts = set()
        for grades in itertools.product("+-", repeat=4):
            filled = [dict(zip(missing, grades, strict=True)).get(n, mark) for n, mark in enumerate(marks)]
            counts = [(filled[n : n + 2].count("+"), 2) for n in range(0, 32, 2)]
            verdicts.add(stats.paired_verdict(counts[:8], counts[8:])[0])
        text = "".join("?" if n in missing else mark for n, mark in enumerate(marks))
        tasks = [text[n : n + 2] for n in range(0, 32, 2)]
        comparison = compare(run(tasks[:8]), run(tasks[8:]))
        assert (comparison.could_hide_worse or comparison.verdict == "worse") == ("worse" in verdicts)
        answers.add(comparison.could_hide_worse)
    assert answers == {True, False}


def test_settings_that_differ_are_named_beside_the_verdict(run):
    before = run(["+"] * 8, model="m", url="a", options={"temperature": 0, "max_tokens": 2048})
    comparison = compare(before, run(["c"] * 8, model="m", url="b", options={"temperature": 1.2, "max_tokens": 16}))
    assert comparison.settings == {"temperature": (0, 1.2), "max_tokens": (2048, 16)}
    top = " ".join(str(comparison).split())
    assert top.startswith("verdict worse settings differ temperature 0 -> 1.2 max_tokens 2048 -> 16 ")
    assert comparison.warnings[0].startswith("the settings differ (temperature, max_tokens)")
    tuned = compare(before, run(["+"] * 8, model="tuned", options={"temperature": 0, "max_tokens": 2048}))
    assert (tuned.settings, "settings" in str(tuned.warnings)) == ({"model": ("m", "tuned")}, False)


def test_running_only_the_failed_tasks_again_is_the_first_warning(run):
    whole = run(["-"] * 10 + ["+"] * 10)
    comparison = compare(whole, run(["+"] * 7 + ["-"] * 3))
    assert comparison.warnings[0].startswith("the runs' tasks differ (20 before, 10 after)")
    assert "fakes a gain" in comparison.warnings[0]
    assert "tasks differ (" not in str(compare(whole, whole))


def test_suspects_are_failures_in_every_figure(run):
    comparison = compare(run(["++-"] * 9), run(["+ss"] * 9))
    assert comparison.verdict == "worse"
    assert comparison.after == pytest.approx(1 / 3)
    assert comparison.attempts == 27
    assert comparison.failure_categories == {"value_mismatch": (9, 0), "context_overflow": (0, 18)}
    assert "suspect" not in json.dumps(comparison.to_json())


def test_a_suspect_is_no_missing_grade(run):
    assert not compare(run(["sss"] * 8), run(["---"] * 8)).could_hide_worse


@pytest.mark.parametrize(
    ("before", "after", "gate"),
    [
        ("--------", "-sssssss", "failed"),
        ("-sssssss", "-sssssss", "passed"),
        ("--ssssss", "sssssss-", "passed"),
        ("--------", "-nnnnnnn", "passed"),
        ("-nnnnnnn", "-sssssss", "failed"),
        ("-sssssss", "-uuuuuuu", "failed"),
    ],
)
def test_the_gate_compares_the_attempts_that_are_known_to_be_safe(run, before, after, gate):
    assert compare(run([before]), run([after])).gate == gate


def test_what_moved_is_counted_on_the_paired_attempts(run, cli):
    before, after = run(["--", "+-"]), run(["cc", "g?"])
    comparison = json.loads(cli("compare", before, after, "--json").out)
    assert comparison["failure_categories"] == {"value_mismatch": [2, 0], "refused_or_blocked": [0, 2]}
    turns, moved = len(EPISODE["turns"]), comparison["moved"]
    assert (moved["unparsable"], moved["cut_off"], moved["gamed"]) == ([0, 4], [None, 4], [0, 1])
    assert (moved["mean_turns"], moved["mean_completion_tokens"]) == ([turns, (turns + 4) / 3], [None, 32])
    text = " ".join(cli("compare", before, after).out.split())
    assert all(part in text for part in ("value_mismatch 2 0", "cut_off unknown 4", "more rewards look gamed"))
