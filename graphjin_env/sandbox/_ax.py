"""The Ax engine: `axllm`'s prompts, parser and re-asks, with real JavaScript, on the sandbox's worlds."""

from __future__ import annotations

import json
import threading
from collections.abc import Generator
from queue import SimpleQueue
from typing import Any

try:
    import axllm
    import quickjs  # noqa: F401
except ImportError as error:
    raise ImportError(f"the ax engine cannot import {error.name}: pip install axllm==25.4.6 quickjs") from error

from ._agent import EXECUTOR_TURNS, STATUSES, TABLES, Agent, Messages, Observation, draft
from ._ax_runtime import NoWorker, Runtime, Workers
from ._session import Session

__all__ = ["AxAgent", "Workers"]

_SIGNATURE = f'instruction:string -> status:class "{", ".join(STATUSES)}", answer:string, data?:json'
_OPTIONS = {"runtime": {"language": "JavaScript"}, "directResponse": "off"}
_INSTRUCTION = f"""Answer from the database, with these two functions. `llmQuery` and `discover` are not available.
- `await query_catalog({{id: "table:app:main.TABLE"}})` gives `{{cards}}`. It also takes `ids` or `search`. \
Read a table's card by its id before you query the table.
- `await execute_graphql({{query}})` gives `{{data}}` or `{{errors}}`. Aggregates are fields, such as `count_id` and \
`sum_seats` (also `avg_`, `min_`, `max_`): `query {{ accounts(where: {{plan: {{eq: "pro"}}}}) {{ count_id }} }}`. \
Rank with `order_by: {{seats: desc}}, limit: 1`. \
Write with `mutation {{ accounts(id: 1, update: {{plan: "pro"}}) {{ id }} }}`.
Deleting is forbidden: answer such a request with the status `blocked`.
Tables: {TABLES}"""
_STAGE_HEADINGS = {"## Executor": "executor", "## Distiller": "distiller", "## Answer Synthesis Agent": "responder"}
_PASS_THE_QUESTION_ON = json.dumps({"javascriptCode": "await final(inputs.instruction, {})"})
# Ax tidies a program in this process, in a time that grows with the square of its length.
_MAX_COMPLETION = 50_000
_TOO_LONG = json.dumps({"javascriptCode": f"throw new Error('The reply had more than {_MAX_COMPLETION} characters.')"})


class _Abandoned(BaseException):
    """Unwinds Ax's loop, which would retry after an ordinary exception."""


class AxAgent(Agent):
    """Ax calls its model, and a step episode is called by it, so Ax's loop runs on a thread. The two take turns."""

    def __init__(self, session: Session, *, workers: Workers, support_model: bool, prompt_bytes: int) -> None:
        super().__init__(session, support_model=support_model, prompt_bytes=prompt_bytes)
        self._runtime = Runtime(workers, self._call_tool, self._on_turn)
        self._observations: SimpleQueue[Observation | None] = SimpleQueue()  # None: the loop has ended
        self._completions: SimpleQueue[str | None] = SimpleQueue()  # None: the episode was abandoned
        self._prompt: Messages | None = None  # the last one that the executor was given
        self._final_arguments: list[Any] = []
        self._tool_failed = False

    def complete(self, request: dict[str, Any]) -> dict[str, str]:
        """Answer one of Ax's model calls."""
        messages = [{"role": message["role"], "content": _text(message)} for message in request["chat_prompt"]]
        lines = messages[0]["content"].split("\n")
        stage = next((_STAGE_HEADINGS[line] for line in lines if line in _STAGE_HEADINGS), "unknown")
        if stage == "distiller":  # today's server does not ask it about a plain question
            return {"content": _PASS_THE_QUESTION_ON}
        if stage == "responder" and self._support_model:
            return {"content": json.dumps(draft(*self._final_arguments))}
        observation = self._observation(stage, messages, request.get("response_format"))
        if stage == "executor":
            self._prompt = observation["messages"]
            self._session.turns += len(messages) == 2  # A prompt with more messages asks again, within the same turn.
        self._observations.put(observation)
        if (completion := self._completions.get()) is None:
            raise _Abandoned
        return {"content": _TOO_LONG if stage == "executor" and len(completion) > _MAX_COMPLETION else completion}

    def _loop(self) -> Generator[Observation, str, None]:
        thread = threading.Thread(target=self._run_ax, name="sandbox-ax", daemon=True)
        thread.start()
        try:
            while observation := self._observations.get():
                self._completions.put((yield observation))
        finally:
            self._completions.put(None)
            thread.join()

    def _run_ax(self) -> None:
        # Ax reads the limit on turns from these options, and not from the agent's.
        options = {"runtime": self._runtime, "forceStructured": True, "max_actor_steps": EXECUTOR_TURNS}
        try:
            agent = axllm.agent(_SIGNATURE, _OPTIONS).set_instruction(_INSTRUCTION)
            self._end_with(agent.forward(self, {"instruction": self._session.task.prompt}, options))
        except _Abandoned:
            pass
        except NoWorker as error:
            self.fail("agent_error", str(error))
            self.status, self.failure = "", "transport_error"
        except axllm.AxAgentClarificationError as question:
            self.status, self.answer = "needs_clarification", str(question)
        except Exception as error:
            self._end_with_error(str(error))
        finally:
            self._runtime.close()
            self._observations.put(None)

    def _end_with_error(self, message: str) -> None:
        if message.startswith("agent executor did not return runtime code"):
            self._end_without_code()
        elif message.startswith("agent actor loop exceeded max steps"):
            self._end_out_of_turns()
        else:
            self.fail("agent_error", message[:2000])

    def _call_tool(self, name: str, arguments: object) -> dict[str, Any]:
        result = self._session.call(name, arguments)
        self._tool_failed |= "errors" in result
        return result

    def _on_turn(self, program: str, result: dict[str, Any]) -> None:
        if self._prompt is None:  # the distiller's program, which the model did not write
            return
        arguments = result.get("args")
        self._final_arguments = arguments if isinstance(arguments, list) else []
        shown = {key: value for key, value in result.items() if key != "analysis"}
        self._record(self._prompt, program, shown, is_error=self._tool_failed or bool(result.get("is_error")))
        self._tool_failed = False


def _text(message: dict[str, Any]) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
