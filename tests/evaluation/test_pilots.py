"""What a measurement costs, and a pilot that grows into the whole of it. Only the tests move the clock."""

import itertools

import pytest
from support import SAMPLES, chat, jsonl, program

from graphjin_env import Completion, GraphJinError, InvalidRequest, OpenAIPolicy, Runner
from graphjin_env.evaluation import load_run, measure
from graphjin_env.evaluation._measure import TaskSample
from graphjin_env.sandbox import Solver

solve = Solver()


@pytest.fixture
def pilot(cli, log):
    def run(*flags):
        return cli("measure", "--sandbox", "--repeats", 1, "--out", log, "--resume", *flags)

    return run


def played(log):
    return [record["task_id"] for record in jsonl(log.read_text()) if "repeat" in record]


def test_a_pilot_grows_without_playing_a_task_again(pilot, log, tasks):
    for flags in ["--limit", 5], ["--limit", 9], []:
        assert pilot(*flags).code == 0
    assert sorted(played(log)) == sorted(task.task_id for task in tasks)


def test_it_is_a_sample_until_it_has_every_task(pilot, log):
    pilot("--limit", 5)
    assert "no interval" in pilot("--limit", 9).out
    assert load_run(log).summary.tasks == 9
    assert "95% interval" in pilot().out
    assert load_run(log).summary.sampled_from is None


def test_a_sample_starts_with_the_tasks_of_its_log(pilot, log, tasks):
    pilot("--task", tasks[-1].slug, "--task", tasks[-2].slug)
    assert pilot("--limit", 3).code == 0
    assert len(played(log)) == 3


def test_a_grown_log_gives_what_one_measurement_gives(box, tasks, log):
    runner = Runner(box.url, solve)
    measure(runner, tasks=tasks[2:4], repeats=1, out=log)
    grown = measure(runner, tasks=tasks[:6], repeats=2, out=log, resume=True)
    assert grown.summary == load_run(log).summary
    assert list(grown.summary.by_task.items()) == list(
        measure(runner, tasks=tasks[:6], repeats=2).summary.by_task.items()
    )


def test_a_resume_that_leaves_a_task_out_is_refused_and_changes_nothing(box, tasks, log):
    runner = Runner(box.url, solve)
    measure(runner, tasks=tasks[:2], repeats=1, out=log)
    before = log.read_bytes()
    with pytest.raises(InvalidRequest, match=f"lacks 1 task of it, such as {tasks[0].slug}"):
        measure(runner, tasks=tasks[1:5], repeats=2, out=log, resume=True)
    assert log.read_bytes() == before


def test_the_sample_of_a_grown_log_opens():
    assert load_run(SAMPLES / "run-v1-more-tasks.jsonl").summary.graded_tasks == 2


def test_a_grown_log_gives_records_for_tuning(cli, tmp_path):
    assert cli("sft", SAMPLES / "run-v1-more-tasks.jsonl", "--out", tmp_path / "sft.jsonl").code == 0
    assert len(jsonl((tmp_path / "sft.jsonl").read_text())) >= 2


def test_a_log_that_loses_a_task_is_damaged(log):
    sample = (SAMPLES / "run-v1-more-tasks.jsonl").read_text()
    log.write_text(sample + '{"schema_version": "graphjin-env.tasks/v1", "tasks": []}\n')
    with pytest.raises(GraphJinError, match="cannot leave the run"):
        load_run(log)


def test_a_pilot_estimates_all_of_the_tasks(sandbox, tasks, clock):
    def policy(state):
        clock.advance(2)
        return Completion(solve(state), 100, 7)

    runner = Runner(sandbox(4, step=True).url, policy, concurrency=1)
    summary = measure(runner, tasks=TaskSample(tasks[:2], 60), repeats=2).summary
    turns = 120 * summary.mean_turns
    assert summary.estimate_for_all == {
        "episodes": 120,
        "worlds": 4,
        "prompt_tokens": 100 * turns,
        "completion_tokens": 7 * turns,
        "seconds": 2 * turns / 4,
    }
    assert f"{100 * turns:,.0f} prompt" in str(summary)
    assert "0:02:00 with 4 worlds busy" in str(summary)


def test_a_whole_measurement_has_no_estimate(pilot):
    assert "estimate" not in pilot().out


def test_a_summary_says_where_the_time_went(box, tampered, tasks, clock, log):
    proxy = tampered(box, lambda request, _: clock.advance(1) if request.path == "/step" else None)
    measure(Runner(proxy.url, lambda state: clock.advance(3) or solve(state)), tasks=tasks[:1], repeats=1, out=log)
    summary = load_run(log).summary
    assert "the model 75%, the server 25%; 0 rate limits" in str(summary)
    assert summary.metrics["time/model"] == 0.75


def test_a_summary_counts_rate_limits(box, peer, tasks, log):
    replies = itertools.chain([(429, {})] * 2, itertools.repeat(chat(program(""))))
    measure(Runner(box.url, OpenAIPolicy(peer(lambda _: next(replies)).url, "m")), tasks=tasks[:1], repeats=1, out=log)
    assert "; 2 rate limits" in str(load_run(log).summary)
