"""The Ax engine: `axllm`'s prompts, parser and re-asks, with real JavaScript, on the sandbox's worlds.

Ax's runtime has no limit on time or memory, so it is moved into processes that can be killed.
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Generator
from queue import SimpleQueue
from typing import Any

from . import _ax_worker
from ._agent import EXECUTOR_TURNS, STATUSES, TABLES, Agent, Messages, Observation, draft
from ._session import Session

try:
    import axllm
    import quickjs  # noqa: F401
    from axllm.runtime_quickjs import AxQuickJsCodeRuntime
except ImportError as error:
    raise ImportError(f"the ax engine cannot import {error.name}: pip install axllm==25.4.6 quickjs") from error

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
_MAX_TOOL_CALLS = 200  # in one turn
_MAX_MESSAGE_BYTES = 2**20
_OUT_OF_MEMORY = f"it needed more than {_ax_worker.MEMORY_MIB} MiB of memory, or crashed the JavaScript engine"


class AxAgent(Agent):
    """Ax expects to call its model and wait. So its loop runs on a thread, which waits there for each completion."""

    def __init__(self, session: Session, idle_workers: list[Worker], **options: Any) -> None:
        super().__init__(session, **options)
        self._runtime = Runtime(idle_workers, self._call_tool, self._on_turn)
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
        question = self._session.task.prompt
        context = {"_graphjin_discovery": self._session.query_catalog({"search": question})}
        try:
            agent = axllm.agent(_SIGNATURE, _OPTIONS).set_instruction(_INSTRUCTION)
            self._end_with(agent.forward(self, {"instruction": question, "context": context}, options))
        except _Abandoned:
            pass
        except NoWorker as error:
            self.fail("agent_error", str(error))
            self.status, self.failure = "", "transport_error"
        except axllm.AxAgentClarificationError as asked:
            self.status, self.answer = "needs_clarification", str(asked)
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
        result = {"help": _INSTRUCTION} if name == "graphql_help" else self._session.call(name, arguments)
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


class Runtime:
    """One episode's JavaScript, with the methods that Ax calls on a runtime and on its session.

    `call_tool(name, arguments)` serves the program's calls, and `on_turn(program, result)` is told of each program.
    """

    def __init__(
        self,
        idle_workers: list[Worker],
        call_tool: Callable[[str, object], object],
        on_turn: Callable[[str, dict[str, Any]], None],
    ) -> None:
        self._idle_workers, self._call_tool, self._on_turn = idle_workers, call_tool, on_turn
        self._worker: Worker | None = None
        self._set_up: list[tuple[str, object]] = []  # the requests that prepare a new worker for this episode
        self._snapshot: dict[str, Any] = {}

    def get_usage_instructions(self) -> str:
        return str(AxQuickJsCodeRuntime().get_usage_instructions())

    def create_session(self, variables: dict[str, Any], options: object = None) -> Runtime:
        self.close()
        self._set_up, self._snapshot = [("open", variables)], {}
        self._ready_worker()
        return self

    def patch_globals(self, snapshot: dict[str, Any], options: object = None) -> dict[str, Any]:
        with contextlib.suppress(_Stopped):  # The next worker then gets the patch.
            self._request(self._ready_worker(), "patch", snapshot)
        self._set_up.append(("patch", snapshot))
        return self._snapshot

    def execute(self, program: str, options: object = None) -> dict[str, Any]:
        try:
            result = self._request(self._ready_worker(), "execute", program)
        except _Stopped as stopped:
            error = f"The program was stopped: {stopped}. Variables from earlier turns are kept, but not functions."
            result = {"kind": "error", "is_error": True, "error_category": "runtime", "error": error}
        self._on_turn(program, result)
        return result

    def snapshot_globals(self, options: object = None) -> dict[str, Any]:
        return self._snapshot

    def inspect_globals(self, options: object = None) -> object:
        return self._snapshot.get("bindings", {})

    def close(self) -> None:
        if self._worker:
            self._idle_workers.append(self._worker)
        self._worker = None

    def _ready_worker(self) -> Worker:
        """A live worker that holds the episode's variables. A failure here is never the program's doing."""
        if self._worker and self._worker.is_alive():
            return self._worker
        variables = {"bindings": self.inspect_globals()}
        while not (self._worker and self._worker.is_alive()):
            if self._worker:
                self._worker.close()
            try:
                self._worker = self._idle_workers.pop()
            except IndexError:
                self._worker = Worker()
        try:
            for action, argument in [*self._set_up, ("patch", variables)]:
                self._request(self._worker, action, argument)
        except _Stopped:
            raise NoWorker("the process for JavaScript did not start") from None
        return self._worker

    def _request(self, worker: Worker, action: str, argument: object) -> dict[str, Any]:
        try:
            reply = worker.exchange([action, argument])
            for _ in range(_MAX_TOOL_CALLS):
                if "tool" not in reply:
                    break
                reply = worker.exchange(self._call_tool(reply["tool"], reply["arguments"]))
            if "tool" in reply:
                raise _Stopped(f"it called tools more than {_MAX_TOOL_CALLS} times")
            if "failed" in reply:
                raise _Stopped(f"its result could not be read ({reply['failed']})")
            result = reply["result"] if isinstance(reply["result"], dict) else {}
            # QuickJS throws null when it has no room left even for the error.
            if str(result.get("error")).startswith("InternalError: out of memory") or result.get("error") == "null":
                raise _Stopped(_OUT_OF_MEMORY)
        except BaseException:
            worker.close()
            raise
        self._snapshot = reply["snapshot"]
        return result


class Worker:
    """A process that runs `_ax_worker`. It serves one episode at a time, each in a new JavaScript context."""

    def __init__(self) -> None:
        environment = {name: os.environ[name] for name in ("LD_LIBRARY_PATH", "PYTHONHOME") if name in os.environ}
        try:
            self._process: Any = subprocess.Popen(
                [sys.executable, _ax_worker.__file__, str(os.getpid())],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=environment | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                start_new_session=True,  # Ctrl-C is for the sandbox, which then closes its workers.
                text=True,
            )
        except OSError as error:
            raise NoWorker(f"cannot start a process for JavaScript: {error}") from None

    def exchange(self, message: object) -> Any:
        with contextlib.suppress(BrokenPipeError):  # The read below then finds that the process has ended.
            print(json.dumps(message), file=self._process.stdin, flush=True)
        line = self._process.stdout.readline(_MAX_MESSAGE_BYTES)
        if len(line) == _MAX_MESSAGE_BYTES:
            raise _Stopped("its output and variables are too large")
        if not line.endswith("\n"):
            if self._process.wait() == -signal.SIGKILL:  # No limit of ours sends this signal.
                raise NoWorker("the process for JavaScript was killed")
            timed_out = self._process.returncode == -signal.SIGPROF
            raise _Stopped(f"it ran for more than {_ax_worker.CPU_SECONDS} s" if timed_out else _OUT_OF_MEMORY)
        try:
            return json.loads(line)
        except RecursionError:
            raise _Stopped("its output and variables are nested too deeply") from None

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def close(self) -> None:
        self._process.kill()
        with contextlib.suppress(OSError), self._process:  # Leaving the block closes the pipes, and waits.
            pass


class NoWorker(BaseException):
    """No process can run JavaScript. Ax would show an ordinary exception to the model, as the program's error."""


class _Abandoned(BaseException):
    """Unwinds Ax's loop, which would retry after an ordinary exception."""


class _Stopped(Exception):
    """The worker cannot go on. The message says which limit the program passed."""


def _text(message: dict[str, Any]) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
