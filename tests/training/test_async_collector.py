"""A collector under asyncio."""

import asyncio
import itertools

import pytest
from support import eventually, snippets

from graphjin_env import InvalidRequest, Runner, batched
from graphjin_env.sandbox import Solver
from graphjin_env.training import Collector

solve = Solver()


def test_it_gives_the_batches_of_the_plain_loop_and_runs_the_policy_on_the_callers_loop(box, tasks):
    loops = set()

    async def policy(state):
        loops.add(asyncio.get_running_loop())
        return solve(state)

    async def main():
        batches = []
        async with Collector(Runner(box.url, policy), tasks, n=2, groups=2, staleness=1) as collector:
            async for batch in collector:
                batches.append(batch)
                async with collector.updating():
                    await asyncio.sleep(0)
                if len(batches) == 3:
                    break
        assert loops == {asyncio.get_running_loop()}
        return batches

    batches = asyncio.run(main())
    with Collector(Runner(box.url, solve), tasks, n=2, groups=2, staleness=1) as plain:
        expected = [group.task for batch in itertools.islice(plain, 3) for group in batch.groups]
    assert [group.task for batch in batches for group in batch.groups] == expected
    assert {row["version"] for row in batches[2].rows()} <= {1, 2}


def test_the_policy_stays_on_that_loop_when_a_thread_takes_the_batch(box, tasks):
    async def main():
        async def policy(state):
            assert asyncio.get_running_loop() is ours
            return solve(state)

        ours = asyncio.get_running_loop()
        async with Collector(Runner(box.url, policy), tasks, n=1, groups=1) as collector:
            return await asyncio.to_thread(next, collector)

    assert asyncio.run(main()).metrics["pass_rate"] == 1


def test_a_thread_that_is_awaited_inside_updating_gets_a_world_from_the_paused_run(box, tasks, hang):
    seen = []

    def solve_only_the_first_task(state):
        seen.append(state.task_id)
        return solve(state) if state.task_id == seen[0] else hang(state)

    async def main():
        runner = Runner(box.url, solve_only_the_first_task)
        async with runner, Collector(runner, tasks, n=4, groups=1, staleness=1) as collector:
            [group] = (await anext(collector)).groups
            eventually(lambda: len(hang.calls) == 4)
            async with collector.updating(wait=False):
                return await asyncio.wait_for(asyncio.to_thread(runner.run, [group.task]), 20)

    assert asyncio.run(main())[0][0].passed


def test_a_batched_policy_works_too(box, tasks):
    async def main():
        async with Collector(Runner(box.url, batched(lambda states: list(map(solve, states)))), tasks) as collector:
            return await anext(collector)

    assert asyncio.run(main()).metrics["pass_rate"] == 1


@pytest.mark.parametrize("place", ["for a batch", "for an update", "inside an update"])
def test_cancelling_frees_every_world_and_keeps_the_step(box, tasks, place):
    async def policy(state):
        if next(calls) >= (0 if place == "for a batch" else 2):
            is_hanging.set()
            await asyncio.Event().wait()
        return solve(state)

    async def train():
        async with collector:
            await anext(collector)
            await is_hanging.wait()
            has_its_batch.set()
            async with collector.updating(wait=place == "for an update"):
                await asyncio.Event().wait()

    async def main():
        training = asyncio.create_task(train())
        await (is_hanging if place == "for a batch" else has_its_batch).wait()
        training.cancel()
        with pytest.raises(asyncio.CancelledError):
            await training
        assert box.worlds_in_use == 0

    calls, is_hanging, has_its_batch = itertools.count(), asyncio.Event(), asyncio.Event()
    collector = Collector(Runner(box.url, policy, concurrency=1), tasks, n=1, groups=1, staleness=1)
    asyncio.run(main())
    assert collector.state_dict()["step"] == (place != "for a batch")


@pytest.mark.parametrize("block", [next, lambda collector: collector.updating().__enter__()])
def test_a_call_that_would_block_the_policys_loop_is_refused(box, tasks, block):
    async def main():
        async with Collector(Runner(box.url, solve), tasks) as collector:
            block(collector)

    with pytest.raises(InvalidRequest, match="use `async"):
        asyncio.run(main())


def test_the_manuals_loop_runs(box):
    async def push_weights():
        if len(trained) == 2:
            raise EOFError

    [code], trained = snippets("Under asyncio", page="reference/collector.md"), []
    names = {"url": box.url, "policy": solve, "train": trained.append, "push_weights": push_weights, **globals()}
    exec("async def main():\n    " + code.replace("\n", "\n    "), names)
    with pytest.raises(EOFError):
        asyncio.run(names["main"]())
    assert all(trained)
