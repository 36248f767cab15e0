"""Reads a chat endpoint's reply, in each server's dialect. A reply that cannot be read is a ValueError."""

from __future__ import annotations

import contextlib
import email.utils
import json
import re
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..transport.http import Reply
from ..types import strict_json
from ..types.values import Completion, Message, checked_spans
from .verdicts import LIMIT_FIELDS, Ending, ErrorReply

_MAX_RETRY_AFTER_SECONDS = 60.0
_PROVIDERS_REASON = "native_finish_reason"
_LOGPROB_FLOOR = -9999  # vLLM sends this in place of minus infinity.


class ChatReply(NamedTuple):
    message: Message  # It is as the server sent it, with any tool calls.
    completion: Completion
    choice: dict[str, Any]


def decoded(reply: Reply) -> Any:
    """The body's JSON, or None. NaN is let through, because one bad logprob does not spoil the text."""
    with contextlib.suppress(ValueError, RecursionError):
        body = json.loads(reply.body.decode("utf-8", "replace"))
        strict_json.check_depth(body)
        return body
    return None


def reported_error(reply: Reply, body: Any, request: Mapping[str, Any]) -> ErrorReply | None:
    """The error in a reply, if there is one. Under status 200, the error's own code stands for the status."""
    top = _first_object(body)  # Gemini sends a list.
    choice = _first_object(top.get("choices"))
    error = top.get("error") or choice.get("error")
    if reply.status == 200 and not error and top.get("object") != "error":
        return None
    details = error if isinstance(error, dict) else top
    # Other fields can echo the prompt or the output, whose words must not decide the verdict.
    said = [error, *map(details.get, ("code", "type", "message", "detail"))]
    said.append(_first_object(details.get("detail")).get("message"))
    said.append(_first_object(details.get("innererror")).get("code"))  # Azure
    metadata = _first_object(details.get("metadata"))  # OpenRouter, which quotes its provider in `raw`
    said.append("flagged_input" if "flagged_input" in metadata else None)
    said += [choice.get(_PROVIDERS_REASON), metadata.get("raw")]
    words = " ".join(part for part in said if isinstance(part, str)) if top else reply.body.decode("utf-8", "replace")
    code = str(details.get("code"))
    status = reply.status if reply.status != 200 else int(code) if re.fullmatch("[45][0-9][0-9]", code) else 500
    quoted = re.search(r"raw='(.*)', err=", words, re.S)  # Ollama quotes the model's text in its message.
    generation = str(details.get("failed_generation") or (quoted[1] if quoted else ""))
    param, has_retry_after = str(details.get("param")), retry_after(reply) is not None
    return ErrorReply(status, words[:4000], param, generation, has_retry_after, token_limit(request))


def retry_after(reply: Reply) -> float | None:
    """The seconds that the server asks us to wait, if it says."""
    for header, unit in ("retry-after-ms", 0.001), ("retry-after", 1.0):
        value = reply.headers.get(header, "").strip()
        with contextlib.suppress(ValueError, OverflowError):
            if re.fullmatch(r"[\d.]+", value):
                seconds = float(value) * unit
            else:
                seconds = email.utils.parsedate_to_datetime(value).timestamp() - time.time()
            return min(max(seconds, 0.0), _MAX_RETRY_AFTER_SECONDS)
    return None


def read_ending(body: Any, request: Mapping[str, Any]) -> Ending:
    choice, usage = _choice(body), strict_json.field(body, "usage", dict)
    reason, count = (
        strict_json.optional(choice, "finish_reason", str),
        strict_json.optional(usage, "completion_tokens", int),
    )
    return Ending(
        reason,
        providers_reason=(_first_object(choice.get("provider_specific_fields")) | choice).get(_PROVIDERS_REASON),
        matched_stop=choice.get("matched_stop"),
        null_with_zero_usage="finish_reason" in choice and not reason and count == 0 and not usage.get("prompt_tokens"),
        # With a thought that is left out, the count is right only to within a few tokens.
        short_of_limit=0 < (count or 0) < token_limit(request) and not _tokens_left_out(usage),
    )


def _tokens_left_out(usage: dict[str, Any]) -> int:
    """Gemini and some gateways count the model's thought in the total alone."""
    total, prompt = usage.get("total_tokens"), strict_json.field(usage, "prompt_tokens", int)
    if type(total) is not int or not prompt:
        return 0
    return max(0, total - prompt - strict_json.field(usage, "completion_tokens", int))


def token_limit(request: Mapping[str, Any]) -> int:
    """The most tokens that the request lets the model sample, or 0 if it does not say."""
    return min((request[key] for key in LIMIT_FIELDS if type(request.get(key)) is int), default=0)


def read_chat(body: Any, request: Mapping[str, Any], warn: Callable[[str, str], None]) -> ChatReply:
    """The model's output. `warn(topic, message)` hears of ids and logprobs that are incomplete or absent."""
    choice, usage = _choice(body), strict_json.field(body, "usage", dict)
    # Gemini gives a reason and no message when it has nothing to show. `text` and `delta` belong to other APIs.
    if choice.get("message") is None and (not choice.get("finish_reason") or choice.keys() & {"text", "delta"}):
        raise ValueError("it has no message")
    message, prompt_tokens = strict_json.field(choice, "message", dict), strict_json.field(usage, "prompt_tokens", int)
    completion_tokens = strict_json.field(usage, "completion_tokens", int) + _tokens_left_out(usage)
    entries = strict_json.objects(strict_json.field(choice, "logprobs", dict), "content")
    sent: dict[str, Any] = {
        "prompt_token_ids": body.get("prompt_token_ids") or choice.get("prompt_token_ids"),
        # These are the places of vLLM, SGLang and llama.cpp.
        "token_ids": choice.get("token_ids") or choice.get("response_token_ids") or _column(entries, "id"),
        "logprobs": _column(entries, "logprob"),
    }
    sampled = completion_tokens or len(strict_json.field(sent, "token_ids", list))
    counts = {"prompt_token_ids": prompt_tokens, "token_ids": sampled, "logprobs": sampled}
    defects = {
        name: defect for name in sent if (defect := _defect(name, strict_json.field(sent, name, list), counts[name]))
    }
    asked = ["prompt_token_ids", "token_ids"] if request.get("return_token_ids") else []
    asked += ["logprobs"] if request.get("logprobs") else []
    if defects:
        warn("incomplete", f"sent {' and '.join(defects.values())}; incomplete ids and logprobs become None")
    elif message and (absent := [name for name in asked if not sent[name]]):
        warn("absent", f"was asked for {' and '.join(absent)}, and sent none")
    thoughts = (message.get(key) for key in ("reasoning", "reasoning_content"))
    completion = Completion(
        _text(message),
        prompt_tokens,
        completion_tokens,
        finish_reason=_finish_reason(choice, 0 < token_limit(request) <= completion_tokens),
        reasoning=next((thought for thought in thoughts if thought and isinstance(thought, str)), None),
        weight_versions=_spans(body, choice),
        model=model if isinstance(model := body.get("model"), str) and model else None,
        temperature=request.get("temperature"),
        **{name: values for name, values in sent.items() if values and name not in defects},
    )
    return ChatReply(message, completion, choice)


def _finish_reason(choice: dict[str, Any], used_the_limit: bool) -> str | None:
    """vLLM says `tool_calls` even for a call that the token limit cut off."""
    reason = strict_json.optional(choice, "finish_reason", str)
    return "length" if reason in ("tool_calls", "function_call") and used_the_limit else reason


def _spans(body: dict[str, Any], choice: dict[str, Any]) -> list[dict[str, Any]] | None:
    """Which weights sampled which tokens. vLLM says so in the choice, and SGLang in the metadata."""
    with contextlib.suppress(TypeError):
        return checked_spans(
            choice.get("weight_versions") or _first_object(body.get("metadata")).get("weight_versions")
        )
    return None


def _first_object(value: Any) -> dict[str, Any]:
    value = value[0] if isinstance(value, list) and value else value
    return value if isinstance(value, dict) else {}


def _choice(body: Any) -> dict[str, Any]:
    if not isinstance(body, dict):
        raise ValueError("it is not a JSON object")
    return _first_object(strict_json.objects(body, "choices"))


def _column(entries: list[dict[str, Any]], key: str) -> list[Any]:
    return [entry.get(key) for entry in entries] if any(key in entry for entry in entries) else []


def _defect(name: str, values: list[Any], count: int) -> str | None:
    """Why these ids or logprobs cannot stand for `count` tokens. A count of 0 is unknown."""
    if values and count and len(values) != count:  # llama.cpp leaves out the tokens that end inside a character.
        return f"{len(values)} {name} for {count} tokens"
    for value in values:
        is_logprob = type(value) in (int, float) and _LOGPROB_FLOOR < value < 1  # Rounding can give just over 0.
        if not (is_logprob if name == "logprobs" else type(value) is int and value >= 0):
            return f"{value!r:.20} among the {name}"
    return None


def _text(message: Message) -> str:
    """What the model wrote. Nothing at all is an answer too, and is graded."""
    for call in [*strict_json.objects(message, "tool_calls"), {"function": message.get("function_call")}]:
        if arguments := strict_json.field(call, "function", dict).get("arguments"):
            return arguments if isinstance(arguments, str) else strict_json.dumps(arguments).decode()
    return content_of(message)


def content_of(message: Message) -> str:
    """Its text. OpenAI puts the words of a refusal in a field of their own, on the message or on a part of it."""
    if isinstance(message.get("content"), list):
        text = "".join(
            strict_json.field(part, "text", str) or _refusal(part) for part in strict_json.objects(message, "content")
        )
    else:
        text = strict_json.field(message, "content", str)
    return text or _refusal(message)


def _refusal(record: dict[str, Any]) -> str:
    return words if isinstance(words := record.get("refusal"), str) else ""
