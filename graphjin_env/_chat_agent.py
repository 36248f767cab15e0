"""A tool-calling model as the agent of external episodes."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass
from functools import partial
from typing import Any

from ._model._checks import require_count
from ._model._completion import Completion, Turn
from ._model._episode import Episode
from ._model._values import AGENT_STAGE, Message
from ._policies._openai import OpenAIPolicy, send_chat
from ._policies._policy import as_completion
from ._policies._reply import ChatReply, content_of
from ._protocol._mcp import ToolResult
from .errors import FailureKind, InvalidRequest, PolicyError
from .external import Agent, Lease, SelfPacedAgent, attempt_of, parsed_arguments

MAX_TURNS = 12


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
            completion, calls = _read(attempt.ask(ask, {"messages": prompt, "tools": attempt.tools}), len(prompt))
            made = {"tool_calls": [_for_history(*call) for call in calls]} if calls else {}
            attempt.chat.append({"role": "assistant", "content": completion.text, **made})
            attempt.turns.append(Turn(AGENT_STAGE, prompt, completion))
            watcher.answered(completion)
            if not calls:
                return lease.submit_reply(completion.text)
            for call_id, name, arguments in calls:
                watcher.calling(name, arguments)
                result = lease.call_for_model(name, arguments)
                watcher.returned(result)
                attempt.chat.append({"role": "tool", "tool_call_id": call_id, "content": result.text})
        raise PolicyError(f"the model had not answered after max_turns={self.max_turns}", kind=FailureKind.MAX_TURNS)

    def describe(self) -> dict[str, Any]:
        return {**self.policy.describe(), "name": "chat_agent", "system": self.system, "max_turns": self.max_turns}


def _read(reply: ChatReply, position: int) -> tuple[Completion, list[tuple[str, str, Any]]]:
    """What the model said, and each tool call's id, name and arguments, however it has mangled them."""
    calls = []
    for number, call in enumerate(reply.message.get("tool_calls") or []):
        function = call["function"] if isinstance(call.get("function"), dict) else {}
        call_id = str(call.get("id") or f"call_{position}_{number}")
        calls.append((call_id, str(function.get("name") or "unnamed"), function.get("arguments")))
    if calls and not calls[-1][2] and reply.completion.finish_reason == "length":
        calls[-1] = *calls[-1][:2], "(cut off at the token limit)"  # or it would be made with no arguments
    completion = dataclasses.replace(reply.completion, text=content_of(reply.message)) if calls else reply.completion
    return as_completion(completion), calls


def _for_history(call_id: str, name: str, arguments: Any) -> Message:
    """Servers refuse a chat that holds broken arguments, so those become empty. The tool's reply quotes them."""
    try:
        parsed = parsed_arguments(arguments)
        text = arguments if isinstance(arguments, str) and arguments.strip() else json.dumps(parsed, ensure_ascii=False)
    except InvalidRequest:
        text = "{}"
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": text}}
