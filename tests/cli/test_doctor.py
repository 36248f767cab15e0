import itertools
import json

import pytest
from support import eventually, forward, unused_url

from graphjin_env import StepEnvironment
from graphjin_env.cli._doctor import FINDINGS

HELD_OUT = {"split": "auto:0.8", "side": "eval"}


@pytest.fixture
def doctor(cli):
    """The exit code, and the codes of the findings. Each must come with a remedy."""

    def run(server, *flags):
        result = cli("doctor", "--env", getattr(server, "url", server), "--wait", 0, "--json", *flags)
        findings = json.loads(result.out)["findings"]
        assert all(finding["remedy"] and finding["message"] for finding in findings)
        return result.code, {finding["code"] for finding in findings}

    return run


def test_a_step_server_is_healthy(sandbox, cli, doctor):
    box = sandbox(step=True, external=True, **HELD_OUT)
    assert (doctor(box), box.worlds_in_use) == ((0, {"hosted_on_step"}), 0)
    out = cli("doctor", "--env", box.url).out
    assert all(text in out for text in ("2 worlds", "24 tasks", "eval side", "step      graded", "external  graded"))


def test_a_hosted_only_server_is_healthy(sandbox, doctor):
    assert doctor(sandbox()) == (0, {"step_off", "external_off", "nothing_held_out"})


@pytest.mark.parametrize(("step", "expected"), [(True, "hosted_on_step"), (False, "step_off")])
def test_an_older_servers_modes_are_found_by_trying(sandbox, tampered, doctor, step, expected):
    older = tampered(sandbox(step=step), lambda _, body: body.pop("capabilities", None) and None)
    assert doctor(older) == (0, {expected, "external_off", "nothing_held_out"})


def test_no_server_and_the_wrong_server(peer, doctor):
    assert doctor(unused_url()) == (1, {"server_down"})
    assert doctor(peer(lambda _: (200, b"<html>"))) == doctor(peer(lambda _: {})) == (1, {"not_an_environment"})


def test_a_hosted_server_without_a_working_policy(sandbox, peer, doctor):
    off = {"step_off", "external_off"}
    assert doctor(sandbox(policy=peer(lambda _: (401, {})).url, **HELD_OUT)) == (1, {"no_policy", *off})
    assert doctor(sandbox(policy=unused_url(), **HELD_OUT)) == (1, {"policy_unreachable", *off})


@pytest.mark.parametrize(
    ("path", "change", "code", "finding"),
    [
        ("/health", lambda body: body["capabilities"].update(catalog_match=False), 0, "catalog_mismatch"),
        ("/health", lambda body: body.update(reward_version="graphjin.eval.reward/v8"), 0, "unknown_reward_version"),
        ("/tasks", lambda body: body.update(tasks=None), 1, "no_tasks"),
        ("/step", lambda body: body.update(reward=7), 0, "unexpected_reply"),
        ("/step", lambda body: body.get("observation", {}).update(stage="planner"), 0, "unexpected_reply"),
        ("/step", lambda _: (500, {"error": "scoring_failed"}), 1, "episode_failed"),
    ],
)
def test_findings_in_the_replies(sandbox, tampered, doctor, path, change, code, finding):
    box = sandbox(step=True, **HELD_OUT)
    exit_code, found = doctor(tampered(box, lambda request, body: change(body) if request.path == path else None))
    assert (exit_code, found - {"hosted_on_step", "external_off"}, box.worlds_in_use) == (code, {finding}, 0)


def test_a_busy_pool(sandbox, tasks, doctor):
    box = sandbox(1, step=True, external=True)
    steps = StepEnvironment(box.url)
    held = steps.reset(tasks[0])
    assert doctor(box, "--timeout", 0.3) == (1, {"busy_pool", "hosted_on_step", "nothing_held_out"})
    steps.abandon(held.episode_id)
    eventually(lambda: box.worlds_in_use == 0)


def test_an_episode_that_does_not_end(sandbox, doctor):
    box = sandbox(step=True, latency=1000, **HELD_OUT)
    assert doctor(box, "--timeout", 0.3) == (1, {"episode_timeout", "hosted_on_step", "external_off"})
    eventually(lambda: box.worlds_in_use == 0)


@pytest.mark.parametrize("pools", [(2, 2), (2, 2, 2), (2, 3)])
def test_replicas_behind_one_address(sandbox, peer, doctor, pools):
    boxes = [sandbox(pool, step=True, external=True, **HELD_OUT) for pool in pools]
    turn = itertools.cycle(boxes)
    assert doctor(peer(lambda request: forward(request, next(turn).url))) == (1, {"replicas", "hosted_on_step"})
    assert sum(box.worlds_in_use for box in boxes) == 0


def test_every_finding_is_provoked_here():
    with open(__file__, encoding="utf-8") as file:
        source = file.read()
    assert [code for code in FINDINGS if f'"{code}"' not in source] == []


def test_a_clock_that_is_not_frozen_is_a_warning(sandbox, tampered, doctor):
    running = tampered(sandbox(step=True), lambda _, body: body.get("capabilities", {}).pop("freeze_time", 0) and None)
    _, findings = doctor(running)
    assert "clock_not_frozen" in findings
