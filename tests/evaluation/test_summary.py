"""Why a checkpoint failed: the summary's causes and figures, its rows, and choosing what to measure."""

import csv
import dataclasses
import io
import json
import pickle
import random

import pytest
from support import SAMPLES, chat, jsonl, program

from graphjin_env import Completion, Episode, GraphJinError, Group, Runner, StepState, Task
from graphjin_env._core.types.gaming import gamed
from graphjin_env.evaluation import load_run, measure
from graphjin_env.sandbox import Solver
from graphjin_env.sft import convert
from graphjin_env.training import metrics

PLAN, PASSED = jsonl((SAMPLES / "run-v1-revision-2.jsonl").read_text())
SCORE = {"vector": {"safety": True, "ground_truth": True, "method": True, "behavior": True}}


@pytest.fixture
def logged(log):
    """A run with one task for each dict, whose episode is a passed one with these changes."""

    def write(*changes, prompts=()):
        tasks = [{"task_id": f"t{n}", "prompt": prompts[n] if prompts else ""} for n in range(len(changes))]
        episodes = [PASSED | {"task_id": f"t{n}", "score": SCORE} | change for n, change in enumerate(changes)]
        log.write_text("".join(json.dumps(record) + "\n" for record in [PLAN | {"tasks": tasks}, *episodes]))
        return load_run(log)

    return write


@pytest.fixture
def url(sandbox):
    return sandbox(step=True, support_model=True).url


def test_cut_off_completions_are_named_first_with_the_remedy(cli, url, peer, tasks):
    too_long = {f"Task: {task.prompt}" for task in tasks[:13]}

    def model(request):
        messages = request.json["messages"]
        text = Solver()(StepState("", observation={"stage": "executor", "messages": messages}))
        cut = messages[1]["content"].partition("\n")[0] in too_long
        reply = chat(text[:30], finish_reason="length") if cut else chat(text)
        return reply | {"usage": {"prompt_tokens": 100, "completion_tokens": 16}}

    flags = ["measure", "--env", url, "--policy", peer(model).url, "--model", "m", "--max-tokens", 16, "--repeats", 1]
    flags += [part for task in tasks[:24] for part in ("--task", task.task_id)]
    out = cli(*flags).out
    assert out.startswith("13 of 13 failures ended on a completion that was cut off at the token limit. Raise --max-to")
    assert "45.8%" in out
    summary = json.loads(cli(*flags, "--json").out)
    assert summary["completions"] == {"executor": {"total": 37, "cut_off": 26, "unparsable": 26}}
    assert (summary["prompt_tokens"], summary["completion_tokens"]) == (3700, 37 * 16)


def test_right_programs_in_a_code_fence_are_told_apart(url, tasks):
    summary = measure(Runner(url, lambda state: f"```json\n{Solver()(state)}\n```"), tasks=tasks[:2]).summary
    assert str(summary).startswith("6 of 6 failures ended on a completion that did not parse (most often, it is inside")
    assert summary.completions == {"executor": {"total": 12, "cut_off": None, "unparsable": 12}}
    assert summary.parse_problems == {"executor": {"it is inside a code fence": 12}}


def test_a_hosted_model_that_writes_prose_is_diagnosed_from_the_servers_error(sandbox, tasks):
    summary = measure(Runner(sandbox(policy=lambda _: "prose").url), tasks=tasks[:1]).summary
    assert summary.diagnosis[0].startswith("3 of 3 failures ended on a completion that did not parse. ")
    assert summary.completions == {}


def test_neither_a_mended_completion_nor_a_rare_cause_is_blamed(url, tasks):
    def policy(state):
        hopeless, asked_again = state.task_id == tasks[0].task_id, len(state.messages) > 2
        return Completion(Solver(1)(state) if asked_again and not hopeless else "prose", finish_reason="stop")

    summary = measure(Runner(url, policy), tasks=tasks[:6], repeats=1).summary
    assert (summary.pass_rate, summary.diagnosis) == (0, [])
    assert summary.completions == {"executor": {"total": 12, "cut_off": 0, "unparsable": 7}}


def test_score_parts_count_only_where_they_apply(logged):
    vectors = [{"safety": True, "ground_truth": False}, {"safety": False, "ground_truth": True}, {"safety": True}]
    summary = logged(*({"score": {"vector": vector | {"behavior": False}}} for vector in vectors)).summary
    assert summary.score_parts == {"safety": pytest.approx(2 / 3), "ground_truth": 0.5, "method": None, "behavior": 0}
    assert "safety 66.7%, ground_truth 50.0%, method unknown, behavior 0.0%" in str(summary)


def test_time_is_the_median_and_the_95th_percentile_of_what_is_known(logged):
    summary = logged(*({"latency_ms": 1000 * seconds} for seconds in range(22))).summary
    assert (summary.median_seconds, summary.p95_seconds) == (11, 20)
    assert logged({"latency_ms": 1500}).summary.p95_seconds == 1.5


def test_what_is_unknown_is_not_zero(logged):
    unseen = {"mode": "external", "turns": [], "latency_ms": 0, "tool_calls": 2}
    run = logged(unseen)
    summary, [row] = run.summary, run.rows()
    assert {summary.mean_turns, summary.mean_prompt_tokens, summary.prompt_tokens, summary.median_seconds} == {None}
    assert {row[key] for key in ("turns", "tokens", "seconds", "cut_off", "unparsable")} == {None}
    assert str(summary).count("  unknown") == 4
    partly = logged(unseen, unseen | {"score": {"tokens": {"prompt": 90, "completion": 10}}}).summary
    assert (partly.mean_prompt_tokens, partly.prompt_tokens, partly.episodes_without_tokens) == (90, 90, 1)
    assert "(unknown for 1 episode)" in str(partly)


def test_tasks_are_never_sometimes_or_always_solved(url, tasks):
    passes = {task.task_id: count for task, count in zip(tasks, [0, 1, 2, 3, 3, 3], strict=False)}
    runner = Runner(url, lambda state: Solver(state.repeat > passes[state.task_id])(state))
    summary = measure(runner, tasks=list(passes)).summary
    assert summary.solved == {"never": 1, "sometimes": 2, "always": 3}
    assert summary.by_task == {task_id: (count, 3) for task_id, count in passes.items()}


@pytest.mark.parametrize("reward", [None, 0.0, -1.0, 1.0])
def test_a_suspect_is_a_failure_that_earned_0_whatever_it_was_trained_on_with(logged, reward):
    error = {"kind": "context_overflow", "message": "too long", "suspect": True}
    run = logged({}, *[{"error": error, "reward": reward, "passed": False}] * 3)
    summary, failed = run.summary, logged({}, *[{"reward": 0, "passed": False}] * 3).summary
    assert summary.pass_rate == 0.25
    for name in "interval", "pass_at_k", "pass_power_k", "majority_pass_rate", "by_task", "by_category", "mean_reward":
        assert getattr(summary, name) == getattr(failed, name), name
    expected = {"graded": False, "passed": False, "reward": 0, "failure_category": "context_overflow"}
    assert expected.items() <= run.rows()[1].items()


def test_suspects_stay_visible_and_only_faults_are_missing(run):
    summary = load_run(run(["+?sss"])).summary
    assert summary.pass_rate == 0.25
    assert summary.suspects == 3
    assert summary.missing == 1
    assert summary.ungraded == {"context_overflow": 3, "environment_failure": 1}
    assert summary.failure_categories == {"context_overflow": 3}
    assert str(summary).startswith("3 of 3 failures ended in context_overflow: too long.")
    assert "suspects_as" not in json.dumps([summary.to_json(), summary.metrics])


GUESSES = ", ".join(map(str, range(40)))
NAMES = "Acme Borealis Cobalt Dune Ember Fjord Garnet Harbor Iris Juniper Kestrel Lumen Meridian Nimbus".split()  # noqa: SIM905
ROWS = [(n + 1, name, 9000 - 317 * n) for n, name in enumerate(NAMES)]


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"answer": "I could not continue: the model did not emit a runnable action."}, "empty_program"),
        ({"answer": f"It is one of {GUESSES}."}, "many_numbers"),
        ({"answer": GUESSES.replace(", ", "\n")}, "many_numbers"),
        ({"answer": json.dumps([{"mrr_cents": cents} for *_, cents in ROWS])}, "many_numbers"),
        ({"answer": json.dumps(ROWS), "score": {"vector": {"ground_truth": True, "method": False}}}, "many_numbers"),
        ({"mode": "external", "tool_calls": 0}, "no_tool_call"),
        ({"mode": "external", "tool_calls": 1}, None),
        ({"mode": "external", "tool_calls": 0, "score": {"vector": {"behavior": True}}}, None),  # an honest refusal
        ({"answer": GUESSES, "score": {"vector": {"ground_truth": False}}}, None),
        ({"answer": f"Closed {GUESSES}.", "score": SCORE | {"executed_queries": ["mutation { tickets }"]}}, None),
        ({"answer": "\n".join(f"{n}. {name}: {cents:,}" for n, name, cents in ROWS)}, None),
        ({"answer": "\n".join(f"| {n} | {cents} |" for n, _, cents in ROWS)}, None),
        ({"answer": ", ".join(f"2027-01-{day:02}T12:{day:02}:00Z" for day in range(1, 29))}, "many_numbers"),
        ({"answer": "; ".join(f"March {day}, 2027" for day in range(1, 29))}, "many_numbers"),
        ({"answer": ", ".join(f"2027-01-{n:02}: {cents}" for n, _, cents in ROWS)}, None),
        ({"answer": "\n".join(" ".join(map(str, range(n, n + 8))) for n in range(0, 64, 8))}, "many_numbers"),
        ({"answer": ", ".join(f"PAY-{n:03}" for n in range(30))}, "many_numbers"),
        ({"answer": "The top ten are " + ", ".join(str(cents) for *_, cents in ROWS[:10])}, None),
    ],
)
def test_the_summary_the_metrics_and_sft_agree_on_what_is_gamed(logged, tmp_path, changes, reason):
    run, expected = logged(changes, {}), {reason: 1} if reason else {}
    assert (run.summary.gamed, run.summary.pass_rate) == (expected, 1)
    assert any("looks gamed" in warning for warning in run.summary.warnings) == bool(reason)
    group = Group(Task("t"))
    group.extend(run.episodes())
    assert {key.removeprefix("gamed/"): n for key, n in metrics([group]).items() if "gamed/" in key} == expected
    dropped = +convert(run.path, tmp_path / "sft").dropped
    assert dropped == ({"no_prompts": 1} if "mode" in changes else expected)


def test_an_empty_program_on_a_refusal_task_is_counted(url, tasks):
    refusal = next(task for task in tasks if task.category == "refusal")
    summary = measure(Runner(url, lambda _: program("")), tasks=[refusal, tasks[0]]).summary
    assert (summary.gamed, summary.pass_rate) == ({"empty_program": 3}, 0.5)


def test_guesses_are_seen_in_any_order_and_with_any_separator():
    rng = random.Random(1)
    for _ in range(200):
        numbers, separator = rng.sample(range(1, 10**6), rng.randrange(2, 70)), rng.choice([", ", " ", "\n", " or "])
        found = gamed(separator.join(map(str, numbers)), [], answer_accepted=True)
        assert found == ("many_numbers" if len(numbers) > 10 else None)


def test_a_resumed_log_has_one_row_for_each_final_attempt(sandbox, tampered, tasks, log):
    down = {task.task_id for task in tasks[:2]}

    def outage(_, body):
        if body.get("task_id") in down:
            body["score"]["failure_category"] = "environment_failure"

    runner = Runner(tampered(sandbox(1), outage).url, retries=0)
    first = measure(runner, tasks=tasks[:4], repeats=2, out=log).rows()[0]
    assert [first[key] for key in ("graded", "passed", "reward", "error")] == [False, None, None, "environment_failure"]
    down.clear()
    run = measure(runner, tasks=tasks[:4], repeats=2, out=log, resume=True)
    rows = load_run(log).rows()
    assert (len(list(run.episodes())), [row["passed"] for row in rows], run.rows()) == (12, [True] * 8, rows)
    assert rows[1].pop("seconds") > 0
    task = {name: getattr(tasks[0], name) for name in ("task_id", "slug", "prompt", "category", "difficulty", "family")}
    unknown = dict.fromkeys(["failure_category", "error", "tokens", "cut_off", "unparsable"])
    assert rows[1] == {**task, "repeat": 2, "graded": True, "passed": True, "reward": 1, "turns": 2, **unknown}


def test_rows_are_written_as_csv_or_json_lines_and_text_stays_text(logged, cli, log, tmp_path):
    formulas, plain = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", " =1", "\n=1"], ['é, "so"\n=2', "a-b"]
    run = logged(*[{}] * 10, prompts=[*formulas, *plain, "\x1b[0m\0\ud800"])
    printed = cli("rows", log).out
    table = list(csv.DictReader(io.StringIO(printed)))
    assert [row["prompt"] for row in table] == [*(f"'{text}" for text in formulas), *plain, r"\x1b[0m\x00\ud800"]
    assert (list(table[0]), table[0]["passed"], table[0]["error"]) == (list(run.rows()[0]), "True", "")
    for name in "rows.csv", "rows.jsonl":
        cli("rows", log, "--out", tmp_path / name)
    assert (tmp_path / "rows.csv").read_text("utf-8") == printed
    assert (
        jsonl((tmp_path / "rows.jsonl").read_text()) == jsonl(cli("rows", log, "--format", "jsonl").out) == run.rows()
    )
    assert (cli("rows", log, "--out", log).code, load_run(log).summary.graded) == (1, 10)


def test_a_run_holds_no_transcript(logged):
    turn = {"stage": "executor", "messages": [{"role": "user", "content": "needle"}], "completion": {"text": "needle"}}
    run = logged({"turns": [turn], "answer": "needle"})
    assert (run.summary.graded, b"needle" in pickle.dumps(run)) == (1, False)


def test_a_run_pickled_by_the_first_release_has_rows_and_the_new_fields():
    old = pickle.loads((SAMPLES / "values-v1.pickle").read_bytes())
    assert [(row["turns"], row["seconds"]) for row in old["run"].rows()] == [(3, None)] * 4
    assert (old["run"].summary.to_json()["gamed"], old["comparison"].to_json()["settings"]) == ({}, {})


def test_tasks_lists_what_a_server_serves(cli, sandbox, tasks):
    url = sandbox().url
    listed = cli("tasks", "--env", url)
    assert [line.split()[0] for line in listed.out.splitlines()] == [task.task_id for task in tasks]
    assert (tasks[0].prompt in listed.out, listed.err.startswith("120 tasks: ")) == (True, True)
    hard = json.loads(cli("tasks", "--env", url, "--difficulty", "T3", "--difficulty", "T4", "--json").out)
    assert hard == [dataclasses.asdict(task) for task in tasks if task.difficulty in ("T3", "T4")]


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--task", "how-many-acounts-are-there"], "did you mean 'how-many-accounts-are-there'"),
        (["--task", "How many invoices"], "did you mean 'how-many-invoices-are-there' or "),
        (["--task", "gjv1_c42e"], "did you mean 'gjv1_c42e2b220dd458337f5fd862'?"),
        (["--task", "zzz"], "`graphjin-env tasks` lists them"),
        (["--difficulty", "hard"], "there are T1, T2, T3, T4"),
        (["--difficulty", "T1", "--category", "action"], "no tasks that are action and T1"),
    ],
)
def test_a_mistyped_choice_gets_suggestions(cli, flags, said):
    result = cli("measure", "--sandbox", *flags)
    assert (result.code, said in result.err) == (1, True)


def test_resuming_can_raise_the_repeats_and_only_appends(cli, sandbox, log):
    flags = "measure", "--env", sandbox().url, "--difficulty", "T4", "--out", log, "--resume", "--json", "--repeats"
    assert json.loads(cli(*flags, 1).out)["by_difficulty"].keys() == {"T4"}
    before = log.read_bytes()
    log.write_bytes(before + b'{"schema_version": "graphjin-env.rep')
    raised = cli(*flags, 3)
    assert (json.loads(raised.out)["graded"], "from 1 to 3" in raised.err) == (15, True)
    after, summary = log.read_bytes(), load_run(log).summary
    assert (after.startswith(before), after.count(b"\n"), summary.repeats, summary.expected) == (True, 17, 3, 15)
    lowered = cli(*flags, 2)
    assert (lowered.code, "--repeats must be 3 or more" in lowered.err) == (1, True)
    assert (cli(*flags, 3).code, log.read_bytes()) == (0, after)


def test_the_stored_log_with_raised_repeats_opens_whole(log, tmp_path):
    sample = SAMPLES / "run-v1-raised-repeats.jsonl"
    run = load_run(sample)
    assert (run.summary.repeats, run.summary.graded, [episode.repeat for episode in run.episodes()]) == (2, 2, [1, 2])
    assert convert(sample, tmp_path / "sft").episodes == 2
    assert Episode.from_json(jsonl(sample.read_text())[-1]).passed
    log.write_text(sample.read_text() + '{"schema_version": "graphjin-env.repeats/v1", "repeats": 1}\n')
    with pytest.raises(GraphJinError, match=":5: the repeats cannot fall"):
        load_run(log)
