"""Processes that share servers."""

import contextlib
import random

import pytest
from support import eventually, unused_url

from graphjin_env import InvalidRequest, Pool, Runner
from graphjin_env.sandbox import Solver


def hold_every_world(stack, pool, task):
    for _ in range(pool.capacity):
        stack.enter_context(pool.step(task, wait=5))


@pytest.mark.parametrize("seed", range(8))
def test_ranks_fill_each_server_exactly(sandbox, tasks, seed):
    draw = random.Random(seed)
    sizes = [draw.randint(1, 4) for _ in range(3)]
    boxes, ranks = [sandbox(size, step=True) for size in sizes], draw.randint(2, sum(sizes))
    with contextlib.ExitStack() as stack:
        pools = [stack.enter_context(Pool([box.url for box in boxes], rank=r, ranks=ranks)) for r in range(ranks)]
        for pool in pools:
            hold_every_world(stack, pool, tasks[0])
        assert [box.worlds_in_use for box in boxes] == sizes
        assert max(pool.capacity for pool in pools) - min(pool.capacity for pool in pools) <= 1


def test_a_rank_whose_server_has_died_uses_another(sandbox, tasks):
    own, other = sandbox(1, step=True), sandbox(1, step=True)
    with Pool([own.url, other.url], rank=0, ranks=2) as pool, Runner(pool, Solver()) as runner:
        runner.run(tasks[:4])
        assert other.peak_worlds_in_use == 0
        own.close()
        assert runner.run(tasks[:1], n=2)[0].rewards == [1, 1]


def test_more_ranks_than_worlds_each_get_one_and_a_warning(box, caplog):
    with Pool(box.url, rank=5, ranks=6) as pool:
        assert pool.capacity == 1
    assert "6 ranks share 4 worlds" in caplog.text


def test_a_rank_must_be_one_of_the_ranks(box):
    with pytest.raises(InvalidRequest, match="counts from 0"):
        Pool(box.url, rank=2, ranks=2)


def test_a_server_that_is_still_booting_at_the_start_adds_its_worlds_later(sandbox, tasks):
    late = unused_url()
    with Pool([sandbox(2, step=True).url, late], rank=1, ranks=2) as pool, Runner(pool, Solver()) as runner:
        sandbox(4, step=True, listen=late.removeprefix("http://"))
        eventually(lambda: runner.run(tasks[:1]) and pool.capacity > 1)
        assert pool.capacity == 3
