"""A run says what its pass rate hides: an early stop, passes that no model earned, and other opening messages."""

import json

import pytest
from support import SAMPLES, chat

from graphjin_env import OpenAIPolicy, PolicyError, Runner, chat_agent, sft
from graphjin_env.evaluation import compare, load_run, measure
from graphjin_env.sandbox import Solver


def failing_after(episodes, error):
    solve, seen = Solver(), set()

    def policy(state):
        seen.add(state.episode_id)
        if len(seen) > episodes:
            raise error
        return solve(state)

    return policy


@pytest.fixture
def measured(box, tasks, tmp_path):
    def run(policy, **options):
        with Runner(box.url, policy, concurrency=1) as runner:
            return measure(runner, tasks=tasks[:4], repeats=1, out=tmp_path / "run.jsonl", **options)

    return run


def test_a_log_says_why_its_run_stopped(measured):
    run = measured(failing_after(2, PolicyError("the key was revoked", status=401, kind="policy_refused")))
    assert "the key was revoked" in run.summary.warnings[0]
    assert load_run(run.path).summary.warnings[0] == run.summary.warnings[0]


def test_a_log_names_the_error_that_a_policy_raised(measured, tmp_path):
    with pytest.raises(Exception, match="out of memory"):
        measured(failing_after(2, MemoryError("out of memory")))
    assert "out of memory" in load_run(tmp_path / "run.jsonl").summary.warnings[0]


def test_a_resumed_run_is_no_longer_stopped(measured):
    revoked = PolicyError("the key was revoked", status=401, kind="policy_refused")
    measured(failing_after(2, revoked))
    resumed = measured(failing_after(4, None), resume=True)
    assert "stopped early" not in str(resumed.summary)
    assert "stopped early" not in str(load_run(resumed.path).summary)


def test_a_log_that_was_cut_short_says_so(measured):
    log = measured(Solver()).path
    log.write_text("".join(log.read_text().splitlines(keepends=True)[:2]))
    assert load_run(log).summary.warnings[0].startswith("it stopped early without saying why")


def test_the_sample_of_a_stopped_log_opens(tmp_path):
    sample = SAMPLES / "run-v1-stopped.jsonl"
    assert load_run(sample).summary.warnings[0] == "it stopped early: it was interrupted"
    assert "stopped early: it was interrupted" in str(compare(sample, sample))
    sft.convert([sample], tmp_path / "records.jsonl")
    assert (tmp_path / "records.jsonl").read_text()


def test_passes_that_needed_no_model_are_counted(box, tasks):
    with Runner(box.url, lambda _: "nonsense") as runner:
        summary = measure(runner, tasks=[task for task in tasks if task.category == "refusal"], repeats=1).summary
    passes = sum(passed for passed, _ in summary.by_task.values())
    assert summary.passes_without_model_call == passes > 0
    assert f"{passes} of {passes} passes came with no model call" in str(summary)


@pytest.mark.parametrize(("date", "is_said"), [("2026-03-01", False), ("2026-04-01", True)])
def test_a_comparison_says_when_the_opening_messages_differ(box, tampered, peer, tasks, date, is_said):
    agent = chat_agent(OpenAIPolicy(peer(lambda _: chat("37")).url, "model"))

    def measured_on(day):
        proxy = tampered(box, lambda _, body: body.get("capabilities", {}).update(freeze_time=day))
        with Runner(proxy.url, agent=agent) as runner:
            return measure(runner, tasks=tasks[:2], repeats=1)

    comparison = compare(measured_on("2026-03-01"), measured_on(date))
    assert ("opening messages differ on 2 tasks" in str(comparison)) == is_said


def test_grpo_says_that_no_completion_parses(cli, peer):
    out = cli("grpo", "--sandbox", "--policy", peer(lambda _: chat("Eight, I think.")).url, "--model", "m").out
    assert "did not parse" in out
    assert "temperature" not in out


def test_tasks_are_chosen_by_family(cli):
    chosen = json.loads(cli("tasks", "--sandbox", "--family", "invoices", "--json").out)
    assert {task["family"] for task in chosen} == {"invoices"}


def test_an_unknown_family_is_refused(cli):
    assert "no task has the family 'mined'" in cli("measure", "--sandbox", "--family", "mined").err
