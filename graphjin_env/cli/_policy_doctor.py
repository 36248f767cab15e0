"""Finds out whether a model's endpoint can be a policy, with a few requests and no GraphJin server."""

from __future__ import annotations

import random
from dataclasses import dataclass, field
from typing import Any

from .._core.policies.openai import OpenAIPolicy, send_chat
from .._core.policies.training import NO_IDS_REMEDY, TRAINING_OPTIONS
from .._core.policies.verdicts import LIMIT_FIELDS
from .._core.types.episode import StepState
from .._core.types.server_info import lookup
from .._core.types.stages import parse_problem
from .._core.types.values import Completion
from ..errors import FailureKind, PolicyError
from ..evaluation._summarise import MORE_CONTEXT

# GraphJin's prompts average about 4,100 tokens, just past a common default context. Each word is at least one token.
_PROMPT_WORDS = 5000
_VOCABULARY = ("table", "query", "count", "field", "value", "order", "limit", "plan", "user", "price", "name", "date")
_QUESTION = {"role": "user", "content": "Reply with the one word: yes"}
# The question asks for no JSON, so only an endpoint that applies this schema produces it.
_SCHEMA = {
    "type": "object",
    "properties": {"javascriptCode": {"type": "string", "enum": ["final()"]}},
    "required": ["javascriptCode"],
    "additionalProperties": False,
}

# Each finding's level and remedy.
POLICY_FINDINGS = {
    "no_completion": ("problem", "check --policy, --model, --api-key-env and the token limit, or raise --timeout"),
    "context_too_small": ("problem", f"{MORE_CONTEXT}; or lower --max-tokens"),
    "prompt_dropped": ("problem", MORE_CONTEXT),
    "prompt_uncounted": ("warning", "make sure yourself that its context holds GraphJin's prompts"),
    "schema_refused": ("problem", "pass --no-response-format"),
    "schema_ignored": ("warning", "turn on the server's structured output, or expect completions that do not parse"),
    "schema_cut_off": ("warning", "raise --max-tokens or --max-completion-tokens: a thought counts towards the limit"),
    "no_token_ids": ("note", NO_IDS_REMEDY),
    "no_weight_versions": ("note", "use vLLM 0.35 or SGLang 1.0 or later, with no router that drops the option"),
    "raw_logprobs": (
        "note",
        "train at temperature 1, or start vLLM with --logprobs-mode processed_logprobs, "
        "or SGLang without SGLANG_RETURN_ORIGINAL_LOGPROB",
    ),
}


@dataclass
class PolicyDiagnosis:
    url: str
    model: str
    ok: bool = True  # No finding is a problem.
    checks: dict[str, str] = field(default_factory=dict)
    findings: list[dict[str, str]] = field(default_factory=list)

    def add(self, code: str, message: object) -> None:
        level, remedy = POLICY_FINDINGS[code]
        self.findings.append({"code": code, "level": level, "message": str(message), "remedy": remedy})
        self.ok = self.ok and level != "problem"


def diagnose_policy(policy: OpenAIPolicy) -> PolicyDiagnosis:
    described = policy.describe()
    found = PolicyDiagnosis(described["url"], described["model"])
    try:
        _ask(policy, messages=[_QUESTION])
    except PolicyError as error:
        found.add("context_too_small" if error.kind is FailureKind.CONTEXT_OVERFLOW else "no_completion", error)
        found.checks["answers"] = "no"
        return found
    found.checks["answers"] = "yes"
    found.checks["prompt"] = _check_prompt(found, policy)
    found.checks["schema"] = _check_schema(found, policy) if described["options"]["response_format"] else "not sent"
    _check_training(found, policy)
    return found


def _ask(policy: OpenAIPolicy, **fields: Any) -> Completion:
    return send_chat(policy, fields).completion


def _check_prompt(found: PolicyDiagnosis, policy: OpenAIPolicy) -> str:
    # The words are new each time, because some servers do not count the tokens that they had cached.
    words, half = random.SystemRandom().choices(_VOCABULARY, k=_PROMPT_WORDS), _PROMPT_WORDS // 2
    messages = [
        {"role": "system", "content": " ".join(words[:half])},
        {"role": "user", "content": f"{' '.join(words[half:])}\n\nIgnore the words above. {_QUESTION['content']}"},
    ]
    try:
        counted = _ask(policy, messages=messages).prompt_tokens
    except PolicyError as error:
        code = "context_too_small" if error.kind is FailureKind.CONTEXT_OVERFLOW else "no_completion"
        found.add(code, f"for a prompt of {_PROMPT_WORDS} words, {error}")
        return "failed"
    if not counted:
        found.add("prompt_uncounted", "the endpoint does not count a prompt's tokens, so it could drop some unnoticed")
        return "taken, but not counted"
    if counted < _PROMPT_WORDS:
        found.add("prompt_dropped", f"of a prompt of at least {_PROMPT_WORDS} tokens, the model saw {counted}")
        return "cut short"
    return f"took all of {counted} tokens"


def _check_schema(found: PolicyDiagnosis, policy: OpenAIPolicy) -> str:
    wanted = {"type": "json_schema", "schema": {"name": "output", "strict": True, "schema": _SCHEMA}}
    try:
        completion = policy(StepState("doctor", observation={"messages": [_QUESTION], "response_format": wanted}))
    except PolicyError as error:
        found.add("schema_refused" if error.status in (400, 422, 500, 501) else "no_completion", error)
        return "failed"
    if not (problem := parse_problem("executor", completion.text)):
        return "followed"
    if completion.finish_reason == "length" and completion.text.lstrip()[:1] in ("", "{"):
        found.add("schema_cut_off", "the token limit ended even a one-line answer")
        return "cut off"
    found.add("schema_ignored", f"the answer does not follow the schema: {problem}")
    return "not followed"


def _check_training(found: PolicyDiagnosis, policy: OpenAIPolicy) -> None:
    earlier_findings = len(found.findings)
    found.checks["ids"], completion = _check_ids(found, policy)
    if completion:
        found.checks["spans"] = "yes" if completion.weight_versions else "none"
        if not completion.weight_versions:
            found.add("no_weight_versions", "the endpoint does not say which weights sampled which tokens")
        found.checks["logprobs"] = _check_temperature(found, policy)
    found.checks["training"] = "not fit as it is" if found.findings[earlier_findings:] else "fit"


def _check_ids(found: PolicyDiagnosis, policy: OpenAIPolicy) -> tuple[str, Completion | None]:
    """What the endpoint returns, and the completion if that is all that training needs."""
    try:
        completion = _ask(policy, messages=[_QUESTION], **TRAINING_OPTIONS)
    except PolicyError as error:
        found.add("no_token_ids", f"asked for token ids and logprobs, {error}")
        return "none", None
    names = ("prompt_token_ids", "token_ids", "logprobs")
    if absent := [name for name in names if getattr(completion, name) is None]:
        found.add("no_token_ids", f"it can be measured but not trained, because it returns no {' or '.join(absent)}")
    return ", ".join(name for name in names if name not in absent) or "none", None if absent else completion


def _check_temperature(found: PolicyDiagnosis, policy: OpenAIPolicy) -> str:
    """Halving the temperature doubles the distance between any two tokens' logprobs, if they follow it."""
    warm, cool = _spread(policy, 1.0), _spread(policy, 0.5)
    if warm and cool > 1.5 * warm:
        return "follow the temperature"
    cause = "are those from before the temperature" if warm and cool else "could not be checked against the temperature"
    found.add("raw_logprobs", f"the logprobs {cause}, so they may be right only at temperature 1")
    return "ignore the temperature" if warm and cool else "not checked"


def _spread(policy: OpenAIPolicy, temperature: float) -> float:
    """The distance between the logprobs of the likeliest first token and the fourth likeliest, or 0 if unknown.

    Five are asked for, because vLLM gives one of the places to the token that it sampled, however unlikely that is.
    """
    limit = next((name for name in LIMIT_FIELDS if name in policy.describe()["options"]), "max_tokens")
    fields = {**TRAINING_OPTIONS, "messages": [_QUESTION], "temperature": temperature, "top_logprobs": 5, limit: 1}
    try:
        [first, *_] = lookup(send_chat(policy, fields).choice, "logprobs.content")
        likeliest = sorted((float(token["logprob"]) for token in first["top_logprobs"]), reverse=True)[:4]
        return likeliest[0] - likeliest[-1]
    except (PolicyError, LookupError, TypeError, ValueError):
        return 0.0
