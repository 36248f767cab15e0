"""Whatever is written can be read, wherever it is written, and only the same run continues it."""

import errno
import functools
import json
import math
import os
import random
from collections import Counter
from fractions import Fraction

import pytest
from support import SAMPLES, jsonl

from graphjin_env import Completion, GraphJinError, OpenAIPolicy, Runner, by_stage
from graphjin_env._core.storage.jsonl import encode_record, read_records
from graphjin_env._core.types import strict_json
from graphjin_env.evaluation import load_run, measure
from graphjin_env.sandbox import PolicyServer, Solver


@pytest.fixture
def once(box, tasks, log):
    """Measure one attempt at one task into the log."""

    def run(policy, **options):
        with Runner(box.url, policy) as runner:
            return measure(runner, tasks=tasks[:1], repeats=1, out=log, **options)

    return run


def strict(line):
    return json.loads(line, parse_constant=pytest.fail)


def described(**description):
    def policy(state):
        return Solver()(state)

    policy.describe = lambda: description
    return policy


def as_version_0_1_0_wrote_it(log, policy):
    plan, *episodes = jsonl(log.read_text())
    del plan["revision"], plan["provenance"]["servers"][0]["health"]["dataset"]["seed_manifest_hash"]
    plan["provenance"]["policy"] = policy
    log.write_text("\n".join(map(json.dumps, [plan, *episodes])))


@pytest.mark.parametrize("resume", [False, True])
def test_a_log_without_episodes_never_blocks(once, log, resume):
    with pytest.raises(ZeroDivisionError):
        once(lambda _: 1 / 0, label="broken")
    assert once(Solver(), label="mended", resume=resume).summary.graded == 1
    assert load_run(log).label == "mended"


def test_a_file_that_is_no_log_is_never_started_afresh(once, log):
    log.write_text('{"my": "notes"}\n')
    with pytest.raises(GraphJinError, match=r"already exists.*resume=True"):
        once(Solver())
    assert log.read_text() == '{"my": "notes"}\n'


def test_odd_values_give_a_log_that_is_json_and_resumes(once, log):
    def policy(state):
        return Completion(Solver()(state), token_ids=[1], logprobs=[-math.inf], reasoning="Count them.")

    policy.describe = lambda: {"top": math.inf, "share": Fraction(1, 3), "bias": {(1, 2): math.nan}}
    once(policy, label=100)
    assert len([strict(line) for line in log.read_text().splitlines()]) == 2
    [episode] = once(policy, label=100, resume=True).episodes()
    assert (load_run(log).label, episode.turns[0].completion.reasoning) == ("100", "Count them.")


def test_a_stored_label_that_is_a_number_opens(log):
    log.write_text((SAMPLES / "run-v1-step.jsonl").read_text().replace('"label": "step"', '"label": 100'))
    assert load_run(log).label == "100"


def test_an_episode_over_the_size_limit_is_read_back_whole(once, log, monkeypatch):
    thought = "x" * 2**22
    monkeypatch.setattr(strict_json, "MAX_BYTES", 2**20)
    once(lambda state: Completion(Solver()(state), reasoning=thought))
    [episode] = load_run(log).episodes()
    assert episode.turns[0].completion.reasoning == thought


def test_any_record_is_written_as_json_that_can_be_read(log):
    rng = random.Random(1)

    def value(depth):
        if not depth:
            return rng.choice([math.nan, -math.inf, 1.5, None, "\ud800\n\u2028", b"\xff", {1}, 10**30])
        inner = value(depth - 1)
        return rng.choice([[inner], {"key": inner}, {None: inner}])

    records = [{"n": n, "value": value(rng.choice([0, 1, 5, 199, 200, 300]))} for n in range(200)]
    log.write_bytes(b"".join(map(encode_record, records)))
    assert [record for _, record in read_records(log)] == [strict(line) for line in log.read_text().splitlines()]
    assert [record["n"] for _, record in read_records(log)] == list(range(200))


def refusing(code):
    def refuse(*_, **__):
        raise OSError(code, os.strerror(code))

    return refuse


def test_every_command_writes_to_new_folders_on_a_mount_without_chmod_or_fsync(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "chmod", refusing(errno.EPERM))
    monkeypatch.setattr(os, "fsync", refusing(errno.EINVAL))
    log = tmp_path / "a" / "b" / "log"
    for command in [
        ["measure", "--sandbox", "--limit", 2, "--resume", "--out", log],
        ["report", log, "--out", tmp_path / "c" / "d" / "page"],
        ["sft", log, "--out", tmp_path / "e" / "f" / "records"],
        ["rollout", "--sandbox", "--limit", 1, "--trajectories", tmp_path / "g" / "h" / "episodes"],
    ]:
        assert [cli(*command).code for _ in ("new", "existing")] == [0, 0]
        assert command[-1].stat().st_size


def test_a_disk_that_fails_at_fsync_is_an_error(once, monkeypatch):
    monkeypatch.setattr(os, "fsync", refusing(errno.EIO))
    with pytest.raises(GraphJinError, match="cannot write to"):
        once(Solver())


@pytest.mark.parametrize("wrap", [lambda policy: policy, lambda policy: by_stage(Solver(), executor=policy)])
def test_the_models_server_may_move_but_the_model_may_not_change(once, wrap):
    with PolicyServer() as first, PolicyServer() as second:
        once(wrap(OpenAIPolicy(first.url, "m")))
        assert once(wrap(OpenAIPolicy(second.url, "m")), resume=True).summary.graded == 1
        with pytest.raises(GraphJinError, match="model"):
            once(wrap(OpenAIPolicy(second.url, "another")), resume=True)


def test_a_setting_that_the_log_lacks_is_a_difference(once):
    once(described(name="p"))
    with pytest.raises(GraphJinError, match=r"chat_template_kwargs.enable_thinking"):
        once(described(name="p", chat_template_kwargs={"enable_thinking": False}), resume=True)


def test_an_old_log_resumes_without_what_it_could_not_record(once, log):
    once(Solver())
    as_version_0_1_0_wrote_it(log, {"name": "p", "options": {"top_p": 1}})
    policy = described(name="p", options={"top_p": 1}, chat_template_kwargs={"enable_thinking": False})
    assert once(policy, resume=True).summary.graded == 1
    for other in described(name="q", options={"top_p": 1}), described(name="p", options={"top_p": 1, "top_k": 5}):
        with pytest.raises(GraphJinError, match="cannot resume"):
            once(other, resume=True)


def test_an_old_log_of_a_partial_resumes(once, log):
    policy = functools.partial(lambda state, rate: Solver(rate)(state), rate=0)
    once(policy)
    as_version_0_1_0_wrote_it(log, {"name": "partial"})
    assert once(policy, resume=True).summary.graded == 1


def test_the_stored_log_of_revision_2_opens_whole():
    path = SAMPLES / "run-v1-revision-2.jsonl"
    [episode], (_, stored) = load_run(path).episodes(), jsonl(path.read_text())
    assert (episode.passed, episode.turns[0].completion.reasoning) == (True, "Count them.")
    assert episode.to_json()["turns"] == stored["turns"]


@pytest.fixture
def writes_first(sandbox, tampered):
    """A server that lists its tasks by kind, with those that write first, as the public suite does."""

    def reorder(request, body):
        if request.path == "/tasks":
            body["tasks"].sort(key=lambda task: (not task["writes"], task["category"] != "refusal", task["category"]))

    return lambda **options: tampered(sandbox(**options), reorder).url


def test_a_limit_takes_the_same_sample_of_every_category(cli, writes_first, tasks, tmp_path):
    url, chosen = writes_first(), []
    for name in "ab":
        cli("measure", "--env", url, "--limit", 10, "--repeats", 1, "--out", tmp_path / name)
        chosen.append(jsonl((tmp_path / name).read_text())[0]["tasks"])
    counts = Counter(task["category"] for task in chosen[0])
    assert (chosen[0], counts.total(), set(counts)) == (chosen[1], 10, {task.category for task in tasks})
    assert max(counts.values()) - min(counts.values()) <= 1
    rolled_out = cli("rollout", "--env", url, "--limit", 10).out.splitlines()[:10]
    assert [line.split()[0] for line in rolled_out] == [task["slug"] for task in chosen[0]]


def test_the_default_task_is_a_plain_question(cli, writes_first):
    assert cli("grpo", "--env", writes_first(step=True)).out.startswith("task how-many-accounts-are-there")


def test_a_log_of_the_first_tasks_resumes_with_its_own(cli, sandbox, tasks, log):
    url = sandbox().url
    measure(Runner(url), tasks=tasks[:4], repeats=1, out=log)
    log.write_text("".join(log.read_text().splitlines(keepends=True)[:2]))
    flags = "measure", "--env", url, "--repeats", 1, "--out", log, "--resume"
    assert [cli(*flags, "--limit", limit).code for limit in (3, 4)] == [1, 0]
    assert {episode.task_id for episode in load_run(log).episodes()} == {task.task_id for task in tasks[:4]}


def test_another_partial_cannot_continue_a_log(once):
    def policy(state, rate):
        return Solver(rate)(state)

    once(functools.partial(policy, rate=0))
    assert once(functools.partial(policy, rate=0), resume=True).summary.graded == 1
    with pytest.raises(GraphJinError, match="cannot resume"):
        once(functools.partial(policy, rate=1), resume=True)
