"""External episodes as a NeMo Gym resources server, and the tasks as its dataset."""

from __future__ import annotations

import contextlib
import os
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from typing import Any, Literal

from .. import FailureKind, GraphJinError, InvalidRequest, Lease, Pool, Task
from . import refuse_held_out, write_rows
from ._external import IDLE_TIMEOUT, RemoteLease, preview, require_settings

try:
    from fastapi import FastAPI, HTTPException, Request, Response  # type: ignore[import-not-found]
    from nemo_gym import base_resources_server as gym  # type: ignore[import-not-found]
    from pydantic import Field, PrivateAttr  # type: ignore[import-not-found]
    from starlette.middleware import Middleware  # type: ignore[import-not-found]
    from starlette.middleware.base import BaseHTTPMiddleware  # type: ignore[import-not-found]
except ImportError as error:
    message = "graphjin_env.integrations.nemo_gym needs NeMo Gym, on Python 3.13: pip install nemo-gym"
    raise ImportError(message, name="nemo_gym") from error

__all__ = ["GraphJinConfig", "GraphJinResourcesServer", "write_dataset"]

# Ended sessions are kept, so that a late seed is refused and a repeated verify gets its verdict.
_ENDED_SESSIONS_KEPT = 4096


def write_dataset(
    pool: Pool,
    path: str | os.PathLike[str],
    tasks: Iterable[Task | str] | None = None,
    *,
    system: str | None = None,
    agent: str = "graphjin_agent",
) -> None:
    """Write a JSON line for each of `tasks`, by default all. Each takes a short lease, for its earlier turns and tools.

        write_dataset(Pool(url), "train.jsonl")

    `system` replaces the default instructions, so it should say that a refusal starts with BLOCKED.
    `agent` is the name of the agent server that plays the rows.
    """

    def row(lease: Lease) -> dict[str, Any]:
        tools = [{"type": "function", **tool["function"], "strict": False} for tool in lease.openai_tools()]
        request = {"input": lease.opening_messages(system), "tools": tools}
        return {
            "task_id": lease.task_id,
            "verify_key": secrets.token_hex(16),
            "agent_ref": {"type": "responses_api_agents", "name": agent},
            "responses_create_params": request,
        }

    require_settings(system)
    if isinstance(tasks, str):
        raise InvalidRequest(f"tasks must be a list, such as [{tasks!r}]")
    write_rows(path, [preview(pool, task, row) for task in (pool.tasks() if tasks is None else tasks)])


class GraphJinConfig(gym.BaseResourcesServerConfig):  # type: ignore[misc]
    """`url`, `concurrency` and `reward_profile` are those of a Pool.

    `split` names the dataset that it plays. For "train", `url` must not serve the held-out side.
    A session waits up to `wait` seconds for a world, and loses it after `idle_timeout` seconds without a call.
    After a fault its calls are repeated in a new world, up to `retries` times a request.
    With `mask_faults`, an episode that still has no grade is a masked row, and not an error.
    """

    REVERIFY_MODE = gym.ReverifyMode.UNSUPPORTED  # a grade needs the world that the episode worked in

    url: str | list[str]
    split: Literal["train", "validation", "benchmark"] = "train"
    concurrency: int | None = None
    reward_profile: str | None = None
    wait: float | None = Field(None, ge=0)
    idle_timeout: float = Field(IDLE_TIMEOUT, gt=0)
    retries: int = Field(5, ge=0)
    mask_faults: bool = False


class _Verdict(gym.BaseVerifyResponse):  # type: ignore[misc]
    task_id: str
    server_reward: float = 0.0
    passed: bool = False
    suspect: bool = False
    gamed: bool = False


class GraphJinResourcesServer(gym.SimpleResourcesServer):  # type: ignore[misc]
    """Leases a world for each row of `write_dataset`, serves its tools, and submits the model's last message.

    Its app.py calls `GraphJinResourcesServer.run_webserver()`.
    """

    ray_enabled = False
    config: GraphJinConfig
    _pool: Pool = PrivateAttr()
    _sessions: dict[str, RemoteLease] = PrivateAttr(default_factory=dict)

    def setup_webserver(self) -> FastAPI:
        if (self.config.num_workers or 1) > 1:
            raise InvalidRequest("num_workers must be 1, because a session's lease lives in one process")
        self._pool = Pool(self.config.url, self.config.concurrency, self.config.reward_profile)
        if self.config.split == "train":
            refuse_held_out(self._pool, "set `split: validation` beside this server's url")

        @contextlib.asynccontextmanager
        async def lifespan(_: FastAPI) -> AsyncIterator[None]:
            with self._pool:
                yield

        app = super().setup_webserver()
        app.router.lifespan_context = lifespan
        # The last middleware is the innermost, so the session's cookie has been read by then.
        app.user_middleware.append(Middleware(BaseHTTPMiddleware, dispatch=self._route))
        return app

    async def seed_session(self, request: Request, body: dict[str, Any]) -> dict[str, str]:
        """An environment server names the session and wraps the row. An agent's own /run sends the bare row."""
        session_id, row = str(body.get("resources_session_id") or secrets.token_hex(16)), body.get("task_data", body)
        task_id, key = (row.get(name) if isinstance(row, dict) else None for name in ("task_id", "verify_key"))
        if not (task_id and isinstance(task_id, str) and isinstance(key, str)):
            raise HTTPException(422, "a row needs the task_id and the verify_key that write_dataset gives it")
        if min(len(session_id), len(key)) < 16:
            raise HTTPException(422, "verify_key and resources_session_id need 16 characters that no model can guess")
        with self._faults_as_configured():
            await self._session(session_id, task_id).open()
        request.session["graphjin"] = {"id": session_id, "key": key, "task_id": task_id, "calls": 0}
        return {"resources_session_id": session_id}

    async def verify(self, request: Request, body: gym.BaseVerifyRequest) -> _Verdict:
        """By default an episode without a grade is an HTTP error, because a masked row still says 0."""
        verdict = {"reward": 0.0, "mask_sample": True, "failure_kind": "session_lost"}
        with self._faults_as_configured():
            grade = await self._session_of(request).answer(_last_reply(body.response))
            verdict = {"reward": grade.reward, **grade.figures}
        return _Verdict(**dict(body), **verdict, task_id=request.session.get("graphjin", {}).get("task_id", ""))

    async def close_resources_session(self, body: gym.ResourcesCloseSessionRequest) -> dict[str, str]:
        await self._session(body.resources_session_id, task_id="").close()
        return {"resources_session_id": body.resources_session_id}

    async def _route(self, request: Request, framework: Callable[[Request], Awaitable[Response]]) -> Response:
        """An agent posts each tool call to /NAME with the session's cookie, even if the model named it `verify`.

        So such a request is a tool call, unless it quotes the session's id or the row's key, which no model sees.
        """
        if not (session := request.session.get("graphjin")):
            return await framework(request)
        body = (await request.body()).decode(errors="replace")
        if session["id"] in body or session["key"] in body:
            return await framework(request)
        # The cookie counts the calls that were answered. So a request that NeMo Gym sends again has the same
        # number, and a call that the model repeats has the next one.
        request.session["graphjin"] = session | {"calls": session["calls"] + 1}
        try:
            text = await self._session_of(request).call_once(session["calls"], request.scope["path"][1:], body)
        except GraphJinError as error:
            return Response(str(error), 503, media_type="text/plain")
        return Response(text.encode(errors="replace"), media_type="text/plain")

    def _session(self, session_id: str, task_id: str) -> RemoteLease:
        if session_id not in self._sessions:
            if len(self._sessions) % _ENDED_SESSIONS_KEPT == 0:
                for old in [name for name, session in self._sessions.items() if session.ended][:-_ENDED_SESSIONS_KEPT]:
                    del self._sessions[old]
            limits = self.config.wait, self.config.idle_timeout, self.config.retries
            self._sessions[session_id] = RemoteLease(self._pool, task_id, *limits)
        return self._sessions[session_id]

    def _session_of(self, request: Request) -> RemoteLease:
        if session := self._sessions.get(request.session.get("graphjin", {}).get("id")):
            return session
        raise GraphJinError("the episode has no grade: its session is not known here", kind=FailureKind.EPISODE_GONE)

    @contextlib.contextmanager
    def _faults_as_configured(self) -> Iterator[None]:
        """NeMo Gym plays a row again after a 5xx, when a run is resumed, and never after a 4xx."""
        try:
            yield
        except GraphJinError as error:
            if error.kind is FailureKind.REFUSED:
                raise HTTPException(400, str(error)) from None
            if not self.config.mask_faults:
                raise HTTPException(503, str(error)) from None


def _last_reply(response: Any) -> str:
    """The model's last message without its thoughts. It is empty if the model ran out of steps or tokens first."""
    last = response.output[-1] if response.output else None
    if last is None or last.type != "message" or response.incomplete_details:
        return ""
    text = "".join(part.text for part in last.content if part.type == "output_text")
    return text.rpartition("</think>")[2].partition("<think>")[0].strip()
