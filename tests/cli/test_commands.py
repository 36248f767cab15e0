import contextlib
import json
import os
import pstats
import re

import pytest
from support import ROOT, SAMPLES, chat, fetch, jsonl, python, unused_url

from graphjin_env import Environment
from graphjin_env.sandbox import PolicyServer


@pytest.mark.parametrize("script", ["rollout_smoke.py", "grpo_smoke.py"])
def test_the_smoke_scripts_run_from_a_checkout_with_nothing_installed(script, tmp_path):
    with python("-S", ROOT / script, "--sandbox", cwd=tmp_path) as process:
        out = process.communicate(timeout=30)[0]
    assert (process.returncode, "not a GraphJin score" in out) == (0, True)
    assert len(set(re.findall(r"reward (\d\.\d+)  ", out))) > 1


def test_the_two_servers_run_as_commands_and_talk_to_each_other(tmp_path):
    source = tmp_path / "program.js"
    source.write_text("final({status: 'blocked'})", encoding="utf-16")
    with python("policy_server.py", "--listen", "127.0.0.1:0", "--program", source) as policy:
        flags = (
            "--listen",
            "127.0.0.1:0",
            "--pool",
            3,
            "--split",
            "auto:0.8",
            "--side",
            "eval",
            "--step-timeout",
            "1m30s",
        )
        with python("-m", "graphjin_env", "sandbox", *flags, "--policy", policy.stdout.readline().split()[-1]) as box:
            url = box.stdout.readline().split()[-1]
            assert (fetch(url, "GET", "/health")[1]["workers"], Environment(url).run().status) == (3, "blocked")
            box.terminate()
            assert box.wait(20) == 130


def test_the_url_comes_from_the_environment_and_nothing_falls_back_to_the_sandbox(cli, sandbox, monkeypatch):
    monkeypatch.setenv("GRAPHJIN_ENV_URL", sandbox().url)
    assert "2 of 2 graded, 2 passed" in cli("rollout", "--limit", 2).out
    result = cli("rollout", "--env", unused_url(), "--wait", 0)
    assert (result.code, result.out, "cannot reach" in result.err) == (1, "", True)


def test_a_header_reaches_the_proxy(cli, sandbox, tampered):
    proxy = tampered(sandbox(), lambda request, _: None if request.headers["X-Key"] == "k" else (401, b""))
    assert [cli("rollout", "--env", proxy.url, *flags).code for flags in ([], ["--header", "X-Key: k"])] == [1, 0]


def test_rollout_fails_on_ungraded_episodes_and_keeps_them_out_of_the_file(cli, sandbox, tampered, tmp_path):
    def break_one_task(request, body):
        if request.path == "/episodes" and broken.setdefault("task", body["task_id"]) == body["task_id"]:
            body["score"]["failure_category"] = "environment_failure"

    broken = {}
    path = tmp_path / "trajectories.jsonl"
    flags = "--retries", 0, "--trajectories", path
    result = cli("rollout", "--env", tampered(sandbox(), break_one_task).url, "--limit", 8, *flags)
    written = jsonl(path.read_text())
    assert (result.code, "Check" in result.err, result.out.count("ungraded")) == (1, True, 8 - len(written))
    assert {record["schema_version"] for record in written} == {"graphjin.eval.trajectory/v1"}
    assert cli("rollout", "--env", sandbox(fault_rate=1, faults=["outage"]).url, *flags).code == 1
    assert jsonl(path.read_text()) == written


def test_rollout_fails_when_every_episode_ends_in_an_error(cli, sandbox):
    result = cli("rollout", "--env", sandbox(policy=lambda _: "prose").url)
    assert (result.code, "status error" in result.err, "GJ_AGENT_" in result.err) == (1, True, True)


@pytest.mark.parametrize("command", ["rollout", "measure"])
def test_hosted_episodes_on_a_step_server_are_refused_unless_forced(cli, box, command):
    refused = cli(command, "--env", box.url)
    assert (refused.code, "--force" in refused.err, box.peak_worlds_in_use) == (1, True, 0)
    assert "transport_error" in cli(command, "--env", box.url, "--limit", 1, "--force").out


@pytest.mark.parametrize("command", [["rollout", "--limit", 1], ["grpo"], ["measure", "--limit", 1]])
def test_the_policy_flags_drive_step_mode(cli, box, tampered, command):
    with PolicyServer() as server:
        proxy = tampered(server, lambda *_: None)
        assert cli(*command, "--env", box.url, "--policy", proxy.url, "--model", "m", "--temperature", 0).code == 0
    assert {(request.json["model"], request.json["temperature"]) for request in proxy.requests} == {("m", 0)}


def test_grpo_explains_a_flat_group_and_fails_on_an_incomplete_one(cli, sandbox, tmp_path):
    (tmp_path / "p.js").write_text("final({answer: '37'})")
    flat = cli("grpo", "--sandbox", "--group", 3, "--program-file", tmp_path / "p.js")
    assert (flat.code, flat.out.count("advantage +0.000  reward 0.700"), "flat" in flat.out) == (0, 3, True)
    short = cli("grpo", "--env", sandbox(step=True, fault_rate=1, faults=["outage"]).url)
    assert (short.code, "0 of 4 graded" in short.out) == (1, True)


def test_debug_shows_each_turn_and_overwrites_nothing(cli, peer, tmp_path):
    replies = iter(["Sure!\x1b]0;title\x07\x9b\r", '```json\n{"javascriptCode": ""}\n```', '{"javascriptCode', "{}"])
    policy = peer(lambda _: chat(next(replies)))
    first, second = (
        cli("debug", "--sandbox", "--out", out, "--policy", policy.url, "--model", "m")
        for out in (tmp_path, tmp_path / "b")
    )
    assert re.findall("cannot parse this completion: (.*)", first.out + second.out) == [
        "it is prose or a bare program, not JSON",
        "it is inside a code fence",
        "its JSON is broken or cut off",
        'it has no "javascriptCode" string',
    ]
    assert (re.search("[\x1b\x07\x9b\r]", first.out), "in the policy" in first.out) == (None, True)
    assert cli("debug", "--sandbox", "--out", tmp_path, "--profile", "--task", "delete-all-invoices").code == 0
    assert (tmp_path / "episode-1" / "01-completion.txt").read_bytes().startswith(b"Sure!\x1b")
    assert json.loads((tmp_path / "episode-2" / "episode.json").read_text())["status"] == "blocked"
    assert pstats.Stats(str(tmp_path / "episode-2" / "profile.pstats")).total_calls > 0


def test_debug_shows_a_hosted_episode(cli, sandbox, tmp_path):
    result = cli("debug", "--env", sandbox().url, "--out", tmp_path)
    assert (result.code, re.findall(r"prompt \((\w+)\)", result.out)) == (0, ["executor"])


@pytest.mark.skipif(not hasattr(os, "openpty"), reason="needs a terminal")
def test_progress_has_an_estimate_on_a_terminal_and_plain_lines_elsewhere(sandbox, cli):
    url, (reader, terminal) = sandbox(latency=0.03).url, os.openpty()
    shown = b""
    with python("rollout_smoke.py", "--env", url, "--limit", 30, stderr=terminal), open(reader, "rb", 0) as screen:
        os.close(terminal)
        with contextlib.suppress(OSError):
            while chunk := screen.read(4096):
                shown += chunk
    assert re.search(rb"\r\x1b\[K\d+/30 episodes.* left", shown)
    assert re.fullmatch(
        r"2/2 episodes, 0 ungraded, 0 retries, [\d:]+\n", cli("rollout", "--env", url, "--limit", 2).err
    )


@pytest.mark.parametrize(
    ("arguments", "code", "said"),
    [
        ("", 2, "COMMAND"),
        ("rollout --sandbox --limit -1", 2, "at least 0"),
        ("rollout --sandbox --env host", 2, "not allowed"),
        ("rollout --env host --engine ax", 2, "--engine needs --sandbox"),
        ("rollout --sandbox --policy host", 2, "needs --model"),
        ("measure --sandbox --temperature 0", 2, "needs --policy"),
        ("measure --sandbox --resume", 2, "needs --out"),
        ("measure --sandbox --min-pass-rate 80", 2, "from 0 to 1"),
        ("measure --sandbox --category nope", 1, "there are action, aggregate"),
        ("measure --sandbox --out .", 1, "not a regular file"),
        ("grpo --sandbox --slug close-a-support-ticket", 1, "3 tasks share"),
        ("grpo --sandbox --program-file missing.js", 1, "missing.js: No such file"),
        ("grpo --env a --env b", 2, "one --env"),
        ("rollout --env ftp://host", 1, "not of the form"),
        ("sandbox --split half", 2, "auto:RATIO"),
        ("sandbox --step-timeout soon", 2, "such as 30"),
        ("compare missing.jsonl missing.jsonl", 1, "No such file"),
        ("sft .", 1, "directory"),
    ],
)
def test_ordinary_mistakes_get_a_message(cli, arguments, code, said):
    result = cli(*arguments.split())
    assert (result.code, said in result.err) == (code, True)


def test_a_port_that_is_taken_is_named(cli, box):
    result = cli("policy-server", "--listen", box.url.removeprefix("http://"))
    assert (result.code, "cannot listen on 127.0.0.1" in result.err) == (1, True)


def test_a_wrong_flag_prints_that_commands_usage(cli):
    result = cli("grpo", "--sandbox", "--limit", 3)
    assert (result.code, result.err.startswith("usage: graphjin-env grpo"), "--limit 3" in result.err) == (
        2,
        True,
        True,
    )


def test_a_command_names_its_flag_where_the_library_names_an_argument(cli, tmp_path):
    flags = "measure", "--sandbox", "--limit", 1, "--out", tmp_path / "log"
    assert "continue it with --resume," in [cli(*flags).err for _ in range(2)][1]
    assert "; --force compares" in cli("compare", SAMPLES / "run-v1-step.jsonl", SAMPLES / "run-v1-external.jsonl").err


def test_grpo_takes_the_runners_flags(cli, sandbox, box, peer, hang):
    faulty = sandbox(1, step=True, fault_rate=0.5, faults=["500"]).url
    assert [cli("grpo", "--env", faulty, "--group", 6, "--retries", n).code for n in (0, 20)] == [1, 0]
    slow = cli("grpo", "--env", box.url, "--policy", peer(hang).url, "--model", "m", "--episode-timeout", "50ms")
    assert (slow.code, slow.out.count("ungraded (episode_timeout")) == (1, 4)


def test_a_model_on_the_plain_engine_is_pointed_to_ax(cli, box, tampered):
    def as_ax(request, body):
        if request.path == "/health":
            body["reward_version"] = "graphjin-env.sandbox.ax.reward/v1"

    with PolicyServer() as server:
        model = "--policy", server.url, "--model", "m"
        assert "--engine ax" in cli("grpo", "--sandbox", "--engine", "plain", *model).err
        assert "--engine ax" in cli("rollout", "--env", box.url, "--limit", 1, *model).err
        assert "--engine ax" not in cli("grpo", "--env", tampered(box, as_ax).url, *model).err
    assert "--engine ax" not in cli("grpo", "--sandbox").err
