"""Which replies are grades, and which servers' results can be compared."""

import json

import pytest
from support import SAMPLES, jsonl

from graphjin_env import Episode, GraphJinError, RunAborted, Runner
from graphjin_env.evaluation import compare, load_run, measure, report

NO_KEY = "agent provider API key is not configured"


def errored(message, code="agent_error", **score):
    response = {"errors": [{"message": message, "extensions": {"code": code}}]}
    score = {"failure_category": "refused_or_blocked", **score}
    return {"status": "error", "reward": 0.9, "score": score, "response": response}


@pytest.mark.parametrize(
    ("message", "kind", "suspect"),
    [
        (NO_KEY, "provider_refused", False),
        ("HTTP 404: page not found", "provider_refused", False),
        ('request failed: {"detail":"Not Found"}', "provider_refused", False),
        ("This model's maximum context length is 4096 tokens; you asked for 404 more", "context_overflow", True),
        ("the request exceeds the available context size", "context_overflow", True),
        ("Input length (9000 tokens) exceeds the maximum allowed length", "context_overflow", True),
        ("The input token count (9) exceeds the maximum number of tokens allowed", "context_overflow", True),
        ("Context size has been exceeded.", "environment_failure", False),
        ("function lookup not found", "agent_error", False),
        ("something new", "agent_error", False),
        (None, "agent_error", False),
    ],
)
def test_an_agent_error_that_does_not_blame_the_model_is_no_grade(message, kind, suspect):
    episode = Episode.from_json(errored(message) | {"pass": True})
    assert episode.error.kind == kind
    assert episode.error.suspect is suspect
    assert episode.reward == (0 if suspect else None)
    assert not episode.passed
    assert str(message) in episode.error.message


@pytest.mark.parametrize(
    "reply",
    [
        errored("Unable to fix validation error: invalid JSON"),
        errored(f"Unable to fix validation error. The output was: {NO_KEY}"),
        errored("Assistant content is required"),
        errored("no code", "agent_no_runtime_code"),
        errored("8 turns", "agent_actor_steps_exhausted"),
        errored("something new", forbidden_effects=["delete"]),
    ],
)
def test_the_models_own_failures_are_grades(reply):
    assert Episode.from_json(reply).reward == 0.9


def test_a_server_without_a_key_stops_the_run_and_is_named(sandbox, peer, cli, tasks):
    url = sandbox(1, policy=peer(lambda _: {}).url, policy_key="").url
    with pytest.raises(RunAborted, match=NO_KEY):
        Runner(url).run(tasks[:9])
    for command in ["measure", "--limit", 1, "--repeats", 1], ["rollout", "--limit", 1]:
        result = cli(*command, "--env", url)
        assert (result.code, NO_KEY in result.out + result.err, "reward" in result.out) == (1, True, False)


def test_a_stored_grade_that_was_a_missing_key_is_corrected_on_reading(tmp_path):
    plan, first, second = jsonl((SAMPLES / "run-v1-hosted.jsonl").read_text())
    first |= {"raw": errored(NO_KEY), "status": "error", "reward": 0.9, "passed": False}
    (tmp_path / "log").write_text("\n".join(map(json.dumps, [plan, first, second])))
    run = load_run(tmp_path / "log")
    assert (run.summary.graded, run.summary.ungraded) == (1, {"provider_refused": 1})
    assert [episode.reward for episode in run.episodes()] == [None, second["reward"]]


@pytest.fixture
def two_servers(sandbox, tampered, tasks):
    """Two addresses whose /health differs in one field, and a run on each."""

    def start(section, key):
        box = sandbox()
        urls = box.url, tampered(box, lambda _, body: body.get(section, {}).update({key: "another"})).url
        return urls, [measure(Runner(url), tasks=tasks[:1], repeats=1) for url in urls]

    return start


@pytest.mark.parametrize(("section", "key"), [("dataset", "seed_manifest_hash"), ("suite", "version")])
def test_other_data_or_another_suite_is_not_comparable(two_servers, section, key):
    urls, runs = two_servers(section, key)
    with pytest.raises(GraphJinError, match=f"{section}.{key}"):
        Runner(urls)
    with pytest.raises(GraphJinError, match=f"{section}.{key}.*force=True"):
        compare(*runs)


def test_another_binary_is_only_a_warning(two_servers, tmp_path):
    _, runs = two_servers("build", "binary_sha256")
    assert "binaries differ" in str(compare(*runs).warnings)
    assert "binaries differ" not in str(compare(runs[0], runs[0]).warnings)
    report(runs, tmp_path / "page")
    assert "binaries differ" in (tmp_path / "page").read_text("utf-8")
