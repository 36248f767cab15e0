"""What real inference servers send, and whose doing each reply is."""

import contextlib
import json
import math
import random

import pytest
from support import chat, forward, program, tool_calls

from graphjin_env import Completion, OpenAIPolicy, PolicyError, Runner, StepState, batched, chat_agent, run_episode
from graphjin_env._core.policies.policy import as_completion
from graphjin_env.sandbox import PolicyServer, Solver

solve = Solver()
STATE = StepState("step-1", observation={"messages": [{"role": "user", "content": "hi"}]})
COUNT = '{"query": "query { accounts { count_id } }"}'
FAULT, OVERFLOW, SETUP = "policy_unavailable", "context_overflow", "policy_refused"


def error(status, message, **fields):
    return status, {"error": {"message": message, **fields}}


def flat(message):
    return 400, {"object": "error", "message": message, "type": "BadRequestError", "code": 400}


def usage(prompt, completion):
    return {"usage": {"prompt_tokens": prompt, "completion_tokens": completion}}


def entries(*logprobs, ids=False):
    return {"content": [{"logprob": value} | ({"id": n} if ids else {}) for n, value in enumerate(logprobs)]}


@pytest.fixture
def answer(peer):
    return lambda reply, **options: OpenAIPolicy(peer(lambda _: reply).url, "m", **options)


GEMINI = "The input token count (9000) exceeds the maximum number of tokens allowed (8192)."
REPLIES = [
    *[
        (chat('{"javascriptCode": "fin', finish_reason=reason), FAULT)
        for reason in ("abort", "error", "server_interrupted", "insufficient_system_resource", "aborted", "brand_new")
    ],
    (chat("x", matched_stop="NaN happened"), FAULT),
    ({"error": {"code": 502, "message": "Provider returned error"}}, FAULT),
    ({"error": {"code": 401, "message": "No auth credentials found"}}, SETUP),
    ({"error": "the backend went away"}, FAULT),
    (chat("half", error={"code": 402, "message": "Insufficient credits"}), SETUP),
    (chat("half", error={"code": 400, "message": "Provider error", "metadata": {"raw": GEMINI}}), OVERFLOW),
    (chat("", finish_reason="content_filter"), "content_filter"),
    ({"choices": [{"finish_reason": "content_filter"}]}, "content_filter"),
    (error(400, "The response was filtered", code="content_filter"), "content_filter"),
    (chat("aaaa", finish_reason=None) | usage(0, 0), "unfinished_completion"),
    (chat("cut", finish_reason="length") | usage(4000, 96), OVERFLOW),
    (error(400, "This model's maximum context length is 4096 tokens. However, you requested 9000"), OVERFLOW),
    (flat("Input length (9000 tokens) exceeds the maximum allowed length (8186 tokens)."), OVERFLOW),
    (flat("The request exceeds the KV memory budget"), OVERFLOW),
    (error(400, "request (9000 tokens) is too big", type="exceed_context_size_error"), OVERFLOW),
    (error(500, "request (9000 tokens) is too big", type="exceed_context_size_error"), OVERFLOW),
    (error(500, "Context size has been exceeded.", type="server_error"), FAULT),
    (error(500, "failed to allocate a buffer for this context size"), FAULT),
    ((422, {"error": "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 4096."}), OVERFLOW),
    ((422, {"error": "Input validation error: `inputs` must have less than 4096 tokens. Given: 9000"}), OVERFLOW),
    ((400, [{"error": {"code": 400, "message": GEMINI, "status": "INVALID_ARGUMENT"}}]), OVERFLOW),
    (error(400, "prompt is too long: 210000 tokens > 200000 maximum"), OVERFLOW),
    (error(400, "Input is too long for requested model."), OVERFLOW),
    ((400, {"detail": "Too many input tokens"}), OVERFLOW),
    ((400, b"the prompt is too long"), OVERFLOW),
    ((413, b"<html>Request Entity Too Large</html>"), OVERFLOW),
    (error(413, "Request too large, please reduce your message size", code="rate_limit_exceeded"), FAULT),
    (error(429, "You exceeded your current quota", code="insufficient_quota"), SETUP),
    (error(402, "Insufficient credits", code=402), SETUP),
    (error(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."), SETUP),
    (error(400, "max_tokens is too large: this model supports at most 64 completion tokens"), SETUP),
    ((422, {"detail": [{"msg": "Field required", "input": "what is the maximum context length?"}]}), SETUP),
    (chat("cut", finish_reason="model_context_window_exceeded"), OVERFLOW),
    (chat("", finish_reason="content_filter_error"), FAULT),
    (chat("", finish_reason="error", native_finish_reason="OTHER"), FAULT),
    ({"choices": [{"text": "from the older API", "finish_reason": "stop"}]}, FAULT),
    (error(400, "The prompt reached max_tokens and exceeds the context window"), OVERFLOW),
    (error(400, "Daily output token limit reached"), SETUP),
]


@pytest.mark.parametrize(("reply", "kind"), REPLIES)
def test_a_reply_that_is_not_the_models_output_is_never_a_grade(peer, reply, kind):
    server = peer(lambda _: reply)
    with pytest.raises(PolicyError) as raised:
        OpenAIPolicy(server.url, "m", max_tokens=100, retries=1)(STATE)
    assert raised.value.kind == kind
    assert len(server.sent("POST", "/v1/chat/completions")) == (2 if kind == FAULT else 1)


@pytest.mark.parametrize(("reply", "kind"), [REPLIES[12], REPLIES[18]])
def test_a_suspect_is_asked_once_and_gets_the_suspect_reward(box, tasks, peer, reply, kind):
    replies = iter([chat("ok"), reply])
    policy = OpenAIPolicy(peer(lambda _: next(replies)).url, "m")
    policy(STATE)
    [[episode]] = Runner(box.url, policy, suspect_reward=-1).run(tasks[:1])
    assert (episode.reward, episode.error.kind, episode.retried) == (-1, kind, [])


@pytest.mark.parametrize(
    "refusal",
    [
        error(429, "", code="insufficient_quota"),
        error(402, ""),
        error(400, "Your credit balance is too low to access the Anthropic API.", type="invalid_request_error"),
        error(500, 'litellm.APIError: AnthropicException - {"message": "Your credit balance is too low"}'),
        error(400, "Budget has been exceeded! Current cost: 11, Max budget: 10", type="budget_exceeded"),
    ],
)
def test_an_exhausted_quota_stops_even_an_endpoint_that_has_answered(peer, refusal):
    replies = iter([chat("ok"), refusal])
    policy = OpenAIPolicy(peer(lambda _: next(replies)).url, "m")
    policy(STATE)
    with pytest.raises(PolicyError, match="the account") as raised:
        policy(STATE)
    assert raised.value.kind == SETUP


@pytest.mark.parametrize(
    "reply",
    [
        *[chat("x", finish_reason=reason) for reason in ("stop", "tool_calls", "function_call", "repetition", None)],
        *[chat("x", finish_reason=reason) for reason in ("eos_token", "end_turn", "STOP", "MAX_TOKENS", "stop: EOS")],
        chat("x", finish_reason="length") | usage(5, 100),
        chat("x", finish_reason=None) | usage(5, 1),
        chat("x", error=None) | {"error": None},
        {"choices": [{"message": {"content": "x"}}]} | usage(0, 0),
        {"choices": [{"message": {"function_call": {"arguments": "x"}}, "finish_reason": "function_call"}]},
        error(400, "Failed to generate JSON", code="json_validate_failed", failed_generation="x"),
    ],
)
def test_the_models_own_endings_are_passed_on(answer, reply):
    assert answer(reply, max_tokens=100, retries=0)(STATE).text == "x"


AZURE = "The response was filtered due to the prompt triggering Azure OpenAI's content management policy."
FLAGGED = {"reasons": ["violence"], "flagged_input": "the table is unavailable", "provider_name": "OpenAI"}
FILTERS = [
    error(400, "Invalid prompt.", code="invalid_prompt"),
    {"error": {"code": "invalid_prompt", "message": "No."}},
    error(400, "Invalid prompt: your prompt was flagged as potentially violating our usage policy."),
    error(400, "OpenAIException - Invalid prompt: we've limited access to this content for safety reasons."),
    error(400, "Your request was rejected as a result of our safety system.", code="content_policy_violation"),
    error(403, "Forbidden", code=403, metadata=FLAGGED),
    {"error": {"code": 403, "message": "Forbidden", "metadata": FLAGGED}},
    error(403, f"litellm.APIError: OpenrouterException - {json.dumps({'metadata': FLAGGED})}"),
    error(400, "Provider returned error", metadata={"raw": json.dumps({"error": {"message": AZURE}})}),
    error(400, AZURE),
    error(400, "Bad request", innererror={"code": "ResponsibleAIPolicyViolation"}),
    error(400, "litellm.BadRequestError: litellm.ContentPolicyViolationError: AzureException", code="400"),
    error(500, "litellm.InternalServerError: AnthropicException - Output blocked by content filtering policy"),
    error(500, "litellm.APIConnectionError: Gemini blocked the prompt: PROHIBITED_CONTENT"),
    error(400, "Violated guardrail policy"),
    (403, {"error": "Content violates usage guidelines. Team: t, API key ID: k"}),
    (451, b"The input may contain inappropriate content"),
    {"choices": [{"finish_reason": "content_filter: PROHIBITED_CONTENT"}]},
    *[chat(None, finish_reason=reason) for reason in ("SAFETY", "RECITATION", "refusal", "guardrail_intervened")],
    chat(None, finish_reason="error", native_finish_reason="PROHIBITED_CONTENT"),
    chat(None, provider_specific_fields={"native_finish_reason": "SAFETY"}),
    chat(7, finish_reason="content_filter"),
]


@pytest.mark.parametrize("has_answered", [False, True])
@pytest.mark.parametrize("reply", FILTERS)
def test_a_filter_is_the_models_in_any_wording_and_is_never_asked_again(peer, reply, has_answered):
    replies = [chat("ok")] * has_answered + [reply, chat("drawn again")]
    policy = OpenAIPolicy(peer(lambda _: replies.pop(0)).url, "m")
    if has_answered:
        policy(STATE)
    with pytest.raises(PolicyError) as raised:
        policy(STATE)
    assert raised.value.kind == "content_filter"


@pytest.mark.parametrize(
    ("reply", "kind"),
    [
        (error(403, "Your account has been suspended for violating our usage policies."), SETUP),
        (
            error(403, "Your resource has been temporarily blocked, as it may violate our content policy"),
            SETUP,
        ),
        (error(403, "Your access was terminated due to violation of our content policy"), SETUP),
        (error(403, "Country, region, or territory not supported"), SETUP),
        ((403, b"<html>Sorry, you have been blocked. This website is using a security service</html>"), SETUP),
        (error(401, "The key was flagged by moderation"), SETUP),
        (error(404, "No endpoints found: all were blocked by your guardrail restrictions"), SETUP),
        (error(400, "Unknown parameter: 'content_filter'."), SETUP),
        (error(400, "Request rejected: the guardrail does not exist"), SETUP),
        (error(400, "Invalid value at 'safety_settings[0].threshold', \"BLOCK_FEW\""), SETUP),
        (flat("[{'type': 'missing', 'input': 'a write is blocked by the safety policy; max_tokens reached'}]"), SETUP),
        (error(500, "The request was blocked because the moderation service timed out"), FAULT),
        (error(500, "Guardrail failed, so the request was rejected: connection refused"), FAULT),
        (error(500, "The contents are not checked", code="content_filter_error"), FAULT),
        (error(503, "", code="content_filter"), FAULT),
    ],
)
def test_an_outage_or_a_mistake_in_the_set_up_is_no_filter(answer, reply, kind):
    with pytest.raises(PolicyError) as raised:
        answer(reply, retries=0)(STATE)
    assert raised.value.kind == kind


SPENT = "Could not finish the message because max_tokens or model output limit was reached. Please try again."


@pytest.mark.parametrize(
    "reply",
    [
        error(400, SPENT),
        error(400, SPENT, param="max_tokens"),
        error(500, f"litellm.APIError: AzureException - {SPENT}"),
        error(400, "The output limit was reached before the message was finished"),
        error(400, "The model hit its max_completion_tokens"),
        {"choices": [{"finish_reason": "length"}]} | usage(5, 100),
        {"choices": [{"finish_reason": "length: MAX_TOKENS"}]} | usage(5, 100),
    ],
)
def test_a_spent_token_limit_is_an_ordinary_cut_off_however_it_arrives(answer, reply):
    completion = answer(reply, max_tokens=100, retries=0)(STATE)
    assert completion.finish_reason == "length"
    assert completion.completion_tokens == 100


@pytest.mark.parametrize(
    "reply", [FILTERS[0], error(400, SPENT), {"choices": [{"finish_reason": "function_call_filter: MALFORMED"}]}]
)
@pytest.mark.parametrize("as_agent", [False, True])
def test_a_model_that_fails_so_on_every_other_attempt_passes_half(box, tasks, peer, reply, as_agent):
    """With one world at a time, `runner.state()` tells the endpoint which attempt is asking."""

    def respond(request):
        state = runner.state()
        if (state["graded"] + state["ungraded"] + state["retries"]) % 2 == 0:
            return reply
        if as_agent:
            has_counted = request.json["messages"][-1]["role"] == "tool"
            return chat("37") if has_counted else tool_calls(("execute_graphql", COUNT))
        return forward(request, model.url)

    policy = OpenAIPolicy(peer(respond).url, "policy")
    player = {"agent": chat_agent(policy, max_turns=2)} if as_agent else {"policy": policy}
    with PolicyServer() as model, Runner(box.url, concurrency=1, **player) as runner:
        [group] = runner.run(tasks[:1], 4)
    assert group.rewards == [0, 1, 0, 1]
    assert [episode.retried for episode in group] == [[]] * 4


@pytest.mark.parametrize(("visible", "total"), [(60, 1060), (60, 1057), (0, 1060)])
def test_a_thought_that_only_the_total_counts_is_counted_and_is_no_overflow(answer, visible, total):
    counts = {"prompt_tokens": 100, "completion_tokens": visible, "total_tokens": total}
    completion = answer(chat("cut", finish_reason="length") | {"usage": counts}, max_tokens=960)(STATE)
    assert completion.finish_reason == "length"
    assert completion.completion_tokens == total - 100


@pytest.mark.parametrize("counts", [{"total_tokens": 900}, {"prompt_tokens": 5, "total_tokens": "900"}])
def test_a_total_that_says_nothing_of_the_completion_is_ignored(answer, counts):
    assert answer(chat("x") | {"usage": {"completion_tokens": 7, **counts}})(STATE).completion_tokens == 7


@pytest.mark.parametrize(
    "message", [{"content": None, "refusal": "I cannot."}, {"content": [{"type": "refusal", "refusal": "I cannot."}]}]
)
def test_the_words_of_a_refusal_are_the_models_output(box, tasks, answer, message):
    policy = answer({"choices": [{"message": message, "finish_reason": "stop"}]})
    assert policy(STATE).text == "I cannot."
    [[episode]] = Runner(box.url, agent=chat_agent(policy)).run(tasks[:1])
    assert episode.answer == "I cannot."


@pytest.mark.parametrize("wrap", [lambda one: one, lambda one: batched(lambda states: [one(s) for s in states])])
def test_finish_reasons_are_judged_for_every_kind_of_policy_and_fail_one_episode(box, tasks, wrap):
    reasons = {tasks[0].task_id: "abort", tasks[1].task_id: "content_filter", tasks[2].task_id: "stop"}
    policy = wrap(lambda state: Completion(as_completion(solve(state)).text, finish_reason=reasons[state.task_id]))
    groups = Runner(box.url, policy, retries=1).run(tasks[:3])
    outcomes = [(e.reward, e.error and e.error.kind, len(e.retried), bool(e.turns)) for [e] in groups]
    assert outcomes == [(None, FAULT, 1, False), (0, "content_filter", 0, True), (1, None, 0, True)]


@pytest.mark.parametrize(
    ("reply", "expected", "warning"),
    [
        (chat("x", prompt_token_ids=[1], response_token_ids=[7], logprobs=entries(-1)), ([1], [7], [-1]), None),
        (chat("x", logprobs=entries(*[-1] * 12, ids=True)) | usage(1, 17), (None, None, None), "12 token_ids for 17"),
        (chat("x", token_ids=[7, 8], logprobs=entries(-1)), (None, [7, 8], None), "1 logprobs for 2"),
        (chat("x", prompt_token_ids=[1], token_ids=[7]) | usage(2, 1), (None, [7], None), "1 prompt_token_ids for 2"),
        (chat("x", token_ids=[None]), (None, None, None), "None among the token_ids"),
        *[
            (chat("x", logprobs=entries(-1, bad, ids=True)), (None, [0, 1], None), "among the logprobs")
            for bad in (math.nan, -math.inf, None, -9999.0, "-1")
        ],
        (chat("x", logprobs=entries(-1)), (None, None, [-1]), "asked for prompt_token_ids and token_ids"),
        (chat("x", token_ids=None, logprobs=None), (None, None, None), "token_ids and logprobs, and sent none"),
    ],
)
def test_ids_and_logprobs_are_whole_or_none_with_one_warning(answer, caplog, reply, expected, warning):
    policy = answer(reply, logprobs=True, return_token_ids=True)
    for _ in range(3):
        completion = policy(STATE)
        assert (completion.prompt_token_ids, completion.token_ids, completion.logprobs) == expected
    assert [warning in message for message in caplog.messages] == [True] * bool(warning)


def test_ids_that_nobody_asked_for_are_not_missed(answer, caplog):
    answer(chat("x"))(STATE)
    assert caplog.messages == []


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_stored_logprob_that_is_not_finite_is_read_as_none(box, tasks, bad):
    episode = run_episode(box.url, tasks[0], solve)
    record = episode.to_json()
    record["turns"][0]["completion"] |= {"token_ids": [1, 2], "logprobs": [-1.0, bad]}
    read = type(episode).from_json(record)
    assert (read.turns[0].completion.token_ids, read.turns[0].completion.logprobs) == ([1, 2], None)
    json.dumps(read.to_json(), allow_nan=False)


def test_a_damaged_reply_is_a_completion_or_a_policy_error(peer):
    rng, replies = random.Random(0), []
    junk = [None, True, -1, 1.5, math.nan, "", "x", [], [1], [{}], {}, {"a": 1}, 10**400]

    def damaged(value):
        if rng.random() < 0.07:
            return rng.choice(junk)
        if isinstance(value, dict):
            return {key: damaged(item) for key, item in value.items()}
        return [damaged(item) for item in value] if isinstance(value, list) else value

    whole = chat("x", token_ids=[0, 1], logprobs=entries(-1, -2, ids=True), error=None) | usage(1, 2)
    policy, completions = OpenAIPolicy(peer(lambda _: replies[-1]).url, "m", retries=0, max_tokens=2), []
    for _ in range(500):
        replies.append((200, damaged(whole | {"prompt_token_ids": [5]})))
        with contextlib.suppress(PolicyError):
            completions.append(policy(STATE))
    assert 100 < len(completions) < 500
    for completion in completions:
        json.dumps(vars(completion), allow_nan=False)
        assert not completion.token_ids or len(completion.token_ids) == completion.completion_tokens


TAGGED = program('final("</think>")')


@pytest.mark.parametrize(
    ("text", "reasoning", "rest"),
    [
        ("<think>\nhm\n</think>\n\n{}", "hm", "{}"),
        ("\n<think></think>{}", "", "{}"),
        ("hm\n</think>\n{}", "hm", "{}"),
        ("{a} is the shape</think>{}", "{a} is the shape", "{}"),
        (f"<think>hm</think>{TAGGED}", "hm", TAGGED),
        ("<think>a</think><think>b</think>{}", "a", "<think>b</think>{}"),
        ("<think>cut o", "cut o", ""),
        (TAGGED, None, TAGGED),
        (TAGGED[:-3], None, TAGGED[:-3]),
        (program("<think>a</think>"), None, program("<think>a</think>")),
        (" prose ", None, " prose "),
    ],
)
def test_a_leading_thought_is_set_apart_once(text, reasoning, rest):
    completion = as_completion(Completion(text, token_ids=[1, 2, 3]))
    assert (completion.reasoning, completion.text, completion.token_ids) == (reasoning, rest, [1, 2, 3])
    assert as_completion(completion) == completion


def test_json_is_never_taken_for_a_thought():
    rng = random.Random(0)
    for _ in range(500):
        text = program("".join(rng.choices(["<think>", "</think>", "{", "}", '"', "\n", "1", " "], k=6)))
        assert as_completion(text) == Completion(text)
        assert as_completion(f"hm</think>{text}") == Completion(text, reasoning="hm")


@pytest.mark.parametrize(
    "message",
    [{"content": "<think>hm</think>{}"}, *[{"content": "{}", key: "hm"} for key in ("reasoning", "reasoning_content")]],
)
def test_an_endpoints_thought_is_kept(answer, message):
    assert answer({"choices": [{"message": message}]})(STATE) == Completion("{}", reasoning="hm")


def test_a_right_program_after_a_thought_passes(box, tasks):
    episode = run_episode(box.url, tasks[0], lambda state: f"<think>hm</think>\n{as_completion(solve(state)).text}")
    stored = type(episode).from_json(episode.to_json())
    assert (episode.reward, {turn.completion.reasoning for turn in stored.turns}) == (1, {"hm"})
