"""External episodes: your own agent works in a `Lease`, or `chat_agent` lets a tool-calling model do so."""

from __future__ import annotations

import dataclasses
import json
import re
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from ._core.episodes.lease import Agent, Lease, SelfPacedAgent, attempt_of, parsed_arguments
from ._core.policies.openai import OpenAIPolicy, send_chat
from ._core.policies.policy import as_completion
from ._core.policies.reply import ChatReply, content_of
from ._core.transport.mcp import ToolResult
from ._core.types.episode import Episode
from ._core.types.failures import require_count
from ._core.types.values import AGENT_STAGE, Completion, Message, is_cut_off
from .errors import FailureKind, InvalidRequest, PolicyError

__all__ = ["Lease", "chat_agent"]

MAX_TURNS = 12
_OPENING_REVISION = 2  # Of the opening messages. Runs with another are not quite comparable.
_STANDARD_FIELDS = ("role", "content", "tool_calls", "function_call", "id", "index", "type", "function")


def chat_agent(policy: OpenAIPolicy, system: str | None = None, max_turns: int = MAX_TURNS) -> Agent:
    """An agent in which the policy's model calls the world's tools until it replies without a call.

        Runner(url, agent=chat_agent(OpenAIPolicy(model_url, "my-model")))

    Its episodes keep the whole `chat`, and a turn for each model call. `system` replaces the default instructions,
    so it should say that a refusal starts with BLOCKED. An episode that needs more than `max_turns` calls is a suspect.
    """
    if not isinstance(policy, OpenAIPolicy):
        raise InvalidRequest(f"chat_agent takes an OpenAIPolicy, not {type(policy).__name__}")
    if not isinstance(system, str | None):
        raise InvalidRequest(f"system must be text, not {type(system).__name__}")
    return ChatAgent(policy, system, require_count("max_turns", max_turns))


class Watcher:
    """Hears of each event of a chat as it happens. This one ignores them."""

    def asking(self, messages: list[Message], tools: list[dict[str, Any]]) -> None: ...
    def answered(self, completion: Completion) -> None: ...
    def calling(self, name: str, arguments: object) -> None: ...
    def returned(self, result: ToolResult) -> None: ...


@dataclass(frozen=True)
class ChatAgent(SelfPacedAgent):
    policy: OpenAIPolicy
    system: str | None
    max_turns: int

    def __call__(self, lease: Lease) -> Episode:
        return self.play(lease, Watcher())

    def play(self, lease: Lease, watcher: Watcher) -> Episode:
        attempt = attempt_of(lease)
        attempt.tools, attempt.chat = lease.openai_tools(), lease.opening_messages(self.system)
        ask = partial(send_chat, self.policy, task_id=lease.task_id, repeat=attempt.repeat)
        for _ in range(self.max_turns):
            prompt = list(attempt.chat)
            watcher.asking(prompt, attempt.tools)
            try:
                reply = attempt.ask(ask, {"messages": prompt, "tools": attempt.tools})
            except PolicyError as error:
                if error.completion:
                    attempt.chat.append(_for_history({}, error.completion.text, []))
                attempt.record(AGENT_STAGE, prompt, error)
                raise
            completion, calls = _read(reply, len(prompt))
            attempt.chat.append(_for_history(reply.message, completion.text, calls))
            attempt.record(AGENT_STAGE, prompt, completion)
            watcher.answered(completion)
            if not calls:
                if not (objection := lease.check_reply(completion)):
                    return lease.submit_reply(completion.text)
                attempt.chat.append({"role": "user", "content": objection})
            for call in calls:
                watcher.calling(call.name, call.arguments)
                result = lease.call_for_model(call.name, call.arguments)
                watcher.returned(result)
                attempt.chat.append({"role": "tool", "tool_call_id": call.id, "content": _encodable(result.text)})
        raise PolicyError(f"the model had not answered after max_turns={self.max_turns}", kind=FailureKind.MAX_TURNS)

    def describe(self) -> dict[str, Any]:
        settings = {"system": self.system, "opening": _OPENING_REVISION, "max_turns": self.max_turns}
        return {**self.policy.describe(), "name": "chat_agent", **settings}


class _Call(NamedTuple):
    id: str
    name: str
    arguments: Any
    providers_fields: dict[str, Any]


def _read(reply: ChatReply, position: int) -> tuple[Completion, list[_Call]]:
    """What the model said, and each of its tool calls, however it has mangled them."""
    calls = []
    for number, call in enumerate(reply.message.get("tool_calls") or []):
        function = call["function"] if isinstance(call.get("function"), dict) else {}
        call_id, name = str(call.get("id") or f"call_{position}_{number}"), str(function.get("name") or "unnamed")
        calls.append(_Call(call_id, name, function.get("arguments"), _providers_fields(call)))
    if calls and not calls[-1].arguments and is_cut_off(reply.completion):  # Or it would be made with no arguments.
        calls[-1] = calls[-1]._replace(arguments="(cut off at the token limit)")
    completion = dataclasses.replace(reply.completion, text=content_of(reply.message)) if calls else reply.completion
    return as_completion(completion), calls


def _providers_fields(sent: Message) -> dict[str, Any]:
    """Some providers refuse a history without the fields that they added, such as DeepSeek's `reasoning_content`."""
    return {name: value for name, value in sent.items() if name not in _STANDARD_FIELDS and value not in (None, [])}


def _for_history(sent: Message, text: str, calls: list[_Call]) -> Message:
    """The model's turn, mended where an endpoint would refuse it. The reply to each call quotes what was wrong."""
    content = _encodable(text) if text.strip() or calls else "(no reply)"
    made = {"tool_calls": [_mended(call) for call in calls]} if calls else {}
    return {"role": "assistant", "content": content, **made, **_providers_fields(sent)}


def _mended(call: _Call) -> Message:
    try:
        text = json.dumps(parsed_arguments(call.arguments), ensure_ascii=False)
    except InvalidRequest:
        text = "{}"
    else:
        is_sound = isinstance(call.arguments, str) and call.arguments.strip() and text == _encodable(text)
        text = call.arguments if is_sound else _encodable(text)
    function = {"name": re.sub(r"[^\w-]", "_", call.name, flags=re.ASCII)[:64], "arguments": text}
    return {"id": call.id, "type": "function", "function": function, **call.providers_fields}


def _encodable(text: str) -> str:
    """The text without lone surrogates."""
    return text.encode(errors="replace").decode()
