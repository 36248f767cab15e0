"""No held-out task reaches a record, whichever kind of file holds it and whichever kind of split names it."""

import hashlib
import itertools
import json

import pytest
from sft.test_convert import trajectory
from support import jsonl

from graphjin_env import Environment, GraphJinError, Runner
from graphjin_env.cli import main
from graphjin_env.evaluation import measure
from graphjin_env.sandbox import Sandbox, Solver
from graphjin_env.sft import convert
from graphjin_env.training import Collector

KINDS = ["run log", "hosted run log", "training log", "step episodes", "chat episodes", "export"]
IN_DOUBT = "held-out tasks may be among the records"


@pytest.fixture(scope="module")
def eval_box():
    with Sandbox(step=True, split="auto:0.8", side="eval") as box:
        yield box


@pytest.fixture(scope="module")
def held_out(eval_box):
    return Environment(eval_box.url).tasks()[:3]


@pytest.fixture(scope="module")
def train():
    with Sandbox(split="auto:0.8") as box:
        return Environment(box.url).tasks()[:3]


@pytest.fixture(scope="module")
def files(tmp_path_factory, held_out, train):
    """Each kind of input, with three tasks of each side, from servers that held nothing out."""
    tasks, folder = [*train, *held_out], tmp_path_factory.mktemp("inputs")
    paths = {kind: folder / kind for kind in KINDS}
    with Sandbox(step=True, external=True) as box, Sandbox() as hosted, Runner(box.url, Solver()) as runner:
        measure(runner, tasks=tasks, repeats=1, out=paths["run log"])
        with Collector(runner, tasks, n=2, groups=6, log=paths["training log"]) as collector:
            next(collector)
        episodes = list(Environment(hosted.url).rollout(tasks, include_trajectory=True))
    main(["measure", "--sandbox", "--external", "--repeats", "1", "--out", str(folder / "chats")])
    ids = {task.task_id for task in tasks}
    plan, *steps = jsonl(paths["run log"].read_text())
    write(paths["step episodes"], *steps)
    write(paths["chat episodes"], *[one for one in jsonl((folder / "chats").read_text()) if one.get("task_id") in ids])
    write(paths["hosted run log"], plan, *[episode.to_json() for episode in episodes])
    write(paths["export"], *[episode.trajectory for episode in episodes])
    return paths


def write(path, *records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def ids(tasks):
    return {task.task_id for task in tasks}


@pytest.fixture
def converted(tmp_path):
    def run(*paths, **options):
        summary = convert(paths, tmp_path / "out", **options)
        assert {record["task_id"] for record in jsonl((tmp_path / "out").read_text())} == summary.tasks
        assert len(jsonl((tmp_path / "out").read_text())) == summary.records
        return summary

    return run


@pytest.fixture
def split_file(tmp_path):
    return lambda **sides: write(tmp_path / "split.json", {"schema_version": "graphjin.eval.split/v1", **sides})


@pytest.fixture
def eval_server(eval_box, tampered):
    """The URL of an eval server, with other tasks or of another suite."""

    def start(*tasks, suite=None):
        def change(request, body):
            if tasks and request.path == "/tasks":
                body.update(tasks=list(tasks), count=len(tasks))
            if suite and request.path == "/health":
                body["capabilities"]["suite_fingerprint"] = body["dataset"]["catalog_hash"] = suite

        return tampered(eval_box, change).url

    return start


def test_the_sandboxs_sides_stay_as_they_are(eval_box):
    listed = " ".join(task.task_id for task in Environment(eval_box.url).tasks())
    assert hashlib.sha256(listed.encode()).hexdigest()[:16] == "2501e5b194bfed3d"


@pytest.mark.parametrize("split", ["auto:0.8", "auto:0.5"])
def test_auto_keeps_exactly_the_sandboxs_train_side(sandbox, cli, tmp_path, split):
    run = measure(Runner(sandbox(step=True).url, Solver()), repeats=1, out=tmp_path / "log")
    asked = {episode.task_id for episode in run.episodes() if episode.turns}
    result = cli("sft", run.path, "--holdout", split)
    train = ids(Environment(sandbox(split=split).url).tasks())
    assert {record["task_id"] for record in jsonl(result.out)} == train & asked
    assert IN_DOUBT not in result.err


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_split_applies_to_every_kind_of_file(
    files, converted, split_file, eval_box, held_out, train, kind
):
    for holdout in "auto:0.8", eval_box.url, split_file(test=[f"{task.slug} " for task in held_out]):
        summary = converted(files[kind], holdout=holdout)
        assert summary.tasks == ids(train)
        assert IN_DOUBT not in str(summary)


@pytest.mark.parametrize("side", ["eval", "test", "Eval ", "validation", "held_out"])
@pytest.mark.parametrize("typed", ["{}", " {} ", "{}\u00a0", "\u200b{}", "{},", "'{}'", "{}\r"])
def test_a_split_file_is_read_as_it_was_typed(files, converted, split_file, held_out, train, side, typed):
    names = [held_out[0].task_id, held_out[1].task_id.upper(), held_out[2].slug]
    holdout = split_file(**{side: [*map(typed.format, names), ""]})
    assert converted(files["export"], holdout=holdout).tasks == ids(train)


def test_every_held_out_list_of_a_file_counts(files, converted, split_file, held_out, train):
    first, second, third = ids(held_out)
    path = split_file(eval=[first], test=[second])
    path.write_text(path.read_text() + json.dumps({"schema_version": "graphjin.eval.split/v1", "eval": [third]}))
    assert converted(files["export"], holdout=path).tasks == ids(train)


@pytest.mark.parametrize(
    ("sides", "cause"),
    [
        ({"eval": []}, "holds nothing out"),
        ({"eval": [" "]}, "holds nothing out"),
        ({"train": ["a"], "unseen": ["b"]}, "lists no task under `eval`"),
        ({"test": "a, b"}, "`test` is not a list"),
        ({"eval": [{"id": "a"}]}, "`eval` is not a list"),
        ({"eval": ["gjv1_c42e2b22"]}, "'gjv1_c42e2b22', which is no task id"),
        ({"eval": ["how-many-acounts"]}, "'how-many-acounts', which is no task id, and no slug"),
    ],
)
def test_a_split_file_that_cannot_be_followed_is_refused_before_any_record(files, cli, split_file, sides, cause):
    result = cli("sft", files["export"], "--holdout", split_file(**sides))
    assert result.code != 0
    assert cause in result.err
    assert result.out == ""


def test_a_slug_drops_every_task_that_shares_it(converted, split_file, tmp_path):
    records = [trajectory(task_id=name, task_slug=name[0]) for name in ("a1", "a2", "b1")]
    holdout = split_file(train=["a", "b"], eval=["a"])
    assert converted(write(tmp_path / "in", *records), holdout=holdout).tasks == {"b1"}


def test_a_file_with_both_sides_keeps_only_its_train_side(files, converted, split_file, held_out, train):
    misspelt = [task.slug + "s" for task in held_out]
    summary = converted(files["run log"], holdout=split_file(train=sorted(ids(train)), eval=misspelt))
    assert summary.tasks == ids(train)
    assert +summary.dropped == {"not_in_split": 3}


OTHER_TASK = {"task_id": "gjv1_" + "0" * 24, "slug": "other", "prompt": "Another question?"}


@pytest.mark.parametrize("kind", ["run log", "training log", "export"])
def test_a_server_of_another_suite_keeps_nothing_and_says_why(files, converted, eval_server, kind):
    with pytest.raises(GraphJinError, match="split of another suite"):
        converted(files[kind], holdout=eval_server(OTHER_TASK, suite="other"))


def test_a_split_file_of_another_suite_keeps_nothing_and_says_why(files, converted, split_file):
    with pytest.raises(GraphJinError, match="split of another suite"):
        converted(files["run log"], holdout=split_file(eval=[OTHER_TASK["task_id"]], suite_fingerprint="other"))


@pytest.mark.parametrize("kind", KINDS)
def test_the_warning_stays_when_nothing_ties_the_split_to_the_file(files, converted, split_file, kind):
    assert IN_DOUBT in str(converted(files[kind], holdout=split_file(eval=[OTHER_TASK["task_id"]])))


def test_a_split_of_a_changed_suite_drops_what_it_names_and_warns(files, converted, eval_server, train):
    summary = converted(files["run log"], holdout=eval_server(suite="changed"))
    assert summary.tasks == ids(train)
    assert IN_DOUBT in str(summary)


def test_a_train_sides_log_loses_nothing_and_warns_only_of_another_suite(
    sandbox, converted, eval_server, train, tmp_path
):
    runner = Runner(sandbox(step=True, split="auto:0.8").url, Solver())
    log = measure(runner, tasks=train, repeats=1, out=tmp_path / "log").path
    for suite in None, "other":
        summary = converted(log, holdout=eval_server(suite=suite))
        assert summary.tasks == ids(train)
        assert (IN_DOUBT in str(summary)) == bool(suite)


@pytest.mark.parametrize("kind", KINDS)
def test_a_task_with_the_prompt_of_one_that_the_server_holds_out_is_dropped(files, converted, eval_server, train, kind):
    twin, near = OTHER_TASK | {"prompt": train[0].prompt}, {"task_id": "near", "prompt": train[1].prompt[:12].strip()}
    summary = converted(files[kind], holdout=eval_server(twin, near))
    assert ids(train) - summary.tasks == {train[0].task_id}
    assert +summary.dropped == {"held_out_prompt": 2 if kind == "training log" else 1}


def test_the_command_counts_the_same_prompt_under_its_own_reason(files, cli, eval_server, train):
    result = cli("sft", files["run log"], "--holdout", eval_server(OTHER_TASK | {"prompt": train[0].prompt}))
    assert "dropped 1 episode: the very prompt of a held-out task" in result.err
    assert train[0].prompt not in result.out


@pytest.mark.parametrize("order", [list, reversed])
@pytest.mark.parametrize("named_by", ["auto", "split file", "its side", "its side, in the same file"])
def test_the_inputs_tell_a_held_out_prompt_in_any_order(converted, split_file, tmp_path, order, named_by):
    def is_held_out(task_id):
        return hashlib.sha256(f"graphjin.eval.split:{task_id}".encode()).hexdigest() >= "cccccccc"

    names = [f"t{n}" for n in range(30)]
    held_out, (twin, other, *_) = next(filter(is_held_out, names)), itertools.filterfalse(is_held_out, names)
    side = {"split_side": "eval"} if named_by.startswith("its side") else {}
    records = [
        trajectory(task_id=twin, instruction="Pay invoice 2."),
        trajectory(task_id=other, instruction="Be quick. Pay invoice 2."),
        trajectory(task_id=held_out, instruction="Pay invoice 2.", provenance=side),
    ]
    paths = [write(tmp_path / record["task_id"], record) for record in order(records)]
    if named_by.endswith("same file"):
        paths = [write(tmp_path / "in", *order(records))]
    summary = converted(*paths, holdout={"auto": "auto:0.8", "split file": split_file(eval=[held_out])}.get(named_by))
    assert summary.tasks == {other}
    assert summary.dropped["held_out_prompt"] == 1


def test_twins_are_found_in_episodes_that_record_no_prompt(files, converted, split_file, tmp_path):
    first, second, *_ = jsonl(files["step episodes"].read_text())
    path = write(tmp_path / "in", first, second, first | {"task_id": "twin", "slug": "twin"})
    assert converted(path, holdout=split_file(eval=["twin"])).tasks == {second["task_id"]}


@pytest.mark.parametrize("kind", KINDS)
def test_a_log_of_the_eval_side_holds_its_tasks_out_of_the_other_inputs(
    files, converted, eval_box, train, tmp_path, kind
):
    log = measure(Runner(eval_box.url, Solver()), repeats=1, out=tmp_path / "eval").path
    write(log, jsonl(log.read_text())[0])  # Its first record lists the tasks, whether or not they were played.
    assert converted(files[kind], log).tasks == ids(train)
    assert len(converted(files[kind], log, allow_eval_side=True).tasks) == 6


def test_a_side_with_another_name_is_not_the_train_side(converted, tmp_path):
    records = trajectory(), trajectory(task_id="t2", provenance={"split_side": "test"})
    assert converted(write(tmp_path / "in", *records)).tasks == {"t1"}
