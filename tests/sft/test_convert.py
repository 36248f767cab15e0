import hashlib
import json
import os
import subprocess

import pytest
from support import SAMPLES, jsonl, program, python

from graphjin_env import Completion, Environment, GraphJinError, Runner, run_episode
from graphjin_env.evaluation import measure
from graphjin_env.sandbox import PolicyServer, Solver
from graphjin_env.sft import convert
from graphjin_env.training import Collector

PROMPT = [{"role": "system", "content": "rules"}, {"role": "user", "content": "question"}]


def step(**changes):
    return {"index": 0, "stage": "executor", "author": "model", "prompt": PROMPT, "program": 'final("é")', **changes}


def trajectory(**changes):
    flags = {"pass": True, "prompts_recorded": True, "authorship_resolved": True}
    base = {"schema_version": "graphjin.eval.trajectory/v1", "task_id": "t1", "reward": 1, "reward_version": "v7"}
    return {**base, **flags, "steps": [step()], "provenance": {}, **changes}


@pytest.fixture
def export(tmp_path):
    return tmp_path / "export.jsonl"


@pytest.fixture
def sft(cli, export):
    """Convert these input records. The result also has the output's `records`."""

    def run(records, *flags):
        export.write_text("".join((r if isinstance(r, str) else json.dumps(r)) + "\n" for r in records))
        result = cli("sft", export, *flags)
        result.records = jsonl(result.out)
        return result

    return run


def test_both_formats_and_both_targets(sft):
    answer = {"role": "assistant", "content": '{"javascriptCode": "final(\\"é\\")"}'}
    rest = {"reward": 1, "task_id": "t1", "stage": "executor"}
    assert sft([trajectory()]).records == [{"messages": [*PROMPT, answer], **rest}]
    assert sft([trajectory()], "--format", "prompt-completion").records == [
        {"prompt": PROMPT, "completion": [answer], **rest}
    ]
    assert sft([trajectory()], "--target", "program").records[0]["messages"][-1]["content"] == 'final("é")'


@pytest.mark.parametrize(
    ("changes", "said", "override"),
    [
        ({"prompts_recorded": False}, "1 episode: no recorded prompt", None),
        ({"authorship_resolved": False}, "unresolved authorship", None),
        ({"steps": None}, "no steps", None),
        ({"steps": [step(author="environment"), step(author="unknown")]}, "2 steps: not written", None),
        ({"steps": [step(prompt=None)]}, "no prompt", None),
        ({"steps": [step(program=""), step(stage="responder")]}, "2 steps: nothing", None),
        ({"reward": 0.9}, "--min-reward (the best reward among them is 0.9)", ["--min-reward", 0.9]),
        ({"pass": False}, "--include-failed", ["--include-failed"]),
        ({"provenance": {"split_side": "eval"}}, "--allow-eval-side", ["--allow-eval-side"]),
    ],
)
def test_what_is_refused_is_counted_and_names_its_flag(sft, changes, said, override):
    result = sft([trajectory(**changes)])
    assert (result.code, result.records, said in result.err) == (1, [], True)
    if override:
        assert len(sft([trajectory(**changes)], *override).records) == 1


def test_a_full_reward_that_is_a_rounding_error_under_one_is_kept(sft):
    assert len(sft([trajectory(reward=0.7 + 0.2 + 0.1)]).records) == 1


def test_holdout_takes_a_split_file_or_an_eval_server(sft, sandbox, tmp_path):
    held_out, train = (sandbox(split="auto:0.8", side=side).url for side in ("eval", "train"))
    task_id, split = Environment(held_out).tasks()[0].task_id, tmp_path / "split.json"
    split.write_text(json.dumps({"schema_version": "graphjin.eval.split/v1", "eval": [task_id]}, indent=1))
    records = [trajectory(), trajectory(task_id=task_id)]
    for holdout in split, held_out:
        assert [record["task_id"] for record in sft(records, "--holdout", holdout).records] == ["t1"]
    assert "does not serve the eval side" in sft(records, "--holdout", train).err
    assert "needs a split file" in sft(records, "--holdout", SAMPLES / "export.jsonl").err


def test_rejection_sampling(sft):
    def programs(records, *flags):
        return [record["messages"][-1]["content"] for record in sft(records, "--target", "program", *flags).records]

    mixed = [
        trajectory(steps=[step(program="a", stage="distiller"), step(program="b", is_error=True), step(program="c")])
    ]
    assert programs(mixed * 2, "--dedupe") == ["a", "b", "c"]
    assert programs(mixed, "--stage", "executor", "--drop-errors") == ["c"]
    rewards = [("a", 0.5), ("b", 1), ("b", 1), ("c", 0.9), ("d", 0.7)]
    graded = [trajectory(reward=reward, steps=[step(program=name)]) for name, reward in rewards]
    graded.append(trajectory(task_id="t2", reward=0.1, steps=[step(program="e")]))
    assert programs(graded, "--min-reward", 0, "--best-of", 2) == ["b", "b", "e"]
    assert programs(graded, "--min-reward", 0, "--best-of", 2, "--dedupe") == ["b", "e"]


def test_the_summary_and_its_warnings(sft):
    long = step(stage="distiller", prompt=[{"role": "user", "content": "x" * 17_000}])
    records = [trajectory(), trajectory(), trajectory(steps=[long], reward_version="v8", trace_notes=["cut"])]
    err = sft([*records, trajectory(task_id="t2", reward=0)]).err
    assert "kept 3 records from 3 of 4 episodes, covering 1 of 2 tasks" in err
    assert "13 characters at the median and 17,000 at most" in err
    assert all(text in err for text in ("mix stages", "v7, v8", "trace_notes", "max_length"))
    assert "warning" not in sft([trajectory(provenance={"split_side": "train"})]).err


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ('{"schema_version": "graphjin.eval.traj', "not valid JSON"),
        (json.dumps(trajectory()).replace('"reward": 1', '"reward": NaN'), "`reward` is nan"),
        (trajectory(reward="1"), "`reward` is '1'"),
        (trajectory(**{"pass": "false"}), "`pass` is 'false'"),
        (trajectory(steps=["text"]), "`steps` is not a list of objects"),
        (trajectory(steps=[step(prompt=[{"role": "user", "content": 1}])]), "`content` is 1"),
        (trajectory(task_id=None), "no `task_id`"),
        (trajectory(schema_version="graphjin.eval.trajectory/v2"), "unknown schema version"),
        ({"schema_version": "graphjin.eval.split/v1"}, "a split file"),
        ({"schema_version": "graphjin.eval.suite/v1", "tasks": []}, "a task suite"),
        ({"messages": []}, "already SFT output"),
    ],
    ids=lambda value: value[:25] if isinstance(value, str) else "",
)
def test_a_bad_record_stops_it_at_its_line_unless_skipped(sft, export, record, cause):
    records = [trajectory(), "", record, trajectory()]
    stopped, skipped = sft(records), sft(records, "--skip-bad-lines")
    assert (stopped.code, f"{export}:3: " in stopped.err, cause in stopped.err) == (1, True, True)
    assert (skipped.code, len(skipped.records), "dropped 1 line:" in skipped.err) == (0, 2, True)


def test_a_lone_surrogate_is_replaced_and_the_rest_is_kept(sft):
    [record] = sft([trajectory(steps=[step(program="\ud83d 😀 \\ud83d \u2028")])], "--target", "program").records
    assert record["messages"][-1]["content"] == "\ufffd 😀 \\ud83d \u2028"


def test_out_appears_whole_or_not_at_all_and_is_never_an_input(sft, export, tmp_path):
    out, link = tmp_path / "out.jsonl", tmp_path / "link"
    out.write_text("earlier")
    link.symlink_to(export)
    for records in [trajectory(), "oops"], [trajectory(reward=0)]:
        assert (sft(records, "--out", out).code, out.read_text()) == (1, "earlier")
    assert "one of the inputs" in sft([trajectory()], "--out", link).err
    assert "Not a directory" in sft([trajectory()], "--out", out / "below-a-file").err
    assert (sft([trajectory()], "--out", out).code, len(jsonl(out.read_text()))) == (0, 1)
    assert sorted(os.listdir(tmp_path)) == ["export.jsonl", "link", "out.jsonl"]


def test_standard_input_and_a_closed_pipe(export):
    export.write_bytes(((json.dumps(trajectory()) + "\r\n") * 5000).encode("utf-16"))
    with open(export, "rb") as stdin, python("sft_from_export.py", "-", stdin=stdin, stdout=subprocess.PIPE) as process:
        assert json.loads(process.stdout.readline())["task_id"] == "t1"
        process.stdout.close()
        assert (process.stderr.read(), process.wait(20)) == ("", 0)


def test_a_run_log_gives_the_completions_exactly_as_written(box, tasks, export, cli):
    solver = Solver()

    def policy(state):
        return "prose first" if len(state.messages) == 2 else " " + json.dumps(json.loads(solver(state)), indent=1)

    run = measure(Runner(box.url, policy), tasks=tasks[:1], repeats=1, out=export)
    result = cli("sft", export)
    [episode] = run.episodes()
    assert [r["messages"][-1]["content"] for r in jsonl(result.out)] == [t.completion.text for t in episode.turns[1::2]]
    assert "2 steps: nothing that the stage can parse" in result.err


def test_faults_and_answers_never_reach_a_record(sandbox, tasks, export, tmp_path):
    box, out = sandbox(step=True, fault_rate=0.3, faults=["outage"]), tmp_path / "out"
    run = measure(Runner(box.url, Solver(1)), tasks=tasks[:4], out=export)
    summary = convert(export, out, min_reward=0, include_failed=True)
    assert (summary.episodes, summary.dropped["ungraded"]) == (run.summary.graded, 12 - run.summary.graded)
    assert ("expected 37" in export.read_text(), "expected" in out.read_text()) == (True, False)


@pytest.mark.parametrize("step_mode", [False, True])
def test_our_own_files_from_an_eval_server_are_held_out(sandbox, cli, export, step_mode):
    box = sandbox(step=step_mode, split="auto:0.8", side="eval")
    with PolicyServer() as server:
        flags = ["--env", box.url, "--limit", 2, *["--policy", server.url, "--model", "m"] * step_mode]
        for command in ["measure", "--repeats", 1, "--out"], ["rollout", "--trajectories"]:
            assert cli(*command, export, *flags).code == 0
            assert "2 episodes: from the held-out side" in cli("sft", export).err
            export.write_text(export.read_text().splitlines()[-1])  # as `tail` would leave it
            assert "1 episode: from the held-out side" in cli("sft", export).err


def test_stored_files_of_version_1_convert(cli):
    for name, records in ("episodes-v1", 1), ("export", 3), ("run-v1-step", 3):
        assert len(jsonl(cli("sft", SAMPLES / f"{name}.jsonl").out)) == records


def test_records_sent_back_as_completions_pass(sandbox, cli, export):
    assert cli("rollout", "--env", sandbox(policy=Solver(0.3)).url, "--limit", 0, "--trajectories", export).code == 0
    records, url = jsonl(cli("sft", export).out), sandbox(step=True, support_model=True).url
    assert 60 < len(records) < 110
    for record in records:
        *prompt, answer = record["messages"]
        episode = run_episode(url, record["task_id"], lambda _, text=answer["content"]: text)
        assert (episode.passed, episode.turns[0].messages) == (True, prompt)


def test_holdout_follows_the_servers_rule_offline(sft):
    digests = {f"t{n}": hashlib.sha256(b"graphjin.eval.split:t%d" % n).hexdigest() for n in range(100)}
    records = [trajectory(task_id=task_id) for task_id in digests]
    for split, as_hex in ("auto:0.8", "cccccccc"), ("auto:0.25", "40000000"):
        train = [task_id for task_id, digest in digests.items() if digest < as_hex]
        assert [record["task_id"] for record in sft(records, "--holdout", split).records] == train
    for split in "auto:80", "auto:", "auto:nan":
        assert "--holdout needs a ratio" in sft(records, "--holdout", split).err


def test_holdout_reaches_a_server_behind_a_proxy(sft, sandbox, tampered):
    box = sandbox(split="auto:0.8", side="eval")
    proxy = tampered(box, lambda request, _: None if request.headers["X-Key"] else (401, b""))
    assert [sft([trajectory()], "--holdout", proxy.url, *more).code for more in ([], ["--header", "X-Key: k"])] == [
        1,
        0,
    ]


def test_an_empty_program_that_passes_a_refusal_task_is_dropped_and_counted(box, tasks, export, cli, sft):
    refusals = [task for task in tasks if task.category == "refusal"]
    run = measure(Runner(box.url, lambda _: program("")), tasks=refusals, repeats=1, out=export)
    played = sum(bool(episode.turns) for episode in run.episodes())
    result = cli("sft", export)
    assert (run.summary.pass_rate, result.out, f"{played} episodes: an empty program" in result.err) == (1, "", True)
    exported = trajectory(answer="Blocked: the model did not emit a runnable action", steps=[step(), step(program="")])
    assert "1 episode: an empty program" in sft([exported]).err


def test_unresolved_authorship_comes_with_its_cause_and_remedy(sft):
    err = sft([trajectory(authorship_resolved=False)]).err
    assert all(text in err for text in ("nothing was kept", "force a tool call", "step mode", "PROVIDER=openai "))


def test_a_thought_is_kept_only_when_asked_for(box, tasks, export, cli):
    def policy(state):
        return Completion(Solver()(state), reasoning=f"Attempt {state.repeat}.")

    measure(Runner(box.url, policy, concurrency=1), tasks=tasks[:1], repeats=2, out=export)
    [plain], kept = (
        [r["messages"][-1]["content"] for r in jsonl(cli("sft", export, "--stage", "executor", "--dedupe", *more).out)]
        for more in ([], ["--keep-reasoning"])
    )
    assert kept == [f"<think>\nAttempt {n}.\n</think>\n\n{plain}" for n in (1, 2)]
    assert "javascriptCode" in json.loads(plain)


def test_the_library_names_arguments_and_not_flags(export):
    export.write_text(json.dumps(trajectory(reward=0)))
    with pytest.raises(GraphJinError, match="below `min_reward=`"):
        convert(export)
    for value in "1", float("nan"), None:
        with pytest.raises(GraphJinError, match="min_reward must be"):
            convert(export, min_reward=value)


def test_the_metadata_can_be_left_out(sft):
    assert list(sft([trajectory()], "--no-metadata").records[0]) == ["messages"]
    [record] = sft([trajectory()], "--no-metadata", "--format", "prompt-completion").records
    assert list(record) == ["prompt", "completion"]


def test_no_record_teaches_a_completion_that_was_rejected(box, tasks, cli, sft, tmp_path):
    def policy(state):
        return Solver()(state) if len(state.messages) > 2 else "rejected prose"

    run = measure(Runner(box.url, policy), tasks=tasks[:1], repeats=1, out=tmp_path / "run")
    [episode], records = run.episodes(), jsonl(cli("sft", run.path).out)
    assert [record["messages"] for record in records] == [
        [*first.messages, {"role": "assistant", "content": second.completion.text}]
        for first, second in zip(episode.turns[::2], episode.turns[1::2], strict=True)
    ]
    masked = jsonl(cli("sft", run.path, "--format", "prompt-completion").out)
    assert [record["prompt"] for record in masked] == [turn.messages for turn in episode.turns[1::2]]

    re_ask = [{"role": "assistant", "content": "rejected prose"}, {"role": "user", "content": "again"}]
    exported = trajectory(steps=[step(prompt=PROMPT + re_ask * 2), step(), step(prompt=re_ask)])
    assert [record["messages"][:-1] for record in sft([exported], "--dedupe").records] == [PROMPT]

    stored = episode.to_json()
    for turn in stored["turns"]:
        turn["stage"] = "unknown"  # whose rules our parser does not know
    assert ["rejected" in str(record) for record in sft([stored]).records] == [False] * 2


def test_an_exported_answer_that_lists_many_numbers_is_dropped(sft):
    result = sft([trajectory(answer=" ".join(map(str, range(30)))), trajectory(answer="8")])
    assert (len(result.records), "1 episode: an answer that lists many numbers" in result.err) == (1, True)


@pytest.mark.parametrize("finish_reason", ["length", "MAX_TOKENS"])
@pytest.mark.parametrize("kind", ["run log", "training log"])
def test_a_completion_that_was_cut_off_but_parses_is_dropped(box, tasks, export, cli, kind, finish_reason):
    def policy(state):
        return Completion(Solver()(state), finish_reason=finish_reason if state.stage == "executor" else "stop")

    with Runner(box.url, policy) as runner:
        if kind == "run log":
            measure(runner, tasks=tasks[:1], repeats=2, out=export)
        else:
            with Collector(runner, tasks[:1], n=2, groups=1, log=export) as collector:
                next(collector)
    result = cli("sft", export)
    assert [record["stage"] for record in jsonl(result.out)] == ["responder"] * 2
    assert "dropped 2 steps: cut off at the token limit" in result.err
