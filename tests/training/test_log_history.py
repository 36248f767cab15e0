"""A training log's history: the steps that led to its last one, whatever was rolled back on the way."""

import itertools
import json
import random

import pytest
from support import SAMPLES, jsonl, python

from graphjin_env import InvalidRequest, Runner
from graphjin_env.sandbox import Solver
from graphjin_env.sft import convert
from graphjin_env.training import Collector
from graphjin_env.training._log import TRAINING_SCHEMA, read_batches, read_segments


@pytest.fixture
def train(box, tasks, tmp_path):
    """Trains for some steps from a state, and returns the state after each, by step."""

    def train(steps, state=None, log=tmp_path / "log"):
        with Collector(Runner(box.url, Solver()), tasks[:9], n=1, groups=1, log=log) as collector:
            if state:
                collector.load_state_dict(json.loads(json.dumps(state)))
            return {batch.step + 1: collector.state_dict() for batch in itertools.islice(collector, steps)}

    return train


def marks(path):
    return " ".join(f"({batch.step})" if batch.is_abandoned else str(batch.step) for batch in read_batches(path))


def as_the_last_release_wrote_it(path):
    new_keys = "stretch", "resumed_from", "is_appended"
    records = ({key: value for key, value in one.items() if key not in new_keys} for one in jsonl(path.read_text()))
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def test_a_branch_that_was_given_up_is_abandoned(train, tmp_path):
    first = train(5)
    train(3, first[2])
    train(2, first[4])
    assert marks(tmp_path / "log") == "0 1 2 3 (4) (2) (3) (4) 4 5"


def test_an_old_log_is_read_as_well_as_its_order_allows(train, tmp_path):
    first = train(5)
    train(1, first[2])
    train(2, first[4])
    as_the_last_release_wrote_it(tmp_path / "log")
    assert marks(tmp_path / "log") == "0 1 2 3 (4) (2) 4 5"


def test_a_stored_log_with_a_rollback_opens():
    assert marks(SAMPLES / "training-v1-rollback.jsonl") == "0 (1) 1"


@pytest.mark.parametrize("piped", [False, True])
def test_sft_teaches_only_the_history(train, tmp_path, piped):
    train(1, train(3)[1])
    if piped:
        with python("-m", "graphjin_env", "sft", "-", "--stage", "executor", stdin=-1) as process:
            assert len(process.communicate((tmp_path / "log").read_text(), timeout=60)[0].splitlines()) == 2
    else:
        assert convert(tmp_path / "log", tmp_path / "sft").dropped["abandoned"] == 2


def test_logs_that_are_joined_end_to_end_each_keep_their_history(train, tmp_path):
    train(2, log=tmp_path / "a")
    train(2, log=tmp_path / "b")
    (tmp_path / "log").write_text((tmp_path / "a").read_text() + (tmp_path / "b").read_text())
    assert marks(tmp_path / "log") == "0 1 0 1"


def test_a_job_without_a_checkpoint_starts_anew_and_overwrites_nothing(train, tmp_path, caplog):
    first = train(2)
    before = (tmp_path / "log").read_bytes()
    second = train(1)
    assert (tmp_path / "log").read_bytes().startswith(before)
    assert caplog.text.count("starting anew") == 1
    train(1, second[1])
    assert marks(tmp_path / "log") == "(0) (1) 0 1"
    train(1, first[2])
    assert marks(tmp_path / "log") == "0 1 (0) (1) 2"


def test_another_runs_state_and_another_kind_of_file_are_refused(train, tmp_path):
    train(1)
    with pytest.raises(InvalidRequest, match="another run"):
        train(1, train(1, log=None)[1])
    (tmp_path / "notes").write_text('{"mine": 1}\n')
    with pytest.raises(InvalidRequest, match="not a whole training log"):
        train(1, log=tmp_path / "notes")
    assert (tmp_path / "notes").read_text() == '{"mine": 1}\n'


@pytest.mark.parametrize("seed", range(50))
def test_the_history_is_the_lineage_of_the_last_checkpoint(seed):
    rng, records, lineages = random.Random(seed), [], [[]]
    for segment in map(str, range(rng.randint(1, 8))):
        lineage = rng.choice(lineages)
        start = {"stretch": segment, "resumed_from": lineage[-1][0] if lineage else None, "is_appended": bool(records)}
        records.append({"record": "start", "run_id": "one", **start})
        for _ in range(rng.randint(0, 4)):
            records.append({"record": "batch", "step": len(lineage)})
            lineages.append(lineage := [*lineage, (segment, len(lineage))])
    segments = read_segments(enumerate({"schema_version": TRAINING_SCHEMA, **record} for record in records))
    found = [(one.start["stretch"], step) for one in segments for step in sorted(one.steps) if one.is_in_history(step)]
    assert found == lineages[-1]
