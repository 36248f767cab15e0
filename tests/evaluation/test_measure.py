import json
import shutil
import signal
import sys
from collections import Counter

import pytest
from support import SAMPLES, eventually, jsonl, program, python

from graphjin_env import Episode, GraphJinError, OpenAIPolicy, Runner
from graphjin_env.evaluation import compare, load_run, measure
from graphjin_env.sandbox import PolicyServer, Solver

HELD_OUT = {"split": "auto:0.8", "side": "eval"}


def scripted(passes):
    """A policy that passes each task as often as `passes` says, and then fails it."""
    left, right, wrong = dict(passes), Solver(), Solver(1)

    def policy(state):
        left[state.task_id] -= 1
        return (right if left[state.task_id] >= 0 else wrong)(state)

    return policy


@pytest.fixture
def measured(sandbox, tasks, tmp_path):
    """Write a log in which the n-th task passes `passes[n]` of 3 attempts."""
    url = sandbox(1, step=True, support_model=True).url

    def run(name, passes):
        policy = scripted({task.task_id: count for task, count in zip(tasks, passes, strict=False)})
        return measure(Runner(url, policy), tasks=tasks[: len(passes)], label=name, out=tmp_path / name)

    return run


def test_the_published_case(measured):
    run = measured("published", [3] * 103 + [2] * 6 + [1] * 2 + [0] * 2)
    summary = run.summary
    figures = summary.majority_pass_rate, summary.pass_at_k, summary.pass_power_k
    assert [round(100 * figure, 1) for figure in figures] == [96.5, 98.2, 91.2]
    assert (summary.graded, summary.expected, summary.pass_rate) == (339, 339, pytest.approx(323 / 339))
    assert sum(summary.failure_categories.values()) == 16
    assert sum(row["tasks"] for row in summary.by_category.values()) == 113
    assert load_run(run.path).summary == summary


def test_every_task_is_tried_once_before_any_twice_and_not_in_suite_order(sandbox, tasks):
    seen = []
    measure(Runner(sandbox(1).url, on_episode=seen.append), tasks=tasks[:12], repeats=2)
    assert [episode.repeat for episode in seen] == [1] * 12 + [2] * 12
    assert [episode.task_id for episode in seen[:12]] != [task.task_id for task in tasks[:12]]


def test_the_command_prints_coverage_first_and_always_the_floor(cli):
    result = cli("measure", "--sandbox", "--category", "ranking", "--repeats", 1)
    assert (result.code, result.out.split()[:4]) == (0, ["graded", "8", "of", "8"])
    assert all(
        text in result.out for text in ("95% interval", "resolution floor", "upper bound", "not a GraphJin score")
    )


def test_json_and_the_gate(cli, sandbox, tasks):
    flags = "measure", "--env", sandbox(policy=Solver(0.5)).url, "--category=refusal", "--json", "--min-pass-rate"
    passing, failing = cli(*flags, 0), cli(*flags, 1)
    figures = json.loads(passing.out)
    assert (passing.code, failing.code, figures["graded"], figures["expected"]) == (0, 4, 15, 15)
    assert figures["interval"][0] < figures["pass_rate"] < figures["interval"][1]
    assert figures["pass_power_k"] <= figures["majority_pass_rate"] <= figures["pass_at_k"]
    assert figures["provenance"]["servers"][0]["health"]["workers"] == 2


def test_ungraded_episodes_enter_no_figure(cli, sandbox):
    flags = "--limit", 6, "--retries", 0, "--json"
    some = cli("measure", "--env", sandbox(fault_rate=0.3, faults=["outage"]).url, *flags)
    figures = json.loads(some.out)
    assert (some.code, figures["pass_rate"], figures["mean_reward"]) == (3, 1, 1)
    assert figures["ungraded"] == {"environment_failure": 18 - figures["graded"]}
    assert figures["pass_rate_ungraded_as_failures"] == figures["graded"] / 18
    nothing = cli("measure", "--env", sandbox(fault_rate=1, faults=["outage"]).url, "--limit", 1, "--retries", 0)
    assert (nothing.code, "pass rate" in nothing.out, "3 environment_failure" in nothing.out) == (1, False, True)


@pytest.mark.usefixtures("impatient")
def test_a_run_that_stops_early_is_still_summarised(sandbox):
    box = sandbox(1, **HELD_OUT)
    summary = measure(Runner(box.url, on_episode=lambda _: box.close())).summary
    assert (summary.pass_rate, summary.ungraded) == (1, {"not_run": 72 - summary.graded})
    assert "stopped early" in summary.warnings[0]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"policy": Solver(0.5), **HELD_OUT}, []),
        ({"policy": Solver(0.5)}, ["holds nothing out"]),
        ({"policy": Solver(0.5), "split": "auto:0.8"}, ["train side"]),
        (HELD_OUT, ["greedy"]),
        ({"policy": lambda _: "prose", **HELD_OUT}, ["status error", "greedy"]),
    ],
)
def test_warnings(sandbox, options, expected):
    runner = Runner(sandbox(**options).url, include_trajectory=True)
    warnings = measure(runner, tasks=runner.tasks()[:6]).summary.warnings
    assert all(text in warning for text, warning in zip(expected, warnings, strict=True))


def test_a_catalog_mismatch_is_a_warning(cli, sandbox, tampered):
    proxy = tampered(sandbox(), lambda _, body: body.get("capabilities", {}).update(catalog_match=False))
    assert "catalog_match is false" in cli("measure", "--env", proxy.url, "--limit", 1).err


def test_the_log_starts_with_provenance_and_holds_no_secret(box, log, tasks):
    with PolicyServer() as server:
        policy = OpenAIPolicy(server.url.replace("//", "//ann:pw-secret@"), "m", api_key="sk-secret", temperature=0.7)
        measure(Runner(box.url.replace("//", "//ann:pw-secret@"), policy), tasks=tasks[:1], label="epoch-1", out=log)
    header, *episodes = jsonl(log.read_text())
    assert (header["schema_version"], header["label"], len(header["tasks"])) == ("graphjin-env.run/v1", "epoch-1", 1)
    assert header["provenance"]["policy"]["options"]["temperature"] == 0.7
    assert [len(Episode.from_json(episode).turns) for episode in episodes] == [3] * 3
    assert "secret" not in log.read_text()


def test_resuming_runs_only_what_is_missing_or_ended_in_a_fault(sandbox, tampered, tasks, log):
    troubles = {tasks[0].task_id: "environment_failure", tasks[1].task_id: "transport_error"}

    def trouble(_, body):
        if category := troubles.get(body.get("task_id")):
            body["score"]["failure_category"] = category

    url, seen = tampered(sandbox(1, policy=Solver(1)), trouble).url, []
    first = measure(Runner(url, retries=0), tasks=tasks[:4], repeats=2, out=log).summary
    assert first.ungraded == {"environment_failure": 2, "transport_error": 2}
    *kept, removed = sorted(log.read_text().splitlines(keepends=True), key=lambda line: '"error": null' in line)
    log.write_text("".join(kept) + removed[:200])
    troubles.clear()

    second = measure(Runner(url, on_episode=seen.append), tasks=tasks[:4], repeats=2, out=log, resume=True).summary
    assert Counter(episode.task_id for episode in seen) == {tasks[0].task_id: 2, json.loads(removed)["task_id"]: 1}
    assert (second.graded, second.ungraded, second.retried) == (6, {"transport_error": 2}, {"environment_failure": 2})
    assert (len(jsonl(log.read_text())), load_run(log).summary) == (11, second)


def test_a_log_can_be_resumed_wherever_it_was_cut(sandbox, tasks, log):
    runner = Runner(sandbox().url)
    measure(runner, tasks=tasks[:2], repeats=1, out=log)
    whole = log.read_bytes()
    ends = [index for index, byte in enumerate(whole) if byte == 10]
    for cut in [0, 5, 300, *(end + offset for end in ends for offset in (-40, -1, 0, 1, 2))]:
        log.write_bytes(whole[:cut])
        assert measure(runner, tasks=tasks[:2], repeats=1, out=log, resume=True).summary.graded == 2
        assert len(jsonl(log.read_text())) == 3


def test_after_kill_9_everything_that_finished_is_there(sandbox, cli, log):
    box = sandbox(4, latency=0.01, **HELD_OUT)
    with python("measure.py", "--env", box.url, "--out", log) as process:
        eventually(lambda: log.exists() and log.read_bytes().count(b"\n") > 5)
        process.kill()
    before = log.read_bytes().rpartition(b"\n")[0]
    assert 5 <= load_run(log).summary.graded < 72
    assert cli("measure", "--env", box.url, "--out", log, "--resume").code == 0
    assert (log.read_bytes().startswith(before), len(jsonl(log.read_text()))) == (True, 73)


@pytest.mark.skipif(sys.platform == "win32", reason="needs a file size limit")
def test_a_full_disk_stops_the_run_and_keeps_the_log(sandbox, cli, log):
    box = sandbox(**HELD_OUT)
    limited = "import resource, sys; from graphjin_env.cli import main; resource.setrlimit(resource.RLIMIT_FSIZE, (20000, 20000)); sys.exit(main())"  # noqa: E501
    with python("-B", "-c", limited, "measure", "--env", box.url, "--out", log) as process:
        assert process.communicate(timeout=30)[1].startswith(f"error: cannot write to {log}")
    assert load_run(log).summary.graded > 0
    assert cli("measure", "--env", box.url, "--out", log, "--resume").code == 0


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_frees_the_worlds_and_exits_130(box, peer, hang, log, stop):
    flags = "--env", box.url, "--policy", peer(hang).url, "--model", "m", "--out", log
    with python("measure.py", *flags, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as process:
        eventually(lambda: len(hang.calls) == 4)
        process.send_signal(stop)
        err = process.communicate(timeout=20)[1]
    assert (process.returncode, "--resume" in err, "Traceback" in err) == (130, True, False)


@pytest.mark.parametrize(
    ("runner_options", "options", "field"),
    [
        ({"policy": Solver(0.5)}, {}, "policy.error_rate"),
        ({"reward_profile": "benchmark"}, {}, "reward_profile"),
        ({}, {"label": "other"}, "label"),
        ({}, {"tasks": ["how-many-invoices-are-there"]}, "tasks"),
        ({}, {"resume": False}, "already exists"),
    ],
)
def test_another_run_cannot_take_over_a_log(box, tasks, log, runner_options, options, field):
    same = {"tasks": tasks[:1], "repeats": 1, "out": log, "resume": True}
    measure(Runner(box.url, Solver()), **same)
    before = log.read_bytes()
    with pytest.raises(GraphJinError, match=field):
        measure(Runner(box.url, **{"policy": Solver(), **runner_options}), **same | options)
    assert log.read_bytes() == before


def test_resuming_on_another_server_version_is_refused(sandbox, tampered, cli, log):
    box = sandbox()
    newer = tampered(box, lambda _, body: body.get("build", {}).update(version="9"))
    cli("measure", "--env", box.url, "--limit", 1, "--out", log)
    result = cli("measure", "--env", newer.url, "--limit", 1, "--out", log, "--resume")
    assert (result.code, "build.version" in result.err) == (1, True)


@pytest.mark.parametrize("content", [b"my notes", b'{"other": 1}\n', b"\x00\xff" * 9])
def test_resuming_leaves_a_file_that_is_not_a_log_alone(cli, log, content):
    log.write_bytes(content)
    assert (cli("measure", "--sandbox", "--out", log, "--resume").code, log.read_bytes()) == (1, content)


def test_two_writers_cannot_share_a_log(sandbox, tasks, log):
    url, options = sandbox().url, {"tasks": tasks[:1], "out": log, "resume": True}
    with pytest.raises(GraphJinError, match="another process is writing"):
        measure(Runner(url, on_episode=lambda _: measure(Runner(url), **options)), **options)


def test_damage_inside_a_log_is_named_and_not_skipped(log):
    lines = (SAMPLES / "run-v1-step.jsonl").read_text().splitlines(keepends=True)
    for text, cause in [
        ("".join([*lines[:2], lines[2][:99] + "\n", *lines[3:]]), ":3: not valid JSON"),
        ("".join(lines * 2), ":8: .*a log holds one run"),
        ("".join(lines).replace("run/v1", "run/v9"), ":1: unknown schema version"),
        ("".join(lines).replace('"passed": true', '"passed": "yes"'), "`passed` is 'yes'"),
        ("".join(lines[1:]), "not a run log"),
        ("", "empty"),
    ]:
        log.write_text(text)
        with pytest.raises(GraphJinError, match=cause):
            load_run(log)


@pytest.mark.parametrize(
    ("mode", "graded", "pass_rate"), [("step", 5, 2 / 3), ("hosted", 2, 0.5), ("external", 2, 0.5)]
)
def test_stored_logs_of_version_1_open_whole(mode, graded, pass_rate):
    path = SAMPLES / f"run-v1-{mode}.jsonl"
    run = load_run(path)
    assert (run.label, run.summary.graded, run.summary.pass_rate) == (mode, graded, pytest.approx(pass_rate))
    for episode, stored in zip(run.episodes(), jsonl(path.read_text())[1:], strict=True):
        del stored["reward_version"], stored["split_side"]
        assert stored.items() <= episode.to_json().items()


def test_compare_gives_each_verdict(measured, cli):
    weak, strong = measured("weak", [0] * 7 + [3, 2]), measured("strong", [3] * 7 + [2, 2])
    comparison = compare(weak, strong.path)
    assert (comparison.verdict, comparison.difference) == ("better", pytest.approx(20 / 27))
    assert (comparison.p_value, len(comparison.improved), len(comparison.regressed)) == (pytest.approx(4 / 256), 7, 1)
    worse = cli("compare", strong.path, weak.path, "--json", "--fail-if-worse")
    assert (worse.code, json.loads(worse.out)["verdict"], cli("compare", strong.path, weak.path).code) == (
        4,
        "worse",
        0,
    )
    few = cli("compare", measured("five", [3] * 5).path, weak.path)
    assert (few.code, "indistinguishable" in few.out, "unless at least six" in few.out) == (0, True, True)


def test_compare_pairs_only_the_repeats_that_both_runs_graded(measured, log):
    whole = measured("whole", [3, 3])
    log.write_text("".join(whole.path.read_text().splitlines(keepends=True)[:4]))
    comparison = compare(whole, log)
    assert (comparison.attempts, comparison.difference, "3 attempts" in str(comparison.warnings)) == (3, 0, True)


def test_a_checkpoint_that_passes_6_of_24_and_loops_on_the_rest_is_worse(sandbox, tasks, cli, tmp_path):
    url = sandbox(step=True, support_model=True).url
    for name, passes, otherwise in ("old", 18, Solver(1)), ("new", 6, lambda _: program("console.log(1)")):
        policies = {task.task_id: Solver() if n < passes else otherwise for n, task in enumerate(tasks)}
        with Runner(url, lambda state, its=policies: its[state.task_id](state), max_turns=2) as runner:
            run = measure(runner, tasks=tasks[:24], repeats=1, out=tmp_path / name)
    assert run.summary.pass_rate == 0.25
    result = cli("compare", tmp_path / "old", tmp_path / "new", "--fail-if-worse")
    assert result.code == 4
    assert result.out.split()[:2] == ["verdict", "worse"]
    assert "75.0% before, 25.0% after" in result.out


def test_a_run_that_could_not_begin_leaves_no_log_in_the_way(cli, peer, log):
    flags = "--policy", peer(lambda _: (404, {})).url, "--model", "typo", "--out", log
    assert (cli("measure", "--sandbox", *flags).code, log.exists()) == (1, False)


def test_compare_refuses_runs_that_are_not_comparable(cli, log):
    step = shutil.copy(SAMPLES / "run-v1-step.jsonl", log)
    log.write_text(log.read_text().replace('"data_anchor": "2026', '"data_anchor": "2027'))
    refused = cli("compare", SAMPLES / "run-v1-step.jsonl", step)
    assert (refused.code, "dataset.data_anchor" in refused.err) == (1, True)
    assert cli("compare", SAMPLES / "run-v1-step.jsonl", step, "--force").code == 0
    assert "mode (" in cli("compare", SAMPLES / "run-v1-step.jsonl", SAMPLES / "run-v1-external.jsonl").err
    assert (
        "no graded task in common" in cli("compare", SAMPLES / "run-v1-step.jsonl", SAMPLES / "run-v1-hosted.jsonl").err
    )


def test_compare_gives_no_verdict_when_passes_and_the_pass_rate_move_apart(tmp_path):
    """Twelve tasks each gain 1 pass in 20 attempts, and one task loses its only attempt."""
    plan, episode = jsonl((SAMPLES / "run-v1-hosted.jsonl").read_text())[:2]
    plan |= {"repeats": 20, "tasks": [{"task_id": f"t{n}"} for n in range(13)]}
    attempts = [(0, 1), *((task, repeat) for task in range(1, 13) for repeat in range(1, 21))]
    for name, passing in ("before", [0]), ("after", range(1, 13)):
        episodes = [episode | {"task_id": f"t{t}", "repeat": r, "passed": r == 1 and t in passing} for t, r in attempts]
        (tmp_path / name).write_text("\n".join(map(json.dumps, [plan, *episodes])))
    comparison = compare(tmp_path / "before", tmp_path / "after")
    assert (comparison.p_value < 0.05, comparison.difference < 0, len(comparison.improved)) == (True, True, 12)
    assert comparison.verdict == compare(tmp_path / "after", tmp_path / "before").verdict == "indistinguishable"
