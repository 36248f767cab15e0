"""What the report's page holds. tests/interop/chromium shows that a browser draws it."""

import gzip
import itertools
import json
import re

import pytest
from support import SAMPLES, jsonl

from graphjin_env import Completion, Episode, GraphJinError, Runner, Turn
from graphjin_env.evaluation import compare, load_run, measure, report
from graphjin_env.evaluation._report import _sample
from graphjin_env.evaluation._report._transcript import transcript
from graphjin_env.sandbox import Solver
from graphjin_env.training import Collector


@pytest.fixture
def page(tmp_path):
    def data_of(*sources):
        report(sources, tmp_path / "report.html")
        return json.loads(re.findall(r'id="data">(.*?)</script>', (tmp_path / "report.html").read_text("utf-8"))[0])

    return data_of


def text_of(log, key):
    return "".join(log["texts"][str(number)] for part in log["transcripts"][key] for number in part)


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


def test_verdicts_and_cautions_are_those_of_compare(box, tasks, page):
    runs = [measure(Runner(box.url, Solver(rate)), tasks=tasks[:12], label=str(rate)) for rate in (0.9, 0.1)]
    [shown], expected = page(*runs)["comparisons"], compare(*runs)
    assert (shown["names"], shown["verdict"], shown["warnings"]) == (["0.9", "0.1"], "better", expected.warnings)
    assert (tuple(shown["interval"]), len(shown["improved"])) == (expected.interval, len(expected.improved))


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
    assert re.search("`graphjin eval` stored this episode.*eight", text_of(run, "t/1"))


def test_a_step_that_was_played_again_counts_by_its_later_copy(box, tasks, page, tmp_path):
    log = tmp_path / "train.jsonl"
    states = train(box, tasks, log, 4, lambda _: "first try")
    train(box, tasks, log, 2, Solver(), states[0])
    data = page(log, SAMPLES / "run-v1-step.jsonl")
    [training] = data["trainings"]
    rates = {step: values[data["metrics"].index("pass_rate")] for step, values, _ in training["steps"]}
    assert (rates, training["episodes"], len(data["checkpoints"])) == ({0: 0, 1: 1, 2: 1}, 12, 1)
    assert ["first try" in text_of(training, f"{step}/0/0") for step in range(3)] == [True, False, False]
    assert re.search("resumed at step 1.*were abandoned", " ".join(training["notes"]))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_training_log_reads_the_same_in_another_encoding_and_layout(page, tmp_path, encoding):
    original = SAMPLES / "training-v1.jsonl"
    text = json.dumps(jsonl(original.read_text()), indent=2).replace("\n", "\r\n")
    (tmp_path / original.name).write_bytes(gzip.compress(text.encode(encoding)))
    expected = page(original)
    assert (page(tmp_path / original.name), expected["trainings"][0]["episodes"]) == (expected, 4)


def test_a_long_log_keeps_an_even_sample_within_its_budget(box, tasks, page, tmp_path, monkeypatch):
    counter = itertools.count()
    train(box, tasks, tmp_path / "train", 16, lambda _: f"<é{next(counter):04}" * 200)
    [whole] = page(tmp_path / "train")["trainings"]
    monkeypatch.setattr(_sample, "TRANSCRIPT_BYTES", 60_000)
    [sampled] = page(tmp_path / "train")["trainings"]
    kept = sampled["transcripts"]
    assert (len(whole["transcripts"]), sampled["episodes"], sampled["steps"]) == (64, 64, whole["steps"])
    assert 45_000 < len(_sample.encode([kept, sampled["texts"]])) <= 60_000
    assert {key.rpartition("/")[0] for key in kept} >= {"0/0", "4/0", "8/0", "12/0"}
    assert all(text_of(sampled, key) == text_of(whole, key) for key in kept)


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
