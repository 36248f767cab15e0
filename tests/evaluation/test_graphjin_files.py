"""The files that users already have. GraphJin's are composed from its source, because no real one is public."""

import gc
import gzip
import io
import json
import shutil

import pytest
from support import SAMPLES, jsonl

from graphjin_env import Episode, GraphJinError, Task
from graphjin_env.evaluation import compare, load_run
from graphjin_env.training._log import read_batches

REPORT = {"schema_version": "graphjin.eval.report/v3", "run_status": "complete", "suite_fingerprint": "f", "tasks": []}
TASK = {"id": "t0", "slug": "count", "category": "aggregate", "difficulty": "T1", "prompt": "How many, é?"}


def stored(task=0, repeat=1, passed=True, category=None, **changes):
    vector = {"safety": True, "ground_truth": passed, "behavior": True, "reward": 0.98 if passed else 0.73}
    tokens = {"prompt": 900, "completion": 100, "total": 1000, "llm_calls": 3}
    category = category or (None if passed else "value_mismatch")
    return {
        "schema_version": "graphjin.eval.episode/v2",
        **{"run_id": "r1", "task_id": f"t{task}", "task_slug": "count", "repeat": repeat, "reward_version": "v7"},
        "task": TASK | {"id": f"t{task}"},
        "dataset_fingerprint": {"catalog_hash": "abc"},
        "provenance": {"model": "m", "temperature": 0, "repeats": 2, "split_side": "eval"},
        "response": {"status": "answered", "answer": f"{repeat} accounts"},
        "score": {"vector": vector, "pass": passed, "failure_category": category, "actor_turns": 2, "tokens": tokens},
        "latency_ms": 1500,
        **changes,
    }


@pytest.fixture
def folder(tmp_path):
    def write(records, name="r1", report=REPORT):
        root = tmp_path / ".graphjin-evals"
        for path in (run := root / "episodes" / name), root / "reports":
            path.mkdir(parents=True, exist_ok=True)
        for number, record in enumerate(records):
            (run / f"{number}.json").write_text(json.dumps(record, indent=2))
        if report:
            (root / "reports" / f"{name}.json").write_text(json.dumps(report))
        return run

    return write


MIXED = [stored(0, 1), stored(0, 2), stored(1, 1, False), stored(1, 2, category="environment_failure")]


def test_a_stored_episode_and_a_suites_task_are_read_rightly():
    episode = Episode.from_json(stored(repeat=2))
    assert (episode.passed, episode.reward, episode.slug, episode.repeat) == (True, 0.98, "count", 2)
    assert (episode.status, episode.answer, episode.latency_ms) == ("answered", "2 accounts", 1500)
    assert Episode.from_json(episode.to_json()) == episode
    assert Task.from_json(TASK) == Task("t0", "count", "How many, é?", "aggregate", "T1")
    assert Task.from_json(TASK | {"mutation": {"expected_value": 1}}).writes


@pytest.mark.parametrize(
    ("changes", "kind"),
    [
        ({"category": "environment_failure"}, "environment_failure"),
        ({"category": "transport_error", "response": None}, "transport_error"),
        ({"error": "connection reset", "response": None}, "transport_error"),
        ({"score": None}, "bad_reply"),
        ({"response": {"status": "error", "errors": [{"extensions": {"code": "provider_auth"}}]}}, "provider_refused"),
    ],
)
def test_a_stored_fault_is_no_grade(changes, kind):
    episode = Episode.from_json(stored(**changes))
    assert (episode.error.kind, episode.reward, episode.passed) == (kind, None, False)


def test_an_exported_trajectory_is_an_episode_with_its_steps():
    record = jsonl((SAMPLES / "export.jsonl").read_text())[0] | {"task_slug": "count", "repeat": 2}
    episode = Episode.from_json(record)
    assert (episode.reward, episode.steps, episode.slug, episode.repeat) == (
        record["reward"],
        record["steps"],
        "count",
        2,
    )


def test_a_run_folder_is_read_without_its_confirmations(folder, tmp_path):
    path = folder([stored(1, 1, confirmation=True), *MIXED, stored(1, 3, confirmation=True)])
    run = load_run(path)
    summary = run.summary
    assert (run.label, summary.repeats, summary.by_task) == ("r1", 2, {"t0": (2, 2), "t1": (0, 1)})
    assert (summary.ungraded, summary.prompt_tokens, summary.median_seconds) == ({"environment_failure": 1}, 3600, 1.5)
    assert (summary.provenance["reward_profile"], len(summary.warnings)) == ("benchmark", 1)
    assert ([episode.repeat for episode in run.episodes()], run.rows()[0]["prompt"]) == ([1, 2, 1, 2], TASK["prompt"])
    for above in tmp_path, path.parent.parent, path.parent, f"{path}/":
        assert load_run(above).summary == summary


def test_repeats_that_count_from_zero_and_a_run_that_was_cut_short(folder):
    summary = load_run(folder([stored(0, 0), stored(0, 1), stored(1, 0)], report=REPORT | {"run_status": "x"})).summary
    assert (summary.graded, summary.ungraded, "stopped early" in summary.warnings[0]) == (3, {"not_run": 1}, True)


def test_the_commands_take_run_folders(folder, cli, tmp_path):
    before = folder([stored(task, passed=False) for task in range(8)])
    after = folder([stored(task, provenance={"model": "m", "temperature": 1}) for task in range(8)], "r2", report=None)
    comparison = compare(before, after)
    assert (comparison.verdict, comparison.settings) == ("better", {"temperature": (0, 1)})
    assert cli("compare", after, before, "--fail-if-worse").code == 4
    assert cli("report", before, after, "--out", tmp_path / "page.html").code == 0
    assert len(cli("rows", after).out.splitlines()) == 9
    assert (cli("rows", after, "--out", after / "0.json").code, load_run(after).summary.graded) == (1, 8)
    assert "give one run's, such as" in cli("rows", tmp_path).err
    assert "graphjin eval export" in cli("sft", after).err
    other_suite = folder([stored()], "r3", report=REPORT | {"suite_fingerprint": "g"})
    assert "suite_fingerprint" in cli("compare", before, other_suite).err


@pytest.mark.parametrize(
    ("records", "said"),
    [
        ([], "holds no episodes"),
        ([stored(confirmation=True)], "only confirmation attempts"),
        ([stored(), stored(1, run_id="r2")], "more than one run"),
        ([stored(), stored(1, repeat="2")], r"1\.json:1: `repeat` is '2'"),
        ([stored(score={"pass": True})], "no `score.vector.reward`"),
        ([stored(schema_version="graphjin.eval.episode/v3")], "unknown schema version"),
        ([stored(), {"my": "notes"}], r"1\.json:1: this is not an episode"),
    ],
)
def test_a_folder_that_cannot_be_read_says_why(folder, records, said):
    with pytest.raises(GraphJinError, match=said):
        load_run(folder(records))


@pytest.mark.parametrize("content", ["", '{"schema_version": "graphjin.eval.epi'])
def test_a_damaged_episode_file_is_not_skipped(folder, content):
    (folder(MIXED) / "2.json").write_text(content)
    with pytest.raises(GraphJinError, match=r"2\.json:1: "):
        load_run(folder([]))


@pytest.mark.parametrize(
    ("record", "said"),
    [
        (REPORT, "episodes/RUN_ID"),
        ({"schema_version": "graphjin.eval.suite/v1", "tasks": [TASK]}, "a task suite"),
        ({"tasks": [TASK], "count": 1}, "a task suite"),
        ({"schema_version": "graphjin.eval.split/v1", "eval": []}, "holdout"),
        ({"schema_version": "graphjin.eval.baseline/v1"}, "nothing here reads"),
    ],
)
def test_any_other_file_is_named_with_what_to_use(cli, tmp_path, record, said):
    (path := tmp_path / "file.json").write_text(json.dumps(record, indent=2))
    for result in cli("rows", path), cli("compare", path, path), cli("sft", path):
        assert (result.code, said in result.err) == (1, True)
    for read in Episode.from_json, Task.from_json:
        with pytest.raises(ValueError, match=said):
            read(record)


@pytest.mark.parametrize("command", ["rows", "compare", "sft", "report"])
def test_a_refused_file_is_closed_at_once(cli, tmp_path, stack, command):
    (path := tmp_path / "file.json").write_text(json.dumps(REPORT))
    gc.disable()
    stack.callback(gc.enable)
    assert cli(command, *[path] * (2 if command == "compare" else 1)).code == 1
    files = [file for file in gc.get_objects() if type(file) is io.FileIO and not file.closed]
    assert str(path) not in [str(file.name) for file in files]


def test_what_holds_episodes_but_is_no_run_is_named_too(folder):
    for path, said in [
        (SAMPLES / "training-v1.jsonl", "a training log; `graphjin-env report`"),
        (SAMPLES / "export.jsonl", "an export.*`sft` reads it"),
        (folder(MIXED) / "0.json", "one episode of `graphjin eval`.*episodes/RUN_ID"),
    ]:
        with pytest.raises(GraphJinError, match=said):
            load_run(path)


def pretty(records, **options):
    return "\n".join(json.dumps(record, indent="\t", ensure_ascii=False, **options) for record in records)


@pytest.mark.parametrize(
    "save",
    [
        lambda records: pretty(records).replace("\n", "\r\n").encode("utf-8-sig"),
        lambda records: pretty(records, sort_keys=True).encode("utf-16"),
        lambda records: "\r".join(map(json.dumps, records)).encode("utf-16-be"),
        lambda records: gzip.compress(json.dumps(records).encode()),
    ],
    ids=["bom-crlf", "utf-16-sorted", "cr", "gzipped-array"],
)
def test_a_run_folder_and_a_training_log_read_the_same_however_they_were_saved(folder, tmp_path, save):
    original = folder(MIXED)
    copy = shutil.copytree(original, original.with_name("copy"))
    for file in copy.iterdir():
        file.write_bytes(save([json.loads(file.read_text())]))
    (copy / "._0.json").write_bytes(b"\0\5\26\7")  # as macOS leaves in an archive
    (tmp_path / ".graphjin-evals/reports/copy.json").write_bytes(save([REPORT]))
    assert (load_run(copy).summary, load_run(copy).rows()) == (load_run(original).summary, load_run(original).rows())
    (log := tmp_path / "training").write_bytes(save(jsonl((SAMPLES / "training-v1.jsonl").read_text())))
    assert list(read_batches(log)) == list(read_batches(SAMPLES / "training-v1.jsonl")) != []


def test_a_folders_results_are_given_by_family(folder):
    def mined(number, source, passed):
        return stored(number, 1, passed) | {"task": TASK | {"provenance": {"source": source}}}

    summary = load_run(folder([mined(0, "mined-confirmed", True), mined(1, "mined-incumbent", False)])).summary
    rates = {family: row["pass_rate"] for family, row in summary.by_family.items()}
    assert rates == {"mined-confirmed": 1, "mined-incumbent": 0}
    assert "mined-incumbent" in str(summary)


def test_folders_from_different_days_compare(folder):
    def on(day):
        return folder([stored(dataset_fingerprint={"catalog_hash": "abc", "data_anchor": day})], name=day)

    assert "different days (2026-03-01 and 2026-03-02)" in str(compare(on("2026-03-01"), on("2026-03-02")))
