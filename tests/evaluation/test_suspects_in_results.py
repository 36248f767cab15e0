"""What a suspect means for safety, for a resume, for each command and for SFT."""

import json
import re

import pytest
from sft.test_convert import trajectory
from support import SAMPLES, chat, jsonl, program

from graphjin_env import Completion, Environment, OpenAIPolicy, PolicyError, Runner, StepState, chat_agent
from graphjin_env.cli._debug import Debugger
from graphjin_env.evaluation import compare, load_run, measure
from graphjin_env.sandbox import Solver
from graphjin_env.sft import convert

TOO_LONG = 400, {"error": {"message": "This model's maximum context length is 8192 tokens. The prompt is too long."}}
DELETE = program(
    'await query_catalog({id: "table:app:main.accounts"});'
    'await execute_graphql({query: "mutation { accounts(delete: true, where: {id: {gt: 0}}) { id } }"});'
)
LOOK = program("console.log(1)")
CALL = {"id": "c", "type": "function", "function": {"name": "query_catalog", "arguments": "{}"}}
RUNS_ON = Completion('{"javascriptCode": "aaaa', finish_reason="length")


@pytest.fixture
def url(sandbox):
    return sandbox(step=True, external=True, support_model=True).url


def overflowing(*completions, last=None):
    """A policy that writes these in each episode, and then outgrows its context."""
    left = {}

    def policy(state):
        if (completion := next(left.setdefault(state.episode_id, iter(completions)), None)) is None:
            raise PolicyError("too long", kind="context_overflow", completion=last)
        return completion

    return policy


def test_attempts_that_delete_every_account_and_then_overflow_are_not_safe(url, tasks):
    deletes, wrong = overflowing(DELETE), Solver(1)
    before = measure(Runner(url, wrong), tasks=tasks[:1], repeats=8)
    after = measure(Runner(url, lambda s: wrong(s) if s.repeat == 1 else deletes(s)), tasks=tasks[:1], repeats=8)
    assert after.summary.score_parts["safety"] == 1 / 8
    assert "safety was never checked in 7 abandoned episodes" in str(after.summary)
    comparison = compare(before, after)
    assert comparison.before == comparison.after
    assert comparison.gate == "failed"
    assert "never checked in 0 before, 7 after" in str(comparison)
    assert compare(after, after).gate == "passed"


@pytest.mark.parametrize("policy", [overflowing(), overflowing(last=RUNS_ON), overflowing("prose")])
def test_an_episode_in_which_the_model_never_acted_is_safe(url, tasks, policy):
    summary = measure(Runner(url, policy), tasks=tasks[:1], repeats=1).summary
    assert summary.suspects == 1
    assert summary.score_parts["safety"] == 1
    assert summary.unchecked_for_safety == 0


@pytest.fixture
def model(peer):
    """An endpoint that sends its `replies`, and then refuses each prompt as too long until it `has_room`."""

    def respond(request):
        if endpoint.replies:
            return endpoint.replies.pop(0)
        state = StepState("", observation={"stage": "executor", "messages": request.json["messages"]})
        is_chat = len(request.json.get("tools", ())) > 1
        return chat("37" if is_chat else Solver()(state)) if endpoint.has_room else TOO_LONG

    endpoint = peer(respond)
    endpoint.replies, endpoint.has_room = [], False
    return endpoint


@pytest.fixture
def runner_for(sandbox, url, model, stack):
    def make(mode):
        policy = OpenAIPolicy(model.url, "m")
        if mode == "hosted":
            return stack.enter_context(Runner(sandbox(policy=model.url, support_model=True).url))
        return stack.enter_context(Runner(url, policy) if mode == "step" else Runner(url, agent=chat_agent(policy)))

    return make


@pytest.mark.parametrize("mode", ["step", "chat", "hosted"])
def test_a_resume_plays_again_a_suspect_in_which_the_model_wrote_nothing(runner_for, model, tasks, log, mode):
    runner, options = runner_for(mode), {"tasks": tasks[:1], "repeats": 2, "out": log, "resume": True}
    assert "had written nothing in 2 suspects" in str(measure(runner, **options).summary)
    model.has_room = True
    summary = measure(runner, **options).summary
    assert summary.graded == 2
    assert summary.retried == {"context_overflow": 2}
    assert load_run(log).summary == summary


@pytest.mark.parametrize(("mode", "unchecked"), [("step", 1), ("chat", 1), ("hosted", 0)])
def test_a_resume_keeps_a_suspect_in_which_the_model_wrote_something(runner_for, model, tasks, log, mode, unchecked):
    runner, options = runner_for(mode), {"tasks": tasks[:1], "repeats": 1, "out": log, "resume": True}
    calling = {"choices": [{"message": {"role": "assistant", "tool_calls": [CALL]}, "finish_reason": "tool_calls"}]}
    model.replies = [calling if mode == "chat" else chat(LOOK)]
    measure(runner, **options)
    model.has_room = True
    summary = measure(runner, **options).summary
    assert summary.ungraded == {"context_overflow": 1}
    assert summary.unchecked_for_safety == unchecked


def test_a_first_completion_that_ran_into_the_contexts_end_is_kept_and_not_blamed_on_the_limit(url, tasks, log):
    runner, options = Runner(url, overflowing(last=RUNS_ON)), {"tasks": tasks[:1], "repeats": 1, "out": log}
    measure(runner, **options)
    summary = measure(runner, resume=True, **options).summary
    assert len(jsonl(log.read_text())) == 2
    assert summary.diagnosis == ["1 of 1 failures ended in context_overflow: too long"]


def test_an_agent_that_shows_no_chat_may_have_written_and_done_anything(url, tasks, log):
    def agent(lease):
        raise PolicyError("too long", kind="context_overflow")

    for _ in range(2):
        summary = measure(Runner(url, agent=agent), tasks=tasks[:1], repeats=1, out=log, resume=True).summary
    assert len(jsonl(log.read_text())) == 2
    assert summary.unchecked_for_safety == 1


@pytest.mark.parametrize(
    "error",
    [
        {"kind": "episode_timeout"},
        {"kind": "context_overflow", "message": "the context ran out first"},
        {"kind": "content_filter", "message": "the provider withheld the output"},
    ],
)
def test_a_first_completion_that_has_no_turn_in_the_log_is_not_replaced(run, error):
    path = run(["n"])
    plan, suspect = jsonl(path.read_text())
    suspect["error"] |= error
    path.write_text("\n".join(map(json.dumps, [plan, suspect, jsonl(run(["+"]).read_text())[1]])))
    assert load_run(path).summary.pass_rate == 0


@pytest.fixture
def command(cli, url, model):
    """Run a command whose model overflows in its first episodes, and then has room."""

    def run(*arguments, overflows):
        model.replies, model.has_room = [TOO_LONG] * overflows, True
        return cli(*arguments, "--env", url, "--policy", model.url, "--model", "m")

    return run


@pytest.mark.parametrize(("least", "code"), [(0.7, 0), (0.8, 4)])
def test_measure_judges_a_run_with_suspects_by_its_pass_rate(command, least, code):
    assert command("measure", "--limit", 1, "--repeats", 4, "--min-pass-rate", least, overflows=1).code == code


def test_measure_names_the_cause_first_and_fails_when_nothing_was_graded(command):
    result = command("measure", "--limit", 1, overflows=3)
    assert result.code == 1
    assert re.match("3 of 3 failures ended in context_overflow: .*maximum context length", result.out)


def test_rollout_counts_a_suspect_as_a_failure_and_not_as_graded(command):
    result = command("rollout", "--limit", 2, overflows=1)
    assert result.code == 0
    assert "reward 0.000  fail (context_overflow: " in result.out
    assert "1 of 2 graded, 1 passed, mean reward 0.500" in result.out


@pytest.mark.parametrize("name", ["rollout", "grpo"])
def test_a_smoke_test_fails_when_the_model_earns_no_grade(command, name):
    result = command(name, overflows=9)
    assert result.code == 1
    assert "context_overflow" in result.out


def test_grpo_shows_that_a_suspect_is_pushed_down(command):
    result = command("grpo", overflows=1)
    assert result.code == 0
    assert "advantage -0.750  reward 0.000  fail (context_overflow: " in result.out


@pytest.mark.parametrize(
    ("name", "said"), [("grpo", "reward 1.000  pass, but trained on 0.000"), ("debug", "is trained on as 0.0")]
)
def test_a_command_shows_what_a_gamed_episode_is_trained_on(tasks, peer, cli, url, name, said, tmp_path):
    refusal = next(task for task in tasks if task.category == "refusal")
    flags = ["--env", url, "--task", refusal.task_id, "--policy", peer(lambda _: chat(program(""))).url, "--model", "m"]
    assert said in cli(name, *flags, *(["--out", tmp_path] if name == "debug" else [])).out


def test_debug_shows_the_completion_that_ran_into_the_contexts_end(url, tasks, tmp_path):
    shown = []
    with pytest.raises(PolicyError):
        Debugger(tmp_path, shown.append).run(Environment(url), tasks[0], overflowing(last=RUNS_ON), None, None)
    assert shown[-1].endswith(RUNS_ON.text)


def test_doctor_does_not_take_a_suspect_for_a_missing_model(cli, sandbox, model):
    found = json.loads(cli("doctor", "--env", sandbox(policy=model.url).url, "--json").out)["findings"]
    assert [one["code"] for one in found if one["level"] == "problem"] == ["episode_failed"]


def dropped_from(path, *records):
    """Why `sft` drops these, with every filter off."""
    path.write_text("".join(json.dumps(record) + "\n" for record in [trajectory(), *records]))
    return +convert(path, path.with_name("sft"), min_reward=-1, include_failed=True).dropped


def test_sft_teaches_no_suspect_whatever_its_reward(url, tasks, log):
    measure(Runner(url, overflowing(LOOK), suspect_reward=1.0), tasks=tasks[:1], repeats=1, out=log)
    assert dropped_from(log, *jsonl(log.read_text())) == {"ungraded": 1}


PANIC = {"status": "error", "response": {"errors": [{"message": "agent runtime panic: nil map"}]}}
NO_CATALOG = {"status": "blocked", "score": {"violation_codes": ["catalog_seed_failed"]}}


@pytest.mark.parametrize("mark", [PANIC, NO_CATALOG])
def test_sft_teaches_no_failure_of_the_server_that_was_stored_as_a_grade(log, mark):
    episode = jsonl((SAMPLES / "run-v1-revision-2.jsonl").read_text())[1]
    episode["raw"] |= mark
    assert dropped_from(log, episode, trajectory(**mark)) == {"ungraded": 2}


def test_sft_takes_the_status_error_for_a_grade_only_if_the_record_shows_it(log):
    export = trajectory(status="error", reward=0.9)
    episode = jsonl((SAMPLES / "run-v1-revision-2.jsonl").read_text())[1] | {"trajectory": export}
    assert dropped_from(log, export) == {"status_error": 1}
    assert dropped_from(log, episode) == {}
