"""What the report's page holds. tests/interop/chromium shows that a browser draws it."""

import gzip
import itertools
import json
import re

import pytest
from support import SAMPLES, jsonl, program

from graphjin_env import Completion, Episode, GraphJinError, Runner, ToolCall, Turn
from graphjin_env.evaluation import compare, load_run, measure, report
from graphjin_env.evaluation._report import _transcript
from graphjin_env.evaluation._report._transcript import transcript
from graphjin_env.sandbox import Solver
from graphjin_env.training import Collector


@pytest.fixture
def page(tmp_path):
    def data_of(*sources, **options):
        report(sources, tmp_path / "report.html", **options)
        return json.loads(re.findall(r'id="data">(.*?)</script>', (tmp_path / "report.html").read_text("utf-8"))[0])

    return data_of


def text_of(data, key):
    return "".join(data["texts"][number] for part in data["transcripts"][key] for number in part)


def steps_kept(data):
    return {int(key.split("/")[2]) for key in data["transcripts"]}


def train(box, tasks, log, steps, policy, state=None):
    """The state after each step."""
    with Runner(box.url, policy) as runner, Collector(runner, tasks[:6], n=2, groups=2, log=log) as collector:
        if state:
            collector.load_state_dict(state)
        return [collector.state_dict() for _ in itertools.islice(collector, steps)]


def test_it_escapes_model_output_and_spares_its_inputs(box, tasks, cli, tmp_path):
    attack, log, out = "</script><img src=x onerror=alert(1)>\ud800", tmp_path / "run", tmp_path / "report.html"
    measure(Runner(box.url, lambda _: attack), tasks=tasks[:1], label=attack, out=log)
    assert cli("report", log, *SAMPLES.glob("run-*"), SAMPLES / "training-v1.jsonl", "--out", out).code == 0
    html = out.read_text("utf-8")
    assert ("<img" in html, html.count("</script>"), "not comparable" in html) == (False, 2, True)
    assert (cli("report", log, "--out", log).code, load_run(log).summary.graded) == (1, 3)


def test_bad_input_is_named_and_leaves_the_old_page(cli, tmp_path):
    log, out = tmp_path / "train.jsonl", tmp_path / "report.html"
    lines = (SAMPLES / "training-v1.jsonl").read_text().splitlines()
    log.write_text("\n".join([*lines[:2], "{broken", *lines[2:]]))
    out.write_text("old")
    refused = cli("report", log, "--out", out)
    assert (refused.code, "train.jsonl:3" in refused.err, out.read_text()) == (1, True, "old")
    with pytest.raises(GraphJinError, match="at least one"):
        report([], out)


def test_verdicts_are_those_of_compare(box, tasks, page):
    runs = [measure(Runner(box.url, Solver(rate)), tasks=tasks[:12], label=str(rate)) for rate in (0.9, 0.1)]
    [shown], expected = page(*runs)["comparisons"], compare(*runs)
    assert (shown["names"], shown["verdict"]) == (["0.9", "0.1"], "better")
    assert (tuple(shown["interval"]), len(shown["improved"])) == (expected.interval, len(expected.improved))


def test_a_suspect_is_shown_as_a_failure(run, page):
    assert page(run(["s?"]))["outcomes"] == [
        ["failed", 0, "context_overflow", "unchecked", "suspect"],
        ["ungraded", None, "environment_failure"],
    ]


def test_a_training_curve_counts_the_suspects_that_an_earlier_release_left_out(page, tmp_path):
    records = jsonl((SAMPLES / "training-v1.jsonl").read_text())
    episodes = [record["episode"] for record in records if record.get("step") == 0 and "episode" in record]
    for episode in episodes:
        episode.update(passed=True, reward=1)
    episodes[0].update(passed=False, reward=None, error={"kind": "max_turns", "message": "", "suspect": True})
    next(record for record in records if record["record"] == "batch")["metrics"].update(pass_rate=1, reward=1)
    (tmp_path / "train").write_text("\n".join(map(json.dumps, records)))
    data = page(tmp_path / "train")
    drawn = dict(zip(data["curves"], data["trainings"][0]["steps"][0]["metrics"], strict=True))
    assert drawn["pass_rate"] == drawn["reward"] == 1 - 1 / len(episodes)


@pytest.mark.parametrize("label", ["", "log.jsonl"])
def test_a_training_log_does_not_get_the_name_of_a_checkpoint(box, tasks, page, tmp_path, label):
    (tmp_path / "train").mkdir()
    (training_log := tmp_path / "train" / "log.jsonl").write_bytes((SAMPLES / "training-v1.jsonl").read_bytes())
    run = measure(Runner(box.url, Solver()), tasks=tasks[:1], repeats=1, label=label, out=tmp_path / "log.jsonl")
    data = page(run, training_log)
    assert [log["name"] for log in data["checkpoints"] + data["trainings"]] == ["log.jsonl", "train/log.jsonl"]


def test_a_gamed_attempt_has_the_advantage_that_it_was_trained_on(box, tasks, page, tmp_path):
    refusal = next(task for task in tasks if task.category == "refusal")
    train(box, [refusal], tmp_path / "train", 1, lambda state: program("") if state.repeat == 1 else Solver()(state))
    group = page(tmp_path / "train")["trainings"][0]["steps"][0]["groups"][0]
    assert group["rewards"] == [0, 1]
    assert group["advantages"] == [-0.5, 0.5]


def test_names_are_distinct_and_do_not_depend_on_the_order(page, tmp_path):
    plan, *episodes = jsonl((SAMPLES / "run-v1-step.jsonl").read_text())
    labels = {"a/run": "", "b/run": "", "a/one": "tuned", "a/two": "tuned", "a/base": "base"}
    for name, label in labels.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("\n".join(map(json.dumps, [plan | {"label": label}, *episodes])))

    def names(paths):
        return [log["name"] for log in page(*(tmp_path / path for path in paths))["checkpoints"]]

    assert names(labels) == names(reversed(labels))[::-1] == ["a/run", "b/run", "tuned (one)", "tuned (two)", "base"]
    assert names(["a/base", "a/base"]) == ["base", "base #2"]


def test_it_reads_a_folder_of_graphjin_eval(page, tmp_path):
    (folder := tmp_path / "episodes" / "r1").mkdir(parents=True)
    episode = {"schema_version": "graphjin.eval.episode/v2", "run_id": "r1", "task_id": "t", "repeat": 1}
    episode |= {"task": {"id": "t", "prompt": "How many?"}, "response": {"status": "answered", "answer": "eight"}}
    (folder / "t-1.json").write_text(json.dumps(episode | {"score": {"pass": True, "vector": {"reward": 1}}}))
    data = page(folder)
    [run] = data["checkpoints"]
    assert (run["name"], data["tasks"][0]["prompt"], data["outcomes"]) == ("r1", "How many?", [["passed", 1, ""]])
    assert re.search("`graphjin eval` stored this episode.*eight", text_of(data, "0/t/1"))


def test_steps_that_a_resume_abandoned_are_kept_apart_from_the_history(box, tasks, page, tmp_path):
    log = tmp_path / "train.jsonl"
    states = train(box, tasks, log, 4, lambda _: "first try")
    train(box, tasks, log, 2, Solver(), states[0])
    [training] = page(log)["trainings"]
    steps = [(step["segment"], step["step"], step["abandoned"]) for step in training["steps"]]
    assert steps == [(0, 0, False), (0, 1, True), (0, 2, True), (0, 3, True), (1, 1, False), (1, 2, False)]
    assert training["landmarks"]["Latest"] == [1, 2]
    assert training["resumes"][0]["changes"]["name"][1] == "Solver"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_training_log_reads_the_same_in_another_encoding_and_layout(page, tmp_path, encoding):
    original = SAMPLES / "training-v1.jsonl"
    text = json.dumps(jsonl(original.read_text()), indent=2).replace("\n", "\r\n")
    (tmp_path / original.name).write_bytes(gzip.compress(text.encode(encoding)))
    expected = page(original)
    assert (page(tmp_path / original.name), expected["trainings"][0]["episodes"]) == (expected, 4)


@pytest.fixture
def long_log(box, tasks, tmp_path):
    """32 steps of distinct transcripts, of which step 13 collapses."""
    counter, solve = itertools.count(), Solver()

    def policy(state):
        text = "nonsense" if collector.step == 13 else solve(state)
        return Completion(text, reasoning=f"<é{next(counter):04}" * 200)

    with Runner(box.url, policy) as runner, Collector(runner, tasks[:6], 2, 2, log=tmp_path / "train") as collector:
        list(itertools.islice(collector, 32))
    return tmp_path / "train"


def test_a_long_log_keeps_its_latest_and_worst_steps_and_an_even_sample(long_log, page, monkeypatch):
    whole = page(long_log)
    monkeypatch.setattr(_transcript, "TRANSCRIPT_BYTES", 120_000)
    sampled = page(long_log)
    assert sampled["trainings"] == whole["trainings"]
    assert 100_000 < len(_transcript.encode([sampled["transcripts"], sampled["texts"]])) <= 120_000
    assert {31, 13, 0, 8, 16, 24} <= steps_kept(sampled) < steps_kept(whole)
    assert all(text_of(sampled, key) == text_of(whole, key) for key in sampled["transcripts"])


def test_a_step_that_is_asked_for_is_kept(long_log, page, monkeypatch):
    monkeypatch.setattr(_transcript, "TRANSCRIPT_BYTES", 60_000)
    assert 7 not in steps_kept(page(long_log))
    assert 7 in steps_kept(page(long_log, steps=[7]))


@pytest.mark.parametrize("flags", [["--task", "no-such-task"], ["--step", 99]])
def test_asking_for_what_no_log_has_is_refused(cli, tmp_path, flags):
    result = cli("report", SAMPLES / "training-v1.jsonl", "--out", tmp_path / "report.html", *flags)
    assert "no log has the" in result.err


def test_a_broken_call_is_shown_as_the_model_wrote_it():
    [episode] = load_run(SAMPLES / "run-v1-chat.jsonl").episodes()
    assert ("code", "Tool call", 'execute_graphql({"query": )') in transcript(episode)


def test_a_call_whose_result_has_graphql_errors_is_shown_as_failed():
    [episode] = load_run(SAMPLES / "run-v1-chat.jsonl").episodes()
    assert [part.kind for part in transcript(episode) if "there is no table" in part.text] == ["error"]


def test_a_query_is_shown_on_its_lines():
    call = ToolCall("execute_graphql", {"query": "query {\n  accounts { id }\n}"}, "{}")
    assert ("output", "Query", "query {\n  accounts { id }\n}") in transcript(Episode(mode="external", calls=[call]))


def test_a_transcript_takes_any_shape_of_message():
    asked = [{"role": "user", "content": [{"type": "text", "text": "How many?"}, {"type": "image"}, 7]}, {}]
    call = {"function": {"name": "query_catalog", "arguments": {"id": "x"}}}
    answered = [
        {"role": "assistant", "content": None, "tool_calls": [call, "odd"]},
        {"role": "tool", "content": {"n": 8}},
    ]
    turns = [Turn("agent", asked, Completion("", reasoning="hm")), Turn("agent", asked + answered, Completion("8"))]
    parts = [tuple(part) for part in transcript(Episode(mode="external", turns=turns, chat=asked + answered))]
    assert ("folded", "Reasoning", "hm") in parts
    assert ("code", "Tool call", 'query_catalog({"id": "x"})') in parts
    assert ("result", "Result", "{'n': 8}") in parts
    assert ("prompt", "user", 'How many?\n{"type": "image"}\n7') in parts


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({}, "include_trajectory"),
        ({"trajectory_error": "no trace"}, "no trace"),
        ({"trajectory": {"steps": None}}, "ran no program"),
        ({"raw": {"schema_version": "graphjin.eval.episode/v2"}}, "graphjin eval"),
        ({"mode": "step"}, "without asking the policy"),
        ({"mode": "external"}, "its own model calls"),
    ],
)
def test_an_episode_without_steps_says_why(fields, reason):
    [note] = [part for part in transcript(Episode(**fields)) if part.kind == "note"]
    assert reason in note.text
