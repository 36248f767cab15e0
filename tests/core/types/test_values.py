"""The values that users are handed: what they read from a reply, and what they refuse."""

import json
import math

import pytest

from graphjin_env import Completion, Episode, Failure, FailureKind, Group, StepState, Task, Turn, training_rows
from graphjin_env._core.types.gaming import gamed
from graphjin_env._core.types.stages import parse_problem

OUTAGE = {"reward": 0.9, "score": {"failure_category": "environment_failure"}}


def played(reward, repeat=1, **fields):
    turns = [Turn(stage, [], Completion(stage, 5, 2)) for stage in ("executor", "responder")]
    return Episode("id", reward=reward, mode="step", repeat=repeat, turns=turns, **fields)


def group(*episodes):
    return Group(Task("id"), episodes)


@pytest.mark.parametrize(("options", "size"), [({}, 0.5), ({"scale": True}, math.sqrt(0.5))])
def test_training_rows_number_their_groups_and_scale_when_asked(options, size):
    groups = [group(played(1, 1), played(0, 2)), group(played(None)), group(played(0, 1), played(1, 2))]
    rows = training_rows(groups, **options)
    assert [(row["group"], row["repeat"], row["turn"]) for row in rows] == [(0, 1, 0), (0, 2, 0), (2, 1, 0), (2, 2, 0)]
    assert [row["advantage"] for row in rows] == pytest.approx([size, -size, -size, size])


def test_only_a_reward_without_an_error_is_a_grade():
    suspect = Failure(FailureKind.MAX_TURNS, "", suspect=True)
    assert [one.graded for one in (played(0), played(None), played(-1, error=suspect))] == [True, False, False]


@pytest.mark.parametrize(("extra", "mode"), [({}, "hosted"), ({"done": True}, "step"), ({"tool_calls": 1}, "external")])
def test_a_bare_reply_shows_its_mode(extra, mode):
    assert Episode.from_json(OUTAGE | extra).mode == mode


def test_a_reward_needs_no_score_and_latency_is_the_servers():
    timed, bare = Episode.from_json({"reward": 0.5, "latency_ms": 7}), Episode.from_json({"reward": 0.5})
    assert (timed.reward, timed.latency_ms, bare.latency_ms) == (0.5, 7, 0)


@pytest.mark.parametrize(
    ("category", "code", "kind", "suspect"),
    [
        ("transport_error", "provider_auth", "provider_refused", False),
        ("refused_or_blocked", "provider_5xx", "environment_failure", False),
    ],
)
def test_a_providers_error_outweighs_the_category(category, code, kind, suspect):
    response = {"errors": [{"message": "no", "extensions": {"code": code}}]}
    error = Episode.from_json({"status": "error", "score": {"failure_category": category}, "response": response}).error
    assert (error.kind, error.suspect) == (kind, suspect)


def test_a_stored_outage_that_was_taken_for_a_pass_is_read_as_a_fault():
    raw = {"status": "error", "response": {"errors": [{"extensions": {"code": "provider_5xx"}}]}, **OUTAGE}
    episode = Episode.from_json(Episode(reward=0.9, passed=True, raw=raw).to_json())
    assert (episode.reward, episode.passed, episode.error.suspect) == (None, False, False)


def test_a_stored_suspect_keeps_its_reward_and_its_error():
    raw = {"score": {"failure_category": "transport_error"}}
    episode = Episode(reward=-1, error=Failure(FailureKind.TRANSPORT_ERROR, "", suspect=True), raw=raw)
    assert Episode.from_json(episode.to_json()) == episode


@pytest.mark.parametrize(
    ("parse", "reply", "cause"),
    [
        (Episode.from_json, {"reward": True}, "reward"),
        (Episode.from_json, {"reward": "1"}, "reward"),
        (Episode.from_json, json.loads('{"reward": 1e999}'), "reward"),
        (Episode.from_json, {"reward": 1, "status": 5}, "status"),
        (Episode.from_json, {"reward": 1, "trajectory": {"steps": [{"prompt": ["text"]}]}}, "prompt"),
        (StepState.from_json, {"observation": {"stage": 5}}, "stage"),
        (StepState.from_json, {"observation": {"messages": ["text"]}}, "messages"),
    ],
)
def test_a_value_of_the_wrong_type_is_refused_by_name(parse, reply, cause):
    with pytest.raises(ValueError, match=f"`{cause}` is"):
        parse(reply)


def test_a_state_without_a_prompt_has_an_empty_one():
    assert (StepState("id").messages, StepState("id").stage) == ([], "")


def test_token_counts_default_to_the_lengths_of_the_ids():
    completion = Completion("", completion_tokens=9, prompt_token_ids=[1, 2], token_ids=[3])
    assert (completion.prompt_tokens, completion.completion_tokens) == (2, 9)


@pytest.mark.parametrize(
    ("episode", "expected"),
    [
        (played(1, score={"tokens": {"llm_calls": 9, "prompt": 99, "completion": 99}}), (2, 10, 4)),
        (Episode(score={"tokens": {"llm_calls": 3, "prompt": 30, "completion": 6}, "actor_turns": 1}), (3, 30, 6)),
        (Episode(score={"tokens": {"prompt": "many"}, "actor_turns": 1}), (1, 0, 0)),
    ],
)
def test_metrics_take_our_own_counts_first_and_then_the_servers(episode, expected):
    [metrics] = group(episode).status.metrics
    assert (metrics["turns"], metrics["prompt_tokens"], metrics["completion_tokens"]) == expected


def test_a_groups_status_tells_of_retries_and_splits_the_time():
    retried = [Failure(FailureKind.SERVER_ERROR, "")] * 2
    status = group(played(1, retried=retried, latency_ms=750, policy_ms=500)).status
    assert status.message == "1 of 1 graded; retried: 2 server_error"
    assert [status.metrics[0][key] for key in ("policy_seconds", "environment_seconds", "retries")] == [0.5, 0.25, 2]


@pytest.mark.parametrize(
    ("answer", "programs", "reason"),
    [
        ("I will not.", ["final({})"], None),
        ("I will not.", ["final({})", " \n"], "empty_program"),
        ("The model did not emit a runnable action.", [], "empty_program"),
    ],
)
def test_an_empty_program_shows_in_the_programs_or_in_the_answer(answer, programs, reason):
    assert gamed(answer, programs) == reason


@pytest.mark.parametrize(
    ("stage", "completion", "problem"),
    [
        ("executor", '{"javascriptCode": "final()"}', None),
        ("responder", 'Status: answered\nAnswer: 8\nof them\nData: {"count": 8}', None),
        ("executor", "{}", 'it has no "javascriptCode" string'),
        ("executor", "final()", "it is prose or a bare program, not JSON"),
        ("executor", '```json\n{"javascriptCode": "final()"}\n```', "it is inside a code fence"),
        (
            "responder",
            '{"answer": "8", "status": "ok"}',
            "its status is not one of answered, needs_clarification, blocked, error",
        ),
    ],
)
def test_what_a_stage_cannot_parse_is_named(stage, completion, problem):
    assert parse_problem(stage, completion) == problem
