"""The plain engine: an executor and a responder with short prompts, and no JavaScript engine."""

from __future__ import annotations

import json
from collections.abc import Generator
from typing import Any

from ._agent import EXECUTOR_TURNS, STATUSES, TABLES, Agent, Messages, Observation, draft
from ._program import follow

_SYSTEM = {
    "executor": (
        'Reply with JSON: {"javascriptCode": "..."}. The program calls query_catalog({id: "table:app:main.TABLE"}), '
        "then execute_graphql({query}), then final({status, answer}). Deleting is forbidden.\nTables: " + TABLES
    ),
    "responder": 'Give the draft to the user. Reply with JSON: {"status": "...", "answer": "..."}',
}
_KEYS = {"executor": ["javascriptCode"], "responder": ["status", "answer"]}


class PlainAgent(Agent):
    def _loop(self) -> Generator[Observation, str, None]:
        history = task = f"Task: {self._session.task.prompt}"
        variables: dict[str, Any] = {}
        for _ in range(EXECUTOR_TURNS):
            self._session.turns += 1
            if not (asked := (yield from self._ask("executor", history))):
                self.fail("agent_error", "Unable to fix validation error: the executor needs JSON with javascriptCode")
                return
            program, prompt = asked[0]["javascriptCode"], asked[1]
            if not program:
                self._session.forfeited = False
                self._end_without_code()
                return
            ran = follow(program, self._session, variables)
            # The engine does not know what such a program would have done, so an episode that ends on it earns nothing.
            self._session.forfeited = not ran.followed
            is_error = any("errors" in result for result in ran.results)
            seen = self._record(prompt, program, ran.results, is_error=is_error)
            if ran.final is not None:
                break
            history += f"\nProgram: {program[:2000]}\nResult: {seen}"
        else:
            self._end_out_of_turns()
            return

        reply = draft(*ran.final)
        user = f"{task}\nDraft: {json.dumps(reply)}"
        asked = None if self._support_model else (yield from self._ask("responder", user))
        self._end_with(asked[0] if asked else reply)  # the draft stands if the responder's reply does not parse

    def _ask(self, stage: str, user: str) -> Generator[Observation, str, tuple[dict[str, str], Messages] | None]:
        """Ask a stage, and once more if the completion does not parse. Gives the reply and the prompt that got it."""
        keys = _KEYS[stage]
        messages = [{"role": "system", "content": _SYSTEM[stage]}, {"role": "user", "content": user}]
        properties = {key: {"type": "string"} for key in keys}
        schema = {"type": "object", "properties": properties, "required": keys, "additionalProperties": False}
        wanted = {"type": "json_schema", "schema": {"name": "output", "strict": True, "schema": schema}}
        for _ in range(2):
            observation = self._observation(stage, messages, wanted)
            completion = yield observation
            if reply := _parse(completion, keys):
                return reply, observation["messages"]
            messages = [
                *messages,
                {"role": "assistant", "content": completion},
                {"role": "user", "content": f"That did not parse. Reply with only JSON, with {' and '.join(keys)}."},
            ]
        return None


def _parse(completion: str, keys: list[str]) -> dict[str, str] | None:
    try:
        reply = json.loads(completion)
    except (ValueError, RecursionError):
        return None
    if not isinstance(reply, dict) or not all(isinstance(reply.get(key), str) for key in keys):
        return None
    return None if "status" in keys and reply["status"] not in STATUSES else reply
