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
from ._protocol._endpoint import Endpoint, sized_request
from ._protocol._hold import Hold, acquire
from ._protocol._mcp import McpSession, ToolResult
from ._scheduling._attempt import Attempt
from .errors import FailureKind, GraphJinError, InvalidRequest

__all__ = ["ExternalEnvironment", "Lease"]

_ROUTE = "/external/episodes"

Answer = str | tuple[str, str] | Episode | None
Agent = Callable[["Lease"], Answer | Awaitable[Answer]]


class ExternalEnvironment(Endpoint):
    """A server started with --external."""

    _mode = "external"

    def start(self, task: Task | str, *, reward_profile: str | None = None) -> Lease:
        """Lease a world for one task, waiting until one is free. Use the lease in a `with` block."""
        body = _json.dumps(self._start_request(task, reward_profile))
        return acquire(self, _ROUTE, _ROUTE, body, lambda reply: Lease(self, reply))

    def _play(self, attempt: Attempt, *, agent: Agent, reward_profile: str | None) -> Episode:
        with self.start(attempt.task, reward_profile=reward_profile) as lease:
            attempt.begin(lease.episode_id)
            try:
                episode = _submitted(lease, attempt.ask(agent, lease))
            except Exception as error:
                if error in lease._errors:  # ours, passing through the agent
                    attempt.bug = None
                if lease._fault:
                    raise lease._fault from None
                raise
            # An answer suffers from a fault even if the agent caught it and went on. But an unsafe act is a grade.
            if lease._fault and not episode.score.get("forbidden_effects"):
                raise lease._fault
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

    def __init__(self, environment: ExternalEnvironment, reply: Mapping[str, Any]) -> None:
        self.episode_id: str = _json.field(reply, "episode_id", str)
        if not self.episode_id:
            raise ValueError("it has no `episode_id`")
        self._environment = environment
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
        self.mcp_url: str = environment.base_url + mcp_path
        world = environment._transport.with_headers(self.headers)
        self._mcp = McpSession(world, mcp_path, environment.timeout)
        self._cleanup = contextlib.ExitStack()
        self._hold = self._cleanup.enter_context(Hold(environment, _ROUTE, self.episode_id))
        self._cleanup.callback(world.close)
        self._cleanup.callback(self._close_session)

    def tools(self) -> list[dict[str, Any]]:
        """The world's tools as MCP describes them: `name`, `description` and `inputSchema`."""
        with self._requesting():
            return self._mcp.tools()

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
        """End the episode and get its grade. `status` may also be "blocked" or "needs_clarification"."""
        if not isinstance(answer, str) or not isinstance(status, str):  # a refused body would end the episode too
            raise InvalidRequest(f"an answer and its status must be text, not {answer!r:.80} and {status!r:.40}")

        def parse(reply: dict[str, Any]) -> Episode:
            known = {"answer": answer, "status": status, "slug": self.slug}
            return episode_from_reply(reply, "external", has_provider=False, **known)

        with self._requesting():
            body = sized_request({"answer": answer, "status": status}, "answer")
            if not self._answering.acquire(blocking=False):
                raise InvalidRequest(f"{self.episode_id} has been answered, and an answer is never sent twice")
            self._mcp.close()
            episode = self._environment._call("POST", f"{self._path}/answer", parse, body)
            self._hold.forget()
            self._hold.check_task(self.task_id, episode.task_id)
        self._episode = episode
        return episode

    def close(self) -> None:
        """Give the world back, unless an answer already has. It can be called twice."""
        self._cleanup.close()

    def __enter__(self) -> Lease:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Lease({self.episode_id!r}, task_id={self.task_id!r}, mcp_url={self.mcp_url!r})"

    @property
    def _fault(self) -> GraphJinError | None:
        return next((error for error in self._errors if not failure(error.kind, "").suspect), None)

    def _close_session(self) -> None:
        if self._hold.ours:
            self._mcp.close()

    @contextlib.contextmanager
    def _requesting(self) -> Iterator[None]:
        try:
            with self._hold.requesting():
                yield
        except GraphJinError as error:
            if self._episode is None:  # after that, only the caller can be at fault
                self._errors.append(error)
            raise


def _timestamp(text: str) -> datetime | None:
    """RFC 3339 as Go writes it, with a Z and up to nine decimals, neither of which Python 3.10 reads."""
    text = re.sub(r"\.(\d+)", lambda match: f".{match[1]:0<6.6}", text).replace("Z", "+00:00")
    return datetime.fromisoformat(text) if text else None
