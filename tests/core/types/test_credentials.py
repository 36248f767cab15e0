"""A credential goes only where it belongs, and is stored and printed nowhere."""

import json
import random
import string

import pytest
from support import chat

from graphjin_env import OpenAIPolicy, PolicyError, Runner, StepState
from graphjin_env._core.types.credentials import secrets_in, without_secrets
from graphjin_env.evaluation import measure
from graphjin_env.sandbox import Solver
from graphjin_env.training import Collector, load_weights

SECRET = "hunter2hunter2"
STATE = StepState("step-1", observation={"messages": []})
HIDING_PLACES = [
    {"api_key": SECRET},
    {"provider": {"byok": [{"apiKey": SECRET}]}},
    {"aws_secret_access_key": SECRET},
    {"vertex_credentials": {"private": SECRET}},
    {"metadata": {"headers": {"X-Custom": SECRET}}},
    {"auth_token": SECRET},
    {"api_base": f"https://user:{SECRET}@host/v1"},
    {"api_base": f"https://host/v1?version=1&api-key={SECRET}"},
    {"user": f"sk-{SECRET}"},
    {"note": f"Bearer {SECRET}"},
]


@pytest.mark.parametrize("body", HIDING_PLACES, ids=json.dumps)
def test_a_secret_in_an_option_is_sent_and_never_stored_even_if_the_endpoint_echoes_it(
    box, tasks, peer, tmp_path, caplog, body
):
    endpoint = peer(lambda r: (400, {"error": {"message": f"the prompt is too long: {[*secrets_in(r.json)]}"}}))
    runner = Runner(box.url, OpenAIPolicy(endpoint.url, "m", extra_body=body))
    run = measure(runner, tasks=tasks[:1], repeats=1, out=tmp_path / "run")
    with Collector(runner, tasks[:1], n=1, groups=1, log=tmp_path / "train") as collector:
        next(collector)
    assert body.items() <= endpoint.requests[0].json.items()
    stored = [path.read_text() for path in tmp_path.iterdir()]
    assert SECRET not in str([stored, run.summary.to_json(), caplog.text])


def test_settings_that_only_sound_like_secrets_are_kept():
    settings = {
        "max_tokens": 5,
        "stop_token_ids": [2],
        "chat_template_kwargs": {"eos_token": "</s>", "enable_thinking": False},
        "prompt_cache_key": "run",
        "model": "xai-org/pplx-70b-online",
        "system": "Basic understanding of task-specific tables, at https://host:8000/v1?version=2",
    }
    assert without_secrets(settings) == settings


@pytest.mark.parametrize("seed", range(20))
def test_a_secret_is_hidden_at_any_depth(seed):
    rng = random.Random(seed)
    value = rng.choice(HIDING_PLACES)
    for _ in range(rng.randrange(8)):
        value = rng.choice([[1, value], (value,), {rng.choice(string.ascii_letters): value}])
    assert SECRET not in str(without_secrets(value))
    assert SECRET in str(list(secrets_in(value)))


def test_a_policys_own_description_is_cleaned_too(box):
    policy = Solver()
    policy.describe = lambda: {"api_key": SECRET}
    assert SECRET not in str(Runner(box.url, policy).provenance)


def test_a_new_key_resumes_the_same_log(box, tasks, peer, tmp_path):
    url = peer(lambda _: chat("prose")).url
    for repeats, key in enumerate(["old key", "new key"], 1):
        runner = Runner(box.url, OpenAIPolicy(url, "m", extra_body={"api_key": key}))
        run = measure(runner, tasks=tasks[:1], repeats=repeats, out=tmp_path / "run", resume=True)
    assert run.summary.graded == 2


@pytest.fixture
def elsewhere(peer, monkeypatch):
    """A proxy that stands for every host but this one. It answers 401, and keeps the requests."""
    proxy = peer(lambda _: (401, {}))
    monkeypatch.setenv("http_proxy", proxy.url)
    monkeypatch.setenv("OPENAI_API_KEY", SECRET)
    return proxy


@pytest.mark.parametrize(
    ("url", "base_url", "options", "sent"),
    [
        ("http://other.test", "", {}, None),
        ("http://api.openai.com", "", {}, None),
        ("http://other.test", "https://other.test/v1", {}, None),
        ("http://u:p@other.test", "http://other.test/v1", {}, "Basic dTpw"),
        ("http://other.test", "http://other.test/v1", {}, f"Bearer {SECRET}"),
        ("http://other.test", "", {"api_key_env": "OPENAI_API_KEY"}, f"Bearer {SECRET}"),
    ],
)
def test_openais_key_goes_only_where_the_user_has_said(elsewhere, monkeypatch, url, base_url, options, sent):
    monkeypatch.setenv("OPENAI_BASE_URL", base_url)
    with pytest.raises(PolicyError, match="api_key_env"):
        OpenAIPolicy(url, "m", **options)(STATE)
    assert elsewhere.requests[0].headers["authorization"] == sent


@pytest.mark.parametrize(
    ("host", "is_sent"), [("api.openai.com", True), ("eu.api.openai.com", True), ("api.openai.com.other.test", False)]
)
def test_it_goes_to_openai(monkeypatch, host, is_sent):
    monkeypatch.setenv("OPENAI_API_KEY", SECRET)
    assert ("authorization" in OpenAIPolicy(f"https://{host}", "m")._transport.address.headers) is is_sent


def test_the_commands_keep_it_too(elsewhere, cli):
    result = cli("measure", "--sandbox", "--limit", 1, "--policy", "http://other.test", "--model", "m")
    assert "--api-key-env" in result.out + result.err
    assert elsewhere.requests[0].headers["authorization"] is None


def test_so_does_a_load_into_workers_behind_a_local_router(elsewhere, peer):
    with pytest.raises(PolicyError):
        load_weights(OpenAIPolicy(peer(lambda _: {}).url, "m"), "/w", 1, servers=["http://other.test"])
    assert elsewhere.requests[0].headers["authorization"] is None
