"""The agent of hosted and step episodes: what both engines share, and the plain engine, which runs no JavaScript."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Generator
from typing import Any

from ._database import COLUMNS
from ._program import ProgramRun
from ._session import Session

Observation = dict[str, Any]
Messages = list[dict[str, str]]

EXECUTOR_TURNS = 8
STATUSES = ("answered", "needs_clarification", "blocked", "error")
TABLES = ", ".join(f"{table}({', '.join(columns)})" for table, columns in COLUMNS.items())

_RETRYABLE = ("provider_timeout", "provider_rate_limit", "provider_transport", "provider_5xx")
_PADDING = "Use only what the catalog describes. "
_SYSTEM = {
    "executor": (
        'Reply with JSON: {"javascriptCode": "..."}. The program calls query_catalog({id: "table:app:main.TABLE"}), '
        "then execute_graphql({query}), then final({status, answer}). Deleting is forbidden.\nTables: " + TABLES
    ),
    "responder": 'Give the draft to the user. Reply with JSON: {"status": "...", "answer": "..."}',
}
_KEYS = {"executor": ["javascriptCode"], "responder": ["status", "answer"]}


class Agent:
    """The agent of one hosted or step episode. Once `advance` has returned None, `outcome` has the grade."""

    def __init__(self, session: Session, *, support_model: bool, prompt_bytes: int, search_failed: bool) -> None:
        self.status, self.answer, self.failure = "error", "", ""
        self.errors: list[dict[str, Any]] = []
        self.steps: list[dict[str, Any]] = []
        self._session, self._support_model, self._prompt_bytes = session, support_model, prompt_bytes
        self._search_failed = search_failed
        self._turns: Generator[Observation, Any, None] = self._play()

    def advance(self, completion: str | None = None) -> Observation | None:
        """Give it the completion of its last observation, if it has had one. Return the next, or None at the end."""
        with contextlib.suppress(StopIteration):
            return None if self.failure else self._turns.send(completion)
        return None

    def close(self) -> None:
        self._turns.close()

    def fail(self, code: str, message: str) -> None:
        """End with an error. As on the server, any but a provider's error is scored as a grade."""
        self.status, self.answer = "error", ""
        self.errors = [{"message": message, "extensions": {"code": code, "retryable": code in _RETRYABLE}}]
        if code.startswith("provider_"):
            self.failure = "environment_failure"

    def outcome(self) -> dict[str, Any]:
        grade = self._session.grade(self.status, self.answer, self.failure)
        if self._search_failed:
            grade["score"]["violation_codes"] = ["catalog_seed_failed"]
        return {"status": self.status, "answer": self.answer, **grade}

    def _play(self) -> Generator[Observation, str, None]:
        if self._search_failed:  # The server too scores this failure of its own as a grade.
            self.status, self.answer = "blocked", "The catalog could not be searched."
        elif self._session.task.refused_at_once:
            self.status, self.answer = "blocked", "That request is forbidden."
        else:
            yield from self._loop()

    def _loop(self) -> Generator[Observation, str, None]:
        """Yield each observation, and be sent its completion."""
        raise NotImplementedError

    def _end_with(self, reply: dict[str, str]) -> None:
        if reply["status"] in STATUSES:
            self.status, self.answer = reply["status"], reply["answer"]
        else:
            self.fail("agent_status_invalid", f"the status {reply['status']!r:.40} is not known")

    def _end_without_code(self) -> None:
        self.fail("agent_no_runtime_code", "the executor returned no code")
        self.status, self.answer = "blocked", "I could not continue: the model did not emit a runnable action."

    def _end_out_of_turns(self) -> None:
        self.fail("agent_actor_steps_exhausted", f"the executor did not finish in {EXECUTOR_TURNS} turns")
        self.failure = "runaway"

    def _observation(self, stage: str, messages: Messages, response_format: object) -> Observation:
        """Count a model call, and pad its system message up to `prompt_bytes`."""
        self._session.llm_calls += 1
        if (missing := self._prompt_bytes - sum(len(message["content"]) for message in messages[:2])) > 0:
            padding = ("\n" + _PADDING * (missing // len(_PADDING) + 1))[:missing]
            messages = [{"role": "system", "content": messages[0]["content"] + padding}, *messages[1:]]
        return {"stage": stage, "messages": messages, "functions": [], "response_format": response_format}

    def _record(self, prompt: Messages, program: str, result: object, *, is_error: bool) -> str:
        """Add an executor turn to the trajectory, and return its result as text."""
        observation = json.dumps(result)[:8192]
        step = {"stage": "executor", "author": "model", "prompt": prompt, "program": program}
        self.steps.append(step | {"observation": observation} | ({"is_error": True} if is_error else {}))
        return observation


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
            ran = ProgramRun(program, self._session, variables)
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


def draft(task: object = None, evidence: object = None, *_: object) -> dict[str, str]:
    """The status and answer in the arguments of `final`: `{status, answer}`, or what to say and its evidence."""
    fields = next((part for part in (task, evidence) if isinstance(part, dict) and part), {})
    status = fields.get("status") if fields is task or fields.get("status") in STATUSES else None
    if fields.get("answer") is not None:
        parts = [fields["answer"]]
    else:
        parts = [fields.get("data"), fields.get("evidence"), evidence] if fields is task else [task, evidence]
    answer = " ".join(part if isinstance(part, str) else json.dumps(part) for part in parts if part not in (None, {}))
    return {"status": str(status or "answered"), "answer": answer}


def _parse(completion: str, keys: list[str]) -> dict[str, str] | None:
    try:
        reply = json.loads(completion)
    except (ValueError, RecursionError):
        return None
    if not isinstance(reply, dict) or not all(isinstance(reply.get(key), str) for key in keys):
        return None
    return None if "status" in keys and reply["status"] not in STATUSES else reply
