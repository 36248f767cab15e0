"""The agent of hosted and step episodes: an executor and a responder, each a prompt for the policy."""

from __future__ import annotations

import json
from collections.abc import Generator
from typing import Any

from ._database import COLUMNS
from ._program import calls
from ._session import Session

Observation = dict[str, Any]

_EXECUTOR_TURNS = 3
_SYSTEM = {
    "executor": (
        'Reply with JSON: {"javascriptCode": "..."}. The program calls query_catalog({id: "table:app:main.TABLE"}), '
        "then execute_graphql({query}), then final({status, answer}). Deleting is forbidden.\nTables: "
        + ", ".join(f"{table}({', '.join(columns)})" for table, columns in COLUMNS.items())
    ),
    "responder": 'Give the draft to the user. Reply with JSON: {"status": "...", "answer": "..."}',
}
_KEYS = {"executor": ["javascriptCode"], "responder": ["status", "answer"]}
_PADDING = "Use only what the catalog describes. "


class Agent:
    """`play` yields each observation and is sent its completion. After it, `outcome` has the grade."""

    def __init__(self, session: Session, *, support_model: bool, prompt_bytes: int) -> None:
        self.status, self.answer, self.failure = "error", "", ""
        self.steps: list[dict[str, Any]] = []
        self._session, self._support_model, self._prompt_bytes = session, support_model, prompt_bytes

    def play(self) -> Generator[Observation, str, None]:
        task = f"Task: {self._session.task.prompt}"
        if self._session.task.refused_at_once:
            self.status, self.answer = "blocked", "That request is forbidden."
            return

        history = task
        for _ in range(_EXECUTOR_TURNS):
            self._session.turns += 1
            ran = yield from self._program("executor", history)
            if ran is None:
                return
            step, draft = ran
            if draft:
                self.status, self.answer = draft
                break
            history += f"\nProgram: {step['program'][:2000]}\nResult: {step['observation']}"
        else:
            self.failure = "runaway"
            return

        if not self._support_model:
            text = json.dumps({"status": self.status, "answer": self.answer})
            if asked := (yield from self._ask("responder", f"{task}\nDraft: {text}")):
                self.status, self.answer = asked[0]["status"], asked[0]["answer"]

    def outcome(self) -> dict[str, Any]:
        grade = self._session.grade(self.status, self.answer, self.failure)
        return {"status": self.status, "answer": self.answer, **grade}

    def _program(
        self, stage: str, user: str
    ) -> Generator[Observation, str, tuple[dict[str, Any], tuple[str, str] | None] | None]:
        """Ask for a program and run its calls. Gives the trajectory's step, and the status and answer of `final`."""
        if not (asked := (yield from self._ask(stage, user))):
            return None
        reply, prompt = asked
        results: list[dict[str, Any]] = []
        draft = None
        for name, arguments in calls(reply["javascriptCode"]):
            if name == "query_catalog":
                results.append(self._session.query_catalog(arguments.get("id")))
            elif name == "execute_graphql":
                results.append(self._session.execute_graphql(arguments.get("query") or ""))
            else:  # an answer that the program computes is taken to be the last query's data
                data = next((json.dumps(result["data"]) for result in reversed(results) if "data" in result), "")
                draft = arguments.get("status") or "answered", arguments.get("answer") or data
                break
        step: dict[str, Any] = {"stage": stage, "author": "model", "prompt": prompt, "program": reply["javascriptCode"]}
        step["observation"] = json.dumps(results)[:8192]
        if any("errors" in result for result in results):
            step["is_error"] = True
        self.steps.append(step)
        return step, draft

    def _ask(
        self, stage: str, user: str
    ) -> Generator[Observation, str, tuple[dict[str, str], list[dict[str, str]]] | None]:
        """Ask a stage, and once more if the completion does not parse. Gives the reply and the prompt that got it."""
        system, keys = _SYSTEM[stage], _KEYS[stage]
        if (missing := self._prompt_bytes - len(system) - len(user)) > 0:
            system += ("\n" + _PADDING * (missing // len(_PADDING) + 1))[:missing]
        messages = [{"role": "system", "content": system}, {"role": "user", "content": user}]
        properties = {key: {"type": "string"} for key in keys}
        schema = {"type": "object", "properties": properties, "required": keys, "additionalProperties": False}
        wanted = {"type": "json_schema", "schema": {"name": "output", "strict": True, "schema": schema}}
        for _ in range(2):
            self._session.llm_calls += 1
            completion = yield {"stage": stage, "messages": messages, "functions": [], "response_format": wanted}
            try:
                reply = json.loads(completion)
            except (ValueError, RecursionError):
                reply = None
            if isinstance(reply, dict) and all(isinstance(reply.get(key), str) for key in keys):
                return reply, messages
            messages = [
                *messages,
                {"role": "assistant", "content": completion},
                {"role": "user", "content": f"That did not parse. Reply with only JSON, with {' and '.join(keys)}."},
            ]
        return None
