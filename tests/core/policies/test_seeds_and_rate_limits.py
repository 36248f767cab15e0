"""Seeds, rate limits, what a log records of a policy, and the commands' policy flags."""

import functools
import itertools
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import ROOT, chat, eventually, program, python, unused_url

from graphjin_env import OpenAIPolicy, PolicyError, RunAborted, Runner, StepState
from graphjin_env._core.policies import chat_endpoint
from graphjin_env._core.policies.policy import describe
from graphjin_env.cli._policy_doctor import POLICY_FINDINGS
from graphjin_env.sandbox import PolicyServer

STATE = StepState("step-1", observation={"messages": [{"role": "user", "content": "hi"}]})
LIMITED = 429, {"error": {"message": "Rate limit reached"}}


@pytest.fixture
def quick_gate(monkeypatch):
    monkeypatch.setattr(chat_endpoint, "_MIN_GAP_SECONDS", 0.002)
    monkeypatch.setattr(chat_endpoint, "_MAX_GAP_SECONDS", 0.02)


def test_seeded_attempts_differ_and_a_rerun_repeats_them(box, tasks, peer):
    server = peer(lambda request: chat(str(request.json["seed"])))

    def seeds(policy):
        groups = Runner(box.url, policy).run(tasks[:2], 4)
        return [turn.completion.text for group in groups for episode in group for turn in episode.turns]

    policy = OpenAIPolicy(server.url, "m", seed=42)
    first, next_epoch, other = seeds(policy), seeds(policy), seeds(OpenAIPolicy(server.url, "m", seed=0))
    assert len({*first, *next_epoch, *other}) == 3 * len(first) >= 24
    assert seeds(OpenAIPolicy(server.url, "m", seed=42)) == first
    assert all(0 <= int(seed) < 2**31 for seed in first)
    assert OpenAIPolicy(server.url, "m", seed=-1)(STATE).text == "-1"


@pytest.mark.usefixtures("quick_gate")
@pytest.mark.parametrize("refusal", [LIMITED, (402, {}, {"Retry-After": "0"}), {"error": {"code": 429}}])
def test_a_rate_limit_uses_up_no_retries(box, tasks, peer, refusal):
    server = peer(lambda _: refusal if len(server.requests) <= 25 else chat("ok"))
    [group] = Runner(box.url, OpenAIPolicy(server.url, "m", retries=1), retries=0).run(tasks[:1], 4)
    assert [episode.graded for episode in group] == [True] * 4


def test_one_refusal_holds_back_every_thread_for_retry_after_ms(peer, caplog):
    caplog.set_level("INFO")
    times, headers = [], {"retry-after-ms": "300", "Retry-After": "59"}
    server = peer(lambda _: times.append(time.monotonic()) or (chat("ok") if times[1:] else (429, {}, headers)))
    policy = OpenAIPolicy(server.url, "m")
    with ThreadPoolExecutor(4) as pool:
        calls = [pool.submit(policy, STATE)]
        eventually(lambda: caplog.messages)
        calls += [pool.submit(policy, STATE) for _ in range(3)]
        assert [call.result(20).text for call in calls] == ["ok"] * 4
    assert min(times[1:]) - times[0] >= 0.3


def test_a_limit_that_never_lifts_stops_the_run_and_is_not_hammered(box, tasks, peer, monkeypatch):
    monkeypatch.setattr(chat_endpoint, "PATIENCE_SECONDS", 0.5)
    server = peer(lambda _: LIMITED)
    with pytest.raises(RunAborted, match=r"rate limit did not lift.*Rate limit reached"):
        Runner(box.url, OpenAIPolicy(server.url, "m")).run(tasks, 4)
    assert len(server.requests) <= 8  # One for each world, and then one for all after each doubling pause.


@pytest.mark.usefixtures("quick_gate")
def test_a_request_that_starves_while_others_pass_is_only_a_fault(peer, monkeypatch):
    monkeypatch.setattr(chat_endpoint, "PATIENCE_SECONDS", 1)
    server = peer(lambda request: LIMITED if request.json["messages"] else chat("ok"))
    policy = OpenAIPolicy(server.url, "m")
    with ThreadPoolExecutor(1) as pool:
        starving = pool.submit(policy, STATE)
        eventually(lambda: server.requests)
        policy(StepState("step-2"))
        assert starving.exception().kind == "policy_unavailable"


def test_a_few_rate_limits_do_not_hide_an_endpoint_that_only_fails(box, tasks, peer, monkeypatch):
    monkeypatch.setattr(chat_endpoint, "backoff", lambda _: 0)
    monkeypatch.setattr(chat_endpoint, "PATIENCE_SECONDS", 2)
    count = itertools.count()
    server = peer(lambda _: LIMITED if next(count) % 5 == 0 else (500, {"error": "the GPU fell off the bus"}))
    with pytest.raises(RunAborted, match=r"500.*fell off the bus") as raised:
        Runner(box.url, OpenAIPolicy(server.url, "m")).run(tasks, 4)
    assert raised.value.kind == "policy_unavailable"


def test_faults_between_rate_limits_do_not_slow_requests_down(peer, monkeypatch):
    waits, count = [], itertools.count()
    monkeypatch.setattr(chat_endpoint, "backoff", lambda _: 0)
    monkeypatch.setattr(chat_endpoint, "sleep", lambda seconds: waits.append(seconds) or time.sleep(seconds))
    monkeypatch.setattr(chat_endpoint, "PATIENCE_SECONDS", 2)
    server = peer(lambda _: (500, {}) if next(count) % 2 else LIMITED)
    with pytest.raises(PolicyError, match="500"):
        OpenAIPolicy(server.url, "m", retries=8)(STATE)
    assert max(waits, default=0) < 2 * chat_endpoint._MIN_GAP_SECONDS


def test_a_request_that_gives_up_after_a_fault_and_a_rate_limit_quotes_the_fault(peer, monkeypatch):
    monkeypatch.setattr(chat_endpoint, "backoff", lambda _: 0)
    monkeypatch.setattr(chat_endpoint, "PATIENCE_SECONDS", 2)
    replies = [LIMITED, (500, {}), (429, {}, {"Retry-After": "59"})]
    with pytest.raises(PolicyError, match="with 500") as raised:
        OpenAIPolicy(peer(lambda _: replies.pop(0)).url, "m")(STATE)
    assert raised.value.kind == "policy_unavailable"


def test_no_retries_means_no_waiting(peer):
    server = peer(lambda _: LIMITED)
    with pytest.raises(PolicyError) as raised:
        OpenAIPolicy(server.url, "m", retries=0)(STATE)
    assert (raised.value.kind, len(server.requests)) == ("policy_unavailable", 1)


def test_a_timeout_at_the_gate_is_a_fault(box, tasks, peer):
    policy = OpenAIPolicy(peer(lambda _: (429, {}, {"Retry-After": "59"})).url, "m")
    [group] = Runner(box.url, policy, episode_timeout=2, suspect_reward=-1, retries=0).run(tasks[:1], 4)
    assert [(e.reward, "rate limit" in e.error.message) for e in group] == [(None, True)] * 4


def test_time_lost_to_a_rate_limit_excuses_a_timeout_in_a_later_turn(box, tasks, peer, hang):
    server = peer(lambda _: chat("ok") if server.requests[1:] else (429, {}, {"Retry-After": "1.2"}))
    remote = OpenAIPolicy(server.url, "m")
    runner = Runner(box.url, lambda state: [remote(state), remote(state), hang(state)], episode_timeout=1.6, retries=0)
    [[episode]] = runner.run(tasks[:1])
    assert (episode.error.kind, "rate limit" in episode.error.message) == ("policy_unavailable", True)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_policy_that_is_waiting_can_be_pickled_and_forked(peer):
    server = peer(lambda _: chat("ok") if server.requests[1:] else (429, {}, {"Retry-After": "59"}))
    code = f"""
import logging, os, pickle, threading
from graphjin_env import OpenAIPolicy, StepState
policy, refused = OpenAIPolicy({server.url!r}, "m", seed=1), threading.Event()
logger = logging.getLogger("graphjin_env._core.policies.chat_endpoint")
logger.setLevel("INFO")
logger.addFilter(lambda _: refused.set())
threading.Thread(target=policy, args=[StepState("a")], daemon=True).start()
refused.wait()
print(pickle.loads(pickle.dumps(policy))(StepState("b")).text, flush=True)
if os.fork() == 0:
    print(policy(StepState("c")).text, flush=True)
    os._exit(0)
os.wait()
"""
    with python("-c", code) as process:
        assert process.communicate(timeout=30)[0] == "ok\nok\n"


@pytest.mark.parametrize(
    "option", [{"temperature": float("nan")}, {"stop": {"a"}}, {"extra_body": {"stream": True}}, {"n": 2}]
)
def test_an_option_that_cannot_be_sent_is_refused_at_once(option):
    with pytest.raises(ValueError, match=r"temperature|stop|stream"):
        OpenAIPolicy(unused_url(), "m", **option)


def test_partials_are_told_apart_without_showing_their_arguments():
    def one(*_, **__): ...
    def other(*_, **__): ...

    cycle = []
    cycle.append(cycle)
    arguments = [1, "1", 1.5, "sk-secret", None, [1], [2], {"a": 1}, {"a": 2}, cycle, one, other]
    arguments += [OpenAIPolicy(unused_url(), model) for model in "ab"]
    partials = [functools.partial(one, x=value) for value in arguments]
    partials += [functools.partial(one, 1), functools.partial(other, 1), functools.partial(one, y=1)]
    described = [json.dumps(describe(policy)) for policy in partials]
    assert len(set(described)) == len(partials)
    assert "sk-secret" not in "".join(described)
    assert describe(functools.partial(one, api_key="old")) == describe(functools.partial(one, api_key="new"))


def test_a_partial_is_described_alike_in_every_process():
    code = """
import functools
from graphjin_env._core.policies.policy import describe
print(describe(functools.partial(print, object(), lambda: 0, set("abcdefgh"), {object(): 1})))
"""
    outputs = set()
    for seed in "12":
        with python("-c", code, env=os.environ | {"PYTHONHASHSEED": seed}) as process:
            outputs.add(process.communicate(timeout=30)[0])
    assert ["fingerprint" in output for output in outputs] == [True]


def test_the_flags_reach_the_request(cli, peer):
    server = peer(lambda _: chat(program('final({status: "answered", answer: "8"})')))
    flags = "--top-p", 0.9, "--seed", 0, "--max-completion-tokens", 64, "--extra-body", '{"top_k": 5, "timeout": 1}'
    assert cli("rollout", "--sandbox", "--policy", server.url, "--model", "m", *flags).code == 0
    sent = server.requests[0].json
    assert sent.items() >= {"top_p": 0.9, "max_completion_tokens": 64, "top_k": 5, "timeout": 1}.items()
    assert ("max_tokens" in sent, type(sent["seed"])) == (False, int)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--extra-body", "[1]"], "a JSON object"),
        (["--extra-body", "{"], "a JSON object"),
        (["--top-p", 2], "from 0 to 1"),
        (["--seed", 1, "--extra-body", '{"seed": 2}'], "both set seed"),
        (["--max-tokens", 1, "--max-completion-tokens", 1], "not allowed with"),
    ],
)
def test_bad_policy_flags_are_refused(cli, flags, words):
    result = cli("rollout", "--sandbox", "--policy", unused_url(), "--model", "m", *flags)
    assert (result.code, words in result.err) == (2, True)


def good_endpoint(request, context=10**6):
    count = min(context, sum(len(message["content"].split()) for message in request["messages"]))
    text = program("final()") if "response_format" in request else "yes"
    likeliest = [{"logprob": -place / request.get("temperature", 1)} for place in range(request.get("top_logprobs", 0))]
    ids = {
        "prompt_token_ids": [1] * count,
        "token_ids": [2],
        "logprobs": {"content": [{"logprob": -1, "top_logprobs": likeliest}]},
        "weight_versions": [{"version": "0", "start": 0, "end": 1}] if request.get("return_weight_versions") else None,
    }
    reply = chat(text, **(ids if request.get("return_token_ids") else {}))
    return reply | {"usage": {"prompt_tokens": count, "completion_tokens": 1}}


def when(key, reply):
    return lambda request: reply if key in request else good_endpoint(request)


ENDPOINTS = {
    None: good_endpoint,
    "no_completion": lambda _: (401, {}),
    "context_too_small": lambda request: (413, {}) if len(str(request)) > 9000 else good_endpoint(request),
    "prompt_dropped": functools.partial(good_endpoint, context=4096),
    "prompt_uncounted": lambda request: good_endpoint(request) | {"usage": None},
    "schema_refused": when("response_format", (400, {})),
    "schema_ignored": when("response_format", chat("yes")),
    "schema_cut_off": when("response_format", chat("<think>hm", finish_reason="length")),
    "no_token_ids": when("return_token_ids", (400, {})),
    "no_weight_versions": lambda request: good_endpoint(request | {"return_weight_versions": False}),
    "raw_logprobs": lambda request: good_endpoint(request | {"temperature": 1}),
}


@pytest.mark.parametrize("code", [None, *POLICY_FINDINGS])
def test_doctor_finds_what_is_wrong_with_an_endpoint(cli, peer, code):
    server = peer(lambda request: ENDPOINTS[code](request.json))
    result = cli("doctor", "--sandbox", "--policy", server.url, "--model", "m", "--json")
    found = json.loads(result.out)
    assert [finding["code"] for finding in found["policy"]["findings"]] == [code] * bool(code)
    usable = not code or POLICY_FINDINGS[code][0] != "problem"
    assert (result.code, found["ok"], found["policy"]["ok"]) == (0 if usable else 1, usable, usable)
    assert not code or f"`{code}`" in (ROOT / "docs/reference/commands.md").read_text("utf-8")


def test_doctor_checks_the_endpoint_even_when_the_server_is_down(cli):
    with PolicyServer() as server:
        result = cli("doctor", "--env", unused_url(), "--wait", 0, "--policy", server.url, "--model", "m")
    assert (result.code, "schema    followed" in result.out, "can be a policy" in result.out) == (1, True, True)
