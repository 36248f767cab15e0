"""Release 0.3.0 stored a policy's options as they were given, and messages that repeat them. None is shown."""

import pickle
import shutil

import pytest
from support import SAMPLES, chat

from graphjin_env import InvalidRequest, OpenAIPolicy, Runner
from graphjin_env.evaluation import compare, load_run, measure, rank, report
from graphjin_env.training._log import read_batches

SECRET = "hunter2"
RUN, TRAINING = SAMPLES / "run-v1-secrets.jsonl", SAMPLES / "training-v1-secrets.jsonl"
PICKLE = SAMPLES / "results-secrets.pickle"


def shown(result):
    return f"{result} {result!r} {result.to_json()}"


@pytest.mark.parametrize("sample", [RUN, TRAINING, PICKLE], ids=lambda path: path.name)
def test_the_samples_hold_secrets_and_their_echoes(sample):
    assert b"for hunter2" in sample.read_bytes()


def test_a_run_log_shows_none():
    run = load_run(RUN)
    assert "no more for ***" in run.summary.warnings[0]
    assert SECRET not in shown(run.summary)
    assert SECRET not in str(list(map(shown, run.episodes())))


def test_a_training_log_shows_none():
    [batch] = read_batches(TRAINING)
    assert "too long for ***" in str(batch.groups)
    assert SECRET not in str([batch, batch.segment.start])


@pytest.mark.parametrize("name", ["summary", "comparison", "ranking"])
def test_a_pickled_result_shows_none(name):
    assert SECRET not in shown(pickle.loads(PICKLE.read_bytes())[name])


def test_nothing_that_is_made_of_them_shows_one(tmp_path):
    runs = [RUN, pickle.loads(PICKLE.read_bytes())["run"]]
    report([*runs, TRAINING], tmp_path / "page")
    assert SECRET not in (tmp_path / "page").read_text()
    assert SECRET not in shown(runs[1].summary) + shown(compare(*runs)) + shown(rank(runs))


@pytest.fixture
def resume(sandbox, peer, tasks, tmp_path):
    box, url = sandbox(1, step=True, support_model=True), peer(lambda _: chat("prose")).url
    log = shutil.copy(RUN, tmp_path)
    return lambda **body: measure(
        Runner(box.url, OpenAIPolicy(url, "m", extra_body=body)), tasks=tasks[:1], out=log, resume=True
    )


def test_the_same_policy_resumes_the_log(resume):
    run = resume(api_key="hunter2first", metadata={"headers": {"X-Team": "hunter2firstteam"}})
    assert run.summary.missing == 0
    assert SECRET not in shown(run.summary)


def test_a_refusal_shows_none(resume):
    with pytest.raises(InvalidRequest, match="api_key") as refusal:
        resume()
    assert SECRET not in str(refusal.value)


def test_a_key_in_the_exception_that_stopped_a_run_is_not_stored(box, tasks, tmp_path):
    def policy(state):
        raise RuntimeError("Incorrect API key provided: sk-hunter2hunter2")

    with pytest.raises(RuntimeError):
        measure(Runner(box.url, policy), tasks=tasks[:1], out=tmp_path / "run")
    assert "provided: ***" in (tmp_path / "run").read_text()
