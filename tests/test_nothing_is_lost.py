"""Logs, warnings and the end of a process, under default settings."""

import gzip
import shutil
import signal
import socket
import zlib

import pytest
from support import SAMPLES, python

from graphjin_env import Environment, GraphJinError, Runner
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


@pytest.mark.parametrize(("set_up", "times"), [("", 1), ("logging.basicConfig()", 1), ("logging.disable()", 0)])
def test_a_warning_shows_unless_logging_is_set_up_otherwise(set_up, times):
    code = f"import logging, graphjin_env\n{set_up}\ngraphjin_env.Completion('', logprobs=[float('nan')])"
    with python("-c", code) as process:
        assert process.communicate(timeout=30)[1].count("NaN") == times


def test_a_connection_is_kept_alive(box):
    with Environment(box.url) as env:
        env.health()
        idle = env._endpoint.transport.idle.take()
        with idle.sock:
            assert idle.sock.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
            assert idle.sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE) <= 60


LOOP = """
import signal, sys, threading, time
from graphjin_env import Runner
from graphjin_env.sandbox import Solver
from graphjin_env.training import Collector

is_ahead = threading.Event()

def policy(state):
    if state.episode_id == "step-1":
        time.sleep({usual})
    else:
        is_ahead.set()
        time.sleep({last})
        print("the call has ended", flush=True)
    return Solver()(state)

with Runner(sys.argv[1], policy, concurrency=1) as runner:
    with Collector(runner, runner.tasks()[:2], n=1, groups=1, staleness=1) as collector:
        next(collector)
        is_ahead.wait()
        {end}
"""


@pytest.mark.parametrize(
    ("usual", "last", "end", "output", "code"),
    [
        (1, 3, "pass", "the call has ended\n", 0),
        (0, 1000, "pass", "", 0),
        (1, 3, "signal.raise_signal(signal.SIGINT)", "", -signal.SIGINT),
    ],
    ids=["a normal end", "a call that hangs", "Ctrl-C"],
)
def test_only_a_normal_end_waits_for_the_calls_that_are_under_way(box, usual, last, end, output, code):
    with python("-c", LOOP.format(usual=usual, last=last, end=end), box.url) as process:
        assert process.communicate(timeout=60)[0] == output
    assert process.returncode == code
