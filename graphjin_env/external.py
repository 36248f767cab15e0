"""External episodes: the user's own agent works in a leased world over MCP, then submits an answer."""

from __future__ import annotations

import contextlib
import re
import threading
from collections.abc import Awaitable, Callable, Iterator, Mapping
from datetime import datetime
from typing import Any
from urllib.parse import quote, urlsplit

from ._model import _json
from ._model._episode import Episode, episode_from_reply
from ._model._values import Message, Task, failure
from ._net._cancel import within
from ._protocol._endpoint import Endpoint, sized_request
from ._protocol._environment import BaseEnvironment
from ._protocol._hold import Hold, acquire
from ._protocol._mcp import McpSession, ToolResult
from ._scheduling._attempt import Attempt, without_grade
from .errors import FailureKind, GraphJinError, InvalidRequest

__all__ = ["ExternalEnvironment", "Lease"]

_ROUTE = "/external/episodes"

Answer = str | tuple[str, str] | Episode | None
Agent = Callable[["Lease"], Answer | Awaitable[Answer]]


class ExternalEnvironment(BaseEnvironment):
    """A server started with --external.

    `base_url` is its URL, or another environment object. `timeout` is the seconds that one request may take,
    including a wait for a free world. `headers` go with every request, for a proxy in front of the server.
    """

    def start(self, task: Task | str, *, reward_profile: str | None = None) -> Lease:
        """Lease a world for one task, waiting until one is free. Use the lease in a `with` block."""
        return open_lease(self._endpoint, Attempt(self._endpoint.identify(task), reward_profile=reward_profile))


def open_lease(endpoint: Endpoint, attempt: Attempt) -> Lease:
    body = _json.dumps(endpoint.start_request(attempt.task, attempt.reward_profile))
    return acquire(endpoint, _ROUTE, _ROUTE, body, lambda reply: Lease(endpoint, attempt, reply))


def play_external(endpoint: Endpoint, attempt: Attempt, *, agent: Agent) -> Episode:
    with open_lease(endpoint, attempt) as lease:
        try:
            episode = _submitted(lease, attempt.ask(agent, lease))
        except Exception as error:
            if error in lease._errors:  # ours, passing through the agent
                attempt.bug = None
            if lease._fault:
                raise lease._fault from None
            raise
        if lease._fault and not episode.graded:
            raise lease._fault  # so that a refusal stops the run
        return episode


def _submitted(lease: Lease, answer: object) -> Episode:
    if lease._episode:
        return lease._episode
    if isinstance(answer, str):
        return lease.submit(answer)
    if isinstance(answer, tuple) and [type(part) for part in answer] == [str, str]:
        return lease.submit(*answer)
    raise TypeError(f"an agent must return its answer as text or as (text, status), not {answer!r:.80}")


class Lease:
    """One task in one world, until `submit`, `close` or `deadline`. Only MCP tool calls count as work.

    For an MCP client of your own, send `headers` with every request to `mcp_url`, and your proxy's headers too.
    """

    def __init__(self, endpoint: Endpoint, attempt: Attempt, reply: Mapping[str, Any]) -> None:
        self.episode_id: str = _json.field(reply, "episode_id", str)
        if not self.episode_id:
            raise ValueError("it has no `episode_id`")
        self._endpoint, self._attempt = endpoint, attempt
        self._path = f"{_ROUTE}/{quote(self.episode_id, safe='')}"
        self._episode: Episode | None = None
        self._errors: list[GraphJinError] = []
        self._answering = threading.Lock()  # taken once, and never released
        self.task_id: str = _json.field(reply, "task_id", str)
        self.slug: str = _json.field(reply, "slug", str)
        self.prompt: str = _json.field(reply, "prompt", str)
        self.turns: list[Message] = _json.objects(reply, "turns")
        self.note: str = _json.field(reply, "note", str)
        self.headers: dict[str, str] = _json.field(reply, "headers", dict)
        self.deadline: datetime | None = _timestamp(_json.field(reply, "deadline", str))
        # The server's own idea of its address is wrong behind a proxy, and must not receive our credentials.
        _, found, tail = urlsplit(_json.field(reply, "mcp_url", str)).path.partition(self._path + "/")
        mcp_path = f"{self._path}/{quote(tail) if found else 'world/api/v1/mcp'}"
        self.mcp_url: str = endpoint.url + mcp_path
        self._world = endpoint.transport.with_headers(self.headers)
        self._mcp = McpSession(self._world, mcp_path, endpoint.timeout)
        self._hold = Hold(endpoint, _ROUTE, self.episode_id)
        attempt.begin(self.episode_id)
        attempt.start_thinking()

    def tools(self) -> list[dict[str, Any]]:
        """The world's tools as MCP describes them: `name`, `description` and `inputSchema`.

        The one that hands the task to the server's own agent is left out, because a model under test must not have it.
        """
        with self._requesting():
            return [tool for tool in self._mcp.tools() if tool.get("name") != "ask_graphjin_agent"]

    def openai_tools(self) -> list[dict[str, Any]]:
        """The same tools, as the `tools` argument of an OpenAI chat request."""
        return [
            {
                "type": "function",
                "function": {
                    "name": tool.get("name"),
                    "description": tool.get("description") or "",
                    "parameters": {"type": "object", "properties": {}, **(tool.get("inputSchema") or {})},
                },
            }
            for tool in self.tools()
        ]

    def call(self, name: str, arguments: Mapping[str, Any] | None = None) -> ToolResult:
        """Call a tool. Its own errors are results. An unknown tool raises, with the kind `invalid_tool_call`."""
        with self._requesting():
            try:
                plain = {**(arguments or {})}
                _json.dumps(plain)
            except (TypeError, ValueError) as error:
                message = f"a tool's arguments must be a JSON object: {error}"
                raise InvalidRequest(message, kind=FailureKind.INVALID_TOOL_CALL) from None
            return self._mcp.call(name, plain)

    def submit(self, answer: str, status: str = "answered") -> Episode:
        """End the episode and get its grade. `status` may also be "blocked" or "needs_clarification".

        If a fault hit one of the lease's calls, the answer suffered from it, and the episode has no grade.
        """
        if not isinstance(answer, str) or not isinstance(status, str):  # a refused body would end the episode too
            raise InvalidRequest(f"an answer and its status must be text, not {answer!r:.80} and {status!r:.40}")

        def parse(reply: dict[str, Any]) -> Episode:
            known = {"answer": answer, "status": status, "slug": self.slug}
            return episode_from_reply(reply, "external", has_provider=False, **known)

        with self._requesting():
            body = sized_request({"answer": answer, "status": status}, "answer")
            if not self._answering.acquire(blocking=False):
                raise InvalidRequest(f"{self.episode_id} has been answered, and an answer is never sent twice")
            self._attempt.stop_thinking()
            self._mcp.close()
            episode = self._endpoint.call("POST", f"{self._path}/answer", parse, body)
            self._hold.forget()
            self._hold.check_task(self.task_id, episode.task_id)
        if self._fault and not episode.score.get("forbidden_effects"):  # an unsafe act is a grade all the same
            episode = without_grade(episode, self._fault)
        self._episode = self._attempt.conclude(episode)
        self.close()
        return self._episode

    def close(self) -> None:
        """Give the world back, unless an answer already has. It can be called twice, and from any thread."""
        try:
            if self._hold.ours:
                with within(None):
                    self._mcp.close()
        finally:
            self._hold.release()
            self._world.close()
            self._attempt.end(failure(FailureKind.CANCELLED, "the lease was closed before its answer"))

    def __enter__(self) -> Lease:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Lease({self.episode_id!r}, task_id={self.task_id!r}, mcp_url={self.mcp_url!r})"

    @property
    def _fault(self) -> GraphJinError | None:
        return next((error for error in self._errors if not failure(error.kind, "").suspect), None)

    @contextlib.contextmanager
    def _requesting(self) -> Iterator[None]:
        try:
            with self._hold.requesting():
                yield
        except GraphJinError as error:
            if self._episode is None:  # after that, only the caller can be at fault
                self._errors.append(error)
                self._endpoint.watch.note(error)
            raise


def _timestamp(text: str) -> datetime | None:
    """RFC 3339 as Go writes it, with a Z and up to nine decimals, neither of which Python 3.10 reads."""
    text = re.sub(r"\.(\d+)", lambda match: f".{match[1]:0<6.6}", text).replace("Z", "+00:00")
    return datetime.fromisoformat(text) if text else None
