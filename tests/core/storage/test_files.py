"""No output replaces a log, and no damage to a log costs more than it must."""

import gzip
import shutil
import zlib

import pytest
from support import SAMPLES

from graphjin_env import GraphJinError, Runner
from graphjin_env._core.storage import jsonl
from graphjin_env.evaluation import load_run, report
from graphjin_env.sandbox import Solver
from graphjin_env.training import Collector
from graphjin_env.training._log import read_batches

RUN = SAMPLES / "run-v1-step.jsonl"
WRITERS = {
    "report": ["report", RUN, "--out"],
    "rows": ["rows", RUN, "--out"],
    "sft": ["sft", RUN, "--out"],
    "rollout": ["rollout", "--sandbox", "--limit", 1, "--trajectories"],
}


@pytest.mark.parametrize("pack", [bytes, gzip.compress], ids=["plain", "gzipped"])
@pytest.mark.parametrize("sample", ["run-v1-hosted.jsonl", "training-v1.jsonl", "collector-v1.json"])
@pytest.mark.parametrize("command", WRITERS)
def test_no_command_replaces_a_log(cli, tmp_path, command, sample, pack):
    (tmp_path / "log").write_bytes(content := pack((SAMPLES / sample).read_bytes()))
    result = cli(*WRITERS[command], tmp_path / "log")
    assert "never replaced" in result.err
    assert result.code != 0
    assert (tmp_path / "log").read_bytes() == content


def test_nor_does_a_function_replace_an_export(tmp_path):
    with pytest.raises(GraphJinError, match="never replaced"):
        report([RUN], shutil.copy(SAMPLES / "export.jsonl", tmp_path))


def test_rollout_replaces_its_own_trajectories_and_no_export(cli, tmp_path):
    path = tmp_path / "trajectories"
    shutil.copy(SAMPLES / "export.jsonl", path)  # These are as /episodes gives them, with no run.
    export = path.read_text().replace('"run_id": ""', '"run_id": "20260102-030405"')
    assert cli(*WRITERS["rollout"], path).code == 0
    path.write_text(export)
    assert "never replaced" in cli(*WRITERS["rollout"], path).err
    assert path.read_text() == export


@pytest.mark.parametrize("command", WRITERS)
def test_a_command_replaces_its_own_output(cli, tmp_path, command):
    assert [cli(*WRITERS[command], tmp_path / "out").code for _ in range(2)] == [0, 0]


@pytest.mark.parametrize(("cut", "steps"), [(1, [0, 1]), (2, [1])], ids=["its newline", "more"])
def test_a_resume_keeps_a_last_batch_that_lacks_only_its_newline(box, tasks, tmp_path, cut, steps):
    log, state = tmp_path / "log", None
    for lost_bytes in cut, 0:
        with Collector(Runner(box.url, Solver()), tasks[:2], n=1, groups=1, log=log) as collector:
            if state:
                collector.load_state_dict(state)
            next(collector)
            state = collector.state_dict()
        log.write_bytes(log.read_bytes()[: -lost_bytes or None])
    assert [batch.step for batch in read_batches(log)] == steps


def test_a_line_of_ours_that_never_ends_is_refused_by_its_number(tmp_path):
    packer = zlib.compressobj(1, wbits=31)
    with open(tmp_path / "log", "wb") as file:
        file.write(packer.compress(RUN.read_bytes() + b'{"schema_version": "graphjin-env.episode/v1", "answer": "'))
        file.writelines(packer.compress(b"x" * 2**20) for _ in range(260))
        file.write(packer.flush())
    with pytest.raises(GraphJinError, match="log:8: the record is larger than 256 MiB"):
        load_run(tmp_path / "log")


def test_no_record_past_that_limit_is_written(monkeypatch):
    monkeypatch.setattr(jsonl, "_MAX_BYTES_OF_OURS", 100)
    with pytest.raises(GraphJinError, match="cannot be stored"):
        jsonl.encode_record({"answer": "x" * 100})
