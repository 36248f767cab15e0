"""The sandbox's routes."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime, timezone
from functools import cache, partial
from pathlib import Path
from typing import Any

from . import _hosted
from ._agent import Agent, PlainAgent
from ._database import COLUMNS, seed_script
from ._mcp import McpEndpoint
from ._pool import CATALOG_FAULT, FAULTS, OpenEpisode, WorldPool
from ._session import PROFILES, Session
from ._solver import Solver
from ._tasks import digest, served, suite
from ._web import Refusal, Request, Response, WebServer

# For each engine, without external episodes and with them.
_REWARD_VERSIONS = {"plain": ("reward/v2", "reward/v3"), "ax": ("ax.reward/v3", "ax.reward/v4")}
_EPISODE_SECONDS = 300.0  # the real server's limit, whatever its timeouts say
_DATASET = {
    "catalog_hash": digest(repr(COLUMNS))[:16],
    "data_anchor": "2026-01-01",
    "seed_manifest_hash": digest(seed_script())[:16],
}
_BOOTS = itertools.count(os.getpid(), 37)
_OUTAGE = "provider_5xx", "HTTP 503: injected by the sandbox"
_NOTE = "Only MCP tool calls count as work. This is the sandbox: its rewards are not GraphJin scores."


class Sandbox(WebServer):
    """A stand-in for `graphjin env serve`, over real HTTP. docs/reference/sandbox.md describes each option.

    `policy` plays hosted episodes: the URL of an OpenAI-compatible endpoint, or a function like Solver (the default).
    `latency` is an episode's median, in seconds. `fault_rate` is the share of episodes that meet one of `faults`.
    `engine` is "plain", which follows only straight-line programs, or "ax", which needs `axllm` and runs JavaScript.
    `policy_key` is the bearer key for `policy`. With "", hosted episodes fail as on a server that has no key.
    """

    def __init__(
        self,
        pool: int = 2,
        *,
        step: bool = False,
        external: bool = False,
        listen: str = "127.0.0.1:0",
        split: str = "none",
        side: str = "train",
        step_timeout: float = 300.0,
        external_timeout: float = 600.0,
        support_model: bool = False,
        policy: _hosted.Policy | None = None,
        prompt_bytes: int = 0,
        latency: float = 0.0,
        fault_rate: float = 0.0,
        faults: Sequence[str] = FAULTS,
        seed: int = 0,
        engine: str = "plain",
        policy_key: str = "unused",
    ) -> None:
        if engine not in _REWARD_VERSIONS:
            raise ValueError(f"engine must be plain or ax, not {engine!r}")
        self._reward_version = f"graphjin-env.sandbox.{_REWARD_VERSIONS[engine][bool(external)]}"
        self._workers: list[Any] = []  # the Ax engine's idle processes
        self._new_agent: Callable[..., Agent] = PlainAgent
        if engine == "ax":
            from ._ax import AxAgent  # Only this engine needs third-party packages.

            self._new_agent = partial(AxAgent, idle_workers=self._workers)
        self._tasks = served(split, side)
        self._named = {name: task for task in self._tasks for name in (task.task_id, task.slug)}
        self._pool = WorldPool(pool, latency=latency, fault_rate=fault_rate, faults=faults, seed=seed)
        self._split, self._side = split, side
        self._policy, self._policy_key = policy or Solver(), policy_key
        self._step_timeout, self._external_timeout = step_timeout, external_timeout
        self._support_model, self._prompt_bytes = support_model, prompt_bytes
        self._modes = ["episodes", *["step"] * step, *["external"] * external]
        routes: list[tuple[str, str, str, Callable[..., Response]]] = [
            ("episodes", "GET", "/health", self._health),
            ("episodes", "GET", "/tasks", self._list_tasks),
            ("episodes", "POST", "/episodes", self._hosted_episode),
            ("step", "POST", "/step/reset", self._reset),
            ("step", "POST", "/step", self._step),
            ("step", "DELETE", "/(step)/([^/]+)", self._abandon),
            ("external", "POST", "/external/episodes", self._lease),
            ("external", "POST", "/external/episodes/([^/]+)/answer", self._answer),
            ("external", "*", "/external/episodes/([^/]+)/world/api/v1/mcp", self._mcp),
            ("external", "POST", "/external/episodes/([^/]+)/world/api/v1/graphql", self._ungraded_graphql),
            ("external", "DELETE", "/(external)/episodes/([^/]+)", self._abandon),
        ]
        self._routes = [route[1:] for route in routes if route[0] in self._modes]
        self._boot_ms = 1500 + next(_BOOTS) % 1000  # A real boot takes about 2 s, and never quite the same time.
        super().__init__(listen, self._respond, self._pool.reclaim)

    @property
    def worlds_in_use(self) -> int:
        return len(self._pool.episodes)

    @property
    def peak_worlds_in_use(self) -> int:
        return self._pool.peak

    def close(self) -> None:
        super().close()
        self._pool.close()  # Each episode gives its worker back as it ends.
        while self._workers:
            self._workers.pop().close()

    def _respond(self, request: Request) -> Response:
        for method, pattern, handler in self._routes:
            if match := re.fullmatch(pattern, request.path):
                if method not in (request.command, "*"):
                    raise Refusal(405, "method_not_allowed")
                return handler(request, *match.groups())
        return Response("404 page not found\n", 404)

    def _health(self, _: Request) -> Response:
        capabilities = {
            "drive_modes": self._modes,
            "pool": self._pool.size,
            "writes": True,
            "reactive": False,
            "resettable": True,
            "suite_source": "sandbox",
            "suite_fingerprint": digest("".join(task.task_id for task in suite()))[:16],
            "catalog_match": True,
            "split": self._split,
            "side": self._side,
            "freeze_time": f"{_DATASET['data_anchor']}T00:00:00Z",  # Nothing in the sandbox reads the clock.
            "boot_ms": self._boot_ms,
        }
        return Response(
            {
                "status": "ready",
                "workers": self._pool.size,
                "tasks": len(self._tasks),
                "dataset": _DATASET,
                "reward_version": self._reward_version,
                "reward_profile": "rl",
                "suite": {"version": "sandbox/v1", "seed": 7, "scale": len(suite())},
                "build": {"go": "none", "version": "sandbox", "binary_sha256": _source_digest()},
                "capabilities": capabilities,
            }
        )

    def _list_tasks(self, _: Request) -> Response:
        return Response({"tasks": [task.listing() for task in self._tasks], "count": len(self._tasks)})

    def _start(self, mode: str, request: Request) -> OpenEpisode:
        body = request.json()
        name = _text(body, "task_id") or _text(body, "slug")
        if not (task := self._named.get(name) if name else self._tasks[0]):
            raise Refusal(404, "unknown_task", f"no task is named {name}")
        if (profile := _text(body, "reward_profile") or "rl") not in PROFILES:
            raise Refusal(400, "invalid_reward_profile", f"unknown reward profile {profile}")
        return self._pool.start(mode, task, profile, request)

    def _agent(self, episode: OpenEpisode) -> Agent:
        options = {"support_model": self._support_model, "prompt_bytes": self._prompt_bytes}
        return self._new_agent(episode.session, **options, search_failed=episode.fault == CATALOG_FAULT)

    @contextlib.contextmanager
    def _working_on(self, episode: OpenEpisode, *, wait: bool = True) -> Iterator[None]:
        """The world is not taken back during this block. If the episode has ended by then, it is taken back after."""
        if not episode.busy.acquire(blocking=wait):
            raise Refusal(409, "nothing_awaiting", "the last completion is still being handled")
        try:
            if episode.ended.is_set():
                raise Refusal(410, "episode_gone")
            yield
        finally:
            episode.busy.release()
            if episode.ended.is_set():
                self._pool.end(episode)

    def _abandon(self, _: Request, mode: str, episode_id: str) -> Response:
        self._pool.end(self._pool.find(mode, episode_id))
        return Response({"episode_id": episode_id, "status": "abandoned"} | ({"done": True} if mode == "step" else {}))

    def _hosted_episode(self, request: Request) -> Response:
        episode = self._start("hosted", request)
        with self._working_on(episode):
            episode.state = agent = self._agent(episode)
            try:
                if "step" in self._modes:  # The real server fails in the same way, but only after 300 s.
                    agent.status, agent.failure = "", "transport_error"
                elif episode.fault == "outage":
                    agent.fail(*_OUTAGE)
                else:
                    _hosted.play(episode, agent, self._policy, self._policy_key, request)
                body = _hosted.result(episode, agent, request.json(), _DATASET, self._reward_version)
            finally:
                episode.ended.set()
        self._pool.inject(episode)
        return Response(body)

    def _reset(self, request: Request) -> Response:
        episode = self._start("step", request)
        with self._working_on(episode):
            episode.state = self._agent(episode)
            return self._advance(episode, None)

    def _step(self, request: Request) -> Response:
        body = request.json()
        episode, completion = self._pool.find("step", _text(body, "episode_id")), _text(body, "completion")
        with self._working_on(episode, wait=False):
            agent = episode.state
            meets_fault = episode.session.llm_calls >= (1 if self._support_model else episode.fault_turn)
            episode.delay()
            if time.monotonic() - episode.started > _EPISODE_SECONDS:
                agent.status, agent.failure = "", "transport_error"
            elif meets_fault and episode.fault == "outage":
                agent.fail(*_OUTAGE)
            response = self._advance(episode, completion)
        if meets_fault:
            self._pool.inject(episode)
        return response

    def _advance(self, episode: OpenEpisode, completion: str | None) -> Response:
        agent, task = episode.state, episode.session.task
        state = {"episode_id": episode.episode_id, "task_id": task.task_id, "slug": task.slug}
        episode.expires = time.monotonic() + self._step_timeout
        if observation := agent.advance(completion):
            return Response(state | {"done": False, "observation": observation})
        episode.ended.set()
        return Response(state | {"done": True} | {key: value for key, value in agent.outcome().items() if value})

    def _lease(self, request: Request) -> Response:
        episode = self._start("external", request)
        episode.state = McpEndpoint(episode.session)
        episode.expires = time.monotonic() + self._external_timeout
        task = episode.session.task
        deadline = datetime.fromtimestamp(time.time() + self._external_timeout, timezone.utc)
        world = f"http://{request.headers['Host']}/external/episodes/{episode.episode_id}/world/api/v1"
        return Response(
            {
                "episode_id": episode.episode_id,
                "task_id": task.task_id,
                "slug": task.slug,
                "prompt": task.prompt,
                "headers": episode.state.identity,
                "mcp_url": f"{world}/mcp",
                "graphql_url": f"{world}/graphql",
                "deadline": deadline.isoformat().replace("+00:00", "Z"),
                "note": _NOTE,
            }
        )

    def _mcp(self, request: Request, episode_id: str) -> Response:
        episode = self._pool.find("external", episode_id)
        endpoint: McpEndpoint = episode.state
        with self._working_on(episode):
            return endpoint.respond(request)

    def _ungraded_graphql(self, request: Request, episode_id: str) -> Response:
        episode, body = self._pool.find("external", episode_id), request.json()
        with self._working_on(episode):
            ungraded = Session(episode.session.task, episode.session.world, "rl", is_external=True)
            return Response(ungraded.execute_graphql(_text(body, "query")))

    def _answer(self, request: Request, episode_id: str) -> Response:
        episode = self._pool.find("external", episode_id)
        with self._working_on(episode):
            episode.delay()
            episode.ended.set()  # the first answer ends the episode, even if its body is refused
            body, session = request.json(), episode.session
            outage = "environment_failure" if episode.fault == "outage" else ""
            grade = session.grade(_text(body, "status") or "answered", _text(body, "answer"), outage)
        self._pool.inject(episode)
        ids = {"episode_id": episode_id, "task_id": session.task.task_id}
        return Response(ids | grade | {"tool_calls": session.tool_calls, "note": _NOTE})


@cache
def _source_digest() -> str:
    """The sandbox's source stands in for the server's binary."""
    return digest("".join(path.read_text("utf-8") for path in sorted(Path(__file__).parent.glob("*.py"))))


def _text(body: dict[str, Any], key: str) -> str:
    if not isinstance(body.get(key), str | None):
        raise Refusal(400, "invalid_body", f"{key} must be a string")
    return body.get(key) or ""
