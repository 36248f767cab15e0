"""An external episode as an exchange of text, for frameworks that know nothing of tools.

Calls are written as Hermes and Qwen models write them, and a reply without a call is the answer, as under `chat_agent`.
"""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from .. import Completion, Episode, FailureKind, InvalidRequest, Lease, PolicyError, Pool
from ._endings import end_unanswered, figures, require_reward

THOUGHT_OPENING = "<think>"

_CALL_FORMAT = '<tool_call>\n{"name": "the_tool", "arguments": {"a_parameter": "its value"}}\n</tool_call>'
_BROKEN_CALL = f"Invalid tool call: it must be a JSON object with a name, like this:\n{_CALL_FORMAT}"
_TAG = re.compile(r"<tool_call>\s*|</think>")


class Call(NamedTuple):
    name: str
    arguments: str  # JSON text, which the lease checks


class Reply(NamedTuple):
    """What a model said after its thought. A call that cannot be read is None. With any call, there is no answer."""

    calls: list[Call | None]
    answer: str


def read_reply(text: str, thought_is_open: bool = False) -> Reply:
    """All that comes before a closing tag is thought, because some chat templates put the opening tag in the prompt.

    `thought_is_open` says that this one does, so a text without a closing tag is a thought that was cut off.
    """
    calls: list[Call | None] = []
    start = position = 0
    while tag := _TAG.search(text, position):
        if tag[0] == "</think>":
            calls, start, position, thought_is_open = [], tag.end(), tag.end(), False
        else:
            call, position = _read_call(text, tag.end())
            calls.append(call)
    said = text[start:].strip()
    if thought_is_open or said.startswith(THOUGHT_OPENING):
        return Reply([], "")
    return Reply(calls, "" if calls else said)


def _read_call(text: str, start: int) -> tuple[Call | None, int]:
    """Return the call and where its JSON ends. So its strings may hold tags, and the closing tag may be missing."""
    try:
        call, end = json.JSONDecoder().raw_decode(text, start)
        if isinstance(call, dict) and isinstance(call.get("name"), str):
            arguments = call.get("arguments") or {}
            return Call(call["name"], arguments if isinstance(arguments, str) else json.dumps(arguments)), end
    except (ValueError, RecursionError):
        pass
    return None, start


@dataclass(frozen=True)
class Rules:
    """The options that the text ports share, checked before any world is leased."""

    max_turns: int
    retries: int
    system: str | None
    thought_is_open: bool

    def __post_init__(self) -> None:
        if type(self.max_turns) is not int or self.max_turns < 2:
            raise InvalidRequest(f"max_turns must be 2 or more, for a tool call and an answer, not {self.max_turns!r}")
        if type(self.retries) is not int or self.retries < 0:
            raise InvalidRequest(f"retries must be a whole number, 0 or more, not {self.retries!r}")
        if not isinstance(self.system, str | None):
            raise InvalidRequest(f"system must be text, not {type(self.system).__name__}")


def require_pool(name: str, pool: object) -> Pool:
    if not isinstance(pool, Pool):
        raise InvalidRequest(f"{name} must be a graphjin_env.Pool, such as Pool(url), not {type(pool).__name__}")
    return pool


class TextEpisode:
    """Plays a lease, which the caller closes. A fault raises a GraphJinError, and so never becomes a reward.

    Until it is `done`, `reward` is 0 and `figures` is empty.
    """

    def __init__(self, lease: Lease, rules: Rules) -> None:
        self._lease, self._rules = lease, rules
        self.opening = _opening(lease, rules)
        self.turns = 0
        self.reward = 0.0
        self.figures: dict[str, float] = {}
        self.done = self.answered = False

    def step(self, text: str, finish_reason: str | None = None) -> str:
        """Act on the model's text, and return what it reads next. That is empty once the episode is done."""
        self.turns += 1
        try:
            return self._act(text, finish_reason)
        except PolicyError as error:
            self.stop(error)
            return ""

    def stop(self, reason: PolicyError) -> None:
        """End the episode without an answer."""
        self._end(end_unanswered(self._lease, reason))

    def _act(self, text: str, finish_reason: str | None) -> str:
        calls, answer = read_reply(text, self._rules.thought_is_open)
        if not (feedback := self._lease.check_reply(Completion(answer, finish_reason=finish_reason))):
            self._end(self._lease.submit_reply(answer))
            return ""
        if self.turns >= self._rules.max_turns:
            raise PolicyError(f"the model had not answered after max_turns={self.turns}", kind=FailureKind.MAX_TURNS)
        results = [self._lease.call_for_model(*call).text if call else _BROKEN_CALL for call in calls]
        observation = "\n".join(f"<tool_response>\n{result}\n</tool_response>" for result in results) or feedback
        return observation.encode(errors="backslashreplace").decode()  # tokenizers refuse a lone surrogate

    def _end(self, episode: Episode) -> None:
        self.reward, self.figures = require_reward(episode), figures(episode)
        self.done, self.answered = True, episode.graded


def _opening(lease: Lease, rules: Rules) -> list[dict[str, Any]]:
    """The lease's opening messages, with the tools and the turn limit added to the instructions."""
    tools = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in lease.openai_tools())
    manual = (
        f"These are your tools:\n<tools>\n{tools}\n</tools>\n\nCall a tool like this:\n{_CALL_FORMAT}\n\n"
        f"A reply without a call is your final answer. You have {rules.max_turns} replies, including that one."
    )
    if rules.system == "":
        return lease.opening_messages(manual)
    instructions, *chat = lease.opening_messages(rules.system)
    return [{"role": "system", "content": f"{instructions['content']}\n\n{manual}"}, *chat]
