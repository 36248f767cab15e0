import random

import numpy as np
import pytest
import scipy.stats

from graphjin_env import stats


@pytest.mark.parametrize("degrees", [*range(1, 40), 112, 999, 20_000])
def test_the_t_quantile(degrees):
    assert stats._t_quantile(degrees) == pytest.approx(scipy.stats.t.ppf(0.975, degrees), rel=1e-9)


@pytest.mark.parametrize("tasks", [2, 9, 23, 113])
def test_with_one_attempt_the_interval_is_wilsons_at_the_t_quantile(tasks):
    level = 2 * scipy.stats.norm.cdf(scipy.stats.t.ppf(0.975, tasks - 1)) - 1
    for passes in range(tasks + 1):
        ours = stats.pass_rate_interval([(1, 1)] * passes + [(0, 1)] * (tasks - passes))
        test = scipy.stats.binomtest(passes, tasks)
        assert stats._wilson(passes / tasks, tasks, scipy.stats.norm.ppf(0.975)) == pytest.approx(
            test.proportion_ci(method="wilson")
        )
        if level < 1:  # with two tasks, the level rounds to 1
            assert ours == pytest.approx(test.proportion_ci(level, method="wilson"))


@pytest.mark.parametrize("seed", range(40))
def test_the_exact_test_and_the_paired_interval(seed):
    rng = random.Random(seed)
    tasks = rng.randint(2, 12)
    before, after = ([(rng.randint(0, 3), 3) for _ in range(tasks)] for _ in range(2))
    gains = np.array(after)[:, 0] - np.array(before)[:, 0]
    exact = scipy.stats.permutation_test([gains], np.sum, permutation_type="samples", n_resamples=np.inf)
    assert stats.paired_p_value(before, after) == pytest.approx(exact.pvalue)
    padded = scipy.stats.ttest_1samp([*gains / 3, 1, -1], 0).confidence_interval()
    assert stats.paired_interval(before, after) == pytest.approx(tuple(np.clip(padded, -1, 1)))


def test_with_one_attempt_the_exact_test_is_the_sign_test():
    before, after = [(0, 1)] * 1100 + [(1, 1)] * 1000, [(1, 1)] * 1100 + [(0, 1)] * 1000
    assert stats.paired_p_value(before, after) == pytest.approx(scipy.stats.binomtest(1100, 2100).pvalue)
