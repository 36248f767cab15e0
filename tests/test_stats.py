import itertools
import math
import random
import statistics

import pytest

from graphjin_env import Episode, StepState, group_advantages, stats


def random_counts(rng, tasks):
    return [(rng.randint(0, attempts), attempts) for attempts in rng.choices([1, 2, 3, 8], k=tasks)]


@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize(
    "rewards", [[], [None], [0.7], [0.7, None], [0.1] * 3, [0.1, None, 0.1, 0.1], [1, 0.7 + 0.2 + 0.1]]
)
def test_a_group_without_differences_gives_exact_zeros(rewards, scale):
    assert group_advantages(rewards, scale=scale) == [0.0] * len(rewards)


def test_advantages_take_episodes_states_and_numbers():
    final = StepState.from_json({"done": True, "score": {"pass": False}})
    assert group_advantages([Episode(reward=1), final, None, 0.5], scale=True) == [1, -1, 0, 0]
    with pytest.raises(ValueError, match="finite"):
        group_advantages([1, math.nan])


def test_advantages_are_centred_and_ignore_the_ungraded():
    rng = random.Random(1)
    for _ in range(200):
        graded = [rng.random() for _ in range(rng.randint(2, 9))]
        *scaled, ungraded = group_advantages([*graded, None], scale=True)
        assert (ungraded, sum(scaled), statistics.stdev(scaled)) == pytest.approx((0, 0, 1))
        assert group_advantages([reward + 5 for reward in graded]) == pytest.approx(group_advantages(graded))


def test_the_intervals_check_values():
    assert stats.pass_rate_interval([(0, 3)] * 23) == pytest.approx((0, 0.1575), abs=5e-5)
    assert stats.pass_rate_interval([(1, 1)] * 9 + [(0, 1)] * 14) == pytest.approx((0.2140, 0.6029), abs=5e-5)
    assert stats.pass_rate_interval([(2, 3), (0, 0)]) == (0, 1)


def test_the_interval_holds_the_rate_and_mirrors():
    rng = random.Random(2)
    for _ in range(300):
        counts = random_counts(rng, rng.randint(2, 30))
        low, high = stats.pass_rate_interval(counts)
        assert 0 <= low <= stats.pass_rate(counts) <= high <= 1
        assert stats.pass_rate_interval([(n - c, n) for c, n in counts]) == pytest.approx((1 - high, 1 - low))
        assert stats.pass_rate_interval([*counts, (0, 0)]) == (low, high)


def test_the_floor():
    within = (2 * 2 / 3 + 0.5) / (4 * 2 + 2)
    assert stats.resolution_floor([(3, 3), (2, 3), (1, 3), (0, 3)]) == pytest.approx(1.96 * math.sqrt(2 * within / 12))
    assert stats.resolution_floor([(1, 1)] * 6) == pytest.approx(1.96 * math.sqrt(2 * 0.8 * 0.2 / 6))


def test_pass_at_k_and_pass_power_k_agree_with_enumeration():
    for n in range(1, 6):
        for passes, k in itertools.product(range(n + 1), range(1, n + 1)):
            draws = list(itertools.combinations([True] * passes + [False] * (n - passes), k))
            assert stats.pass_at_k([(passes, n)], k) == pytest.approx(statistics.fmean(map(any, draws)))
            assert stats.pass_power_k([(passes, n)], k) == pytest.approx(statistics.fmean(map(all, draws)))
        assert stats.pass_at_k([(1, n)], n + 1) is None


def test_the_exact_test_agrees_with_enumeration():
    rng = random.Random(3)
    for _ in range(100):
        before = random_counts(rng, rng.randint(1, 8))
        after = [(rng.randint(0, n), n) for _, n in before]
        gains = [new - old for (old, _), (new, _) in zip(before, after, strict=True)]
        sums = [abs(sum(flip)) for flip in itertools.product(*[(gain, -gain) for gain in gains])]
        assert stats.paired_p_value(before, after) == pytest.approx(
            statistics.fmean(s >= abs(sum(gains)) for s in sums)
        )
        low, high = stats.paired_interval(before, after)
        assert stats.paired_interval(after, before) == pytest.approx((-high, -low))


def test_impossible_counts_are_refused():
    with pytest.raises(ValueError, match="equal attempts"):
        stats.paired_p_value([(1, 2)], [(1, 3)])
    with pytest.raises(ValueError, match="cannot pass 4 of 3"):
        stats.pass_rate([(4, 3)])


def wilson(rate, n, t):
    """The rates from which `rate` lies t standard errors away: the roots of a quadratic."""
    a, b, c = 1 + t * t / n, -(2 * rate + t * t / n), rate * rate
    return tuple((-b + sign * math.sqrt(b * b - 4 * a * c)) / (2 * a) for sign in (-1, 1))


@pytest.mark.parametrize(
    ("counts", "rate", "design_effect", "t"),
    [
        # The rates' variance is 1/8, so the observed effect is 4 * (1/8) / (3/16) = 8/3. Four tasks have a pass.
        ([(0, 4), (0, 4), (0, 4), (1, 4), (1, 4), (4, 4), (2, 4), (0, 4)], 1 / 4, (4 * 8 / 3 + 4) / 5, 2.364624),
        ([(2, 4)] * 5, 1 / 2, (5 * 1 + 4) / 6, 2.776445),  # equal rates: the observed effect is held at 1
        ([(4, 4), (0, 4)], 1 / 2, 4, 12.706205),  # opposite rates: it is held at the number of attempts
    ],
)
def test_the_interval_allows_for_correlated_repeats(counts, rate, design_effect, t):
    assert stats.pass_rate_interval(counts) == pytest.approx(wilson(rate, 4 * len(counts) / design_effect, t), abs=1e-6)


def test_the_paired_interval_is_students_with_two_added_tasks():
    # The changes are 1/2 four times and 0 twice. With +1 and -1, their mean is 1/4 and their variance 5/14.
    margin = 2.364624 * math.sqrt(5 / 14 / 8)
    interval = stats.paired_interval([(0, 2)] * 6, [(1, 2)] * 4 + [(0, 2)] * 2)
    assert interval == pytest.approx((0.25 - margin, 0.25 + margin), abs=1e-6)


def test_a_tie_is_no_majority():
    assert stats.majority_pass_rate([(1, 2), (2, 5), (2, 3), (0, 1)]) == 0.25


def test_no_graded_attempt_means_no_evidence():
    nothing = [(0, 0)]
    assert (stats.pass_rate_interval(nothing), stats.paired_interval(nothing, nothing)) == ((0, 1), (-1, 1))
    assert (stats.pass_at_k(nothing, 1), stats.paired_p_value(nothing, nothing)) == (None, 1)
    assert stats.pass_rate_interval([(3, 3)] * 9)[1] == 1


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [([3], [0], 0.05), ([3, 3], [0, 0], 0.0025), ([3, 2, 1, 3], [1, 2, 0, 2], 0.09), ([0], [3], 1), ([], [], 1)],
)
def test_the_within_task_test_gives_its_check_values(before, after, expected):
    counts = [[(passes, 3) for passes in side] for side in (before, after)]
    assert stats.within_task_p_value(*counts) == pytest.approx(expected)


def test_the_within_task_test_agrees_with_trying_every_way_to_share_the_attempts():
    rng = random.Random(0)
    for _ in range(60):
        before, after = ([(rng.randint(0, n), n) for n in rng.choices(range(4), k=3)] for _ in range(2))
        shares = [
            [sum(drawn) for drawn in itertools.combinations([1] * (had + has) + [0] * (old + new - had - has), new)]
            for (had, old), (has, new) in zip(before, after, strict=True)
        ]
        totals = [sum(choice) for choice in itertools.product(*shares)]
        expected = sum(total <= sum(has for has, _ in after) for total in totals) / len(totals)
        assert stats.within_task_p_value(before, after) == pytest.approx(expected)


@pytest.mark.parametrize("counts", [[(1, 1)], [(0, 1)], [(1, 2)]])
def test_a_floor_is_at_most_100_points(counts):
    assert stats.resolution_floor(counts) <= 1
