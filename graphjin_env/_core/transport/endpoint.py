"""One server's requests: its health, its tasks, and what its errors mean."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar
from urllib.parse import quote

from ...errors import EpisodeGone, EpisodeTimeout, FailureKind, GraphJinError, InvalidRequest, NothingAwaiting
from ..concurrency.cancel import backoff, sleep
from ..types import strict_json
from ..types.episode import Episode
from ..types.gaming import MANY_NUMBERS
from ..types.server_info import lookup
from ..types.values import Task
from .http import Reply, Transport
from .task_index import TaskIndex, name_of
from .watch import Watch

DEFAULT_URL = "http://127.0.0.1:8090"
DEFAULT_TIMEOUT = 600.0
REWARD_PROFILES = ("rl", "benchmark")
MAX_REQUEST_BYTES = 2**20

T = TypeVar("T")

_TASK_ID = re.compile(r"gjv1_[0-9a-f]{24}")
_ERRORS = {409: NothingAwaiting, 410: EpisodeGone, 504: EpisodeTimeout}

wait_listeners: list[Callable[[set[str]], object]] = []


class Endpoint:
    """One server, in any drive mode. Users see it through an environment object or a Pool."""

    def __init__(self, transport: Transport, timeout: float) -> None:
        self.transport, self.timeout, self.url = transport, timeout, transport.address.url
        self.watch = Watch(transport, self.health)
        self._index = TaskIndex(self.url)
        # The server's count of restarts, and the frozen time that it had then.
        self._frozen_time: tuple[int, str] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Endpoint, (self.transport, self.timeout)

    def health(self, timeout: float, tries: int = 3) -> dict[str, Any]:
        return self._get("/health", dict, min(timeout, self.timeout), tries)

    def frozen_time(self) -> str:
        """The time at which the server's clock stands, or "" if it runs. Only a restart changes it."""
        if self._frozen_time is None or self._frozen_time[0] != self.watch.restarts:
            try:
                health = self.health(self.timeout)
            except GraphJinError as error:
                if error.kind is not FailureKind.REFUSED:
                    raise
                health = {}  # A proxy may hide /health.
            self._frozen_time = self.watch.restarts, str(lookup(health, "capabilities.freeze_time") or "")
        return self._frozen_time[1]

    def tasks(self) -> list[Task]:
        tasks = self._get("/tasks", _parse_tasks, self.timeout, tries=3)
        self._index = TaskIndex(self.url, tasks)
        return tasks

    def find_task(self, task: Task | str) -> Task:
        """The served task that a name means. A Task with an id is taken at its word."""
        if isinstance(task, Task) and task.task_id:
            return task
        name = name_of(task)
        if name not in self._index:
            try:
                self.tasks()
            except GraphJinError as error:
                if error.status != 404:
                    raise
                return Task(name) if _TASK_ID.fullmatch(name) else Task("", slug=name)  # a proxy hides the list
        return self._index.find(name)

    def identify(self, task: Task | str) -> Task:
        """Like `find_task`, but an id is taken at its word too, which saves a request."""
        return Task(task) if isinstance(task, str) and _TASK_ID.fullmatch(task) else self.find_task(task)

    def with_category(self, episode: Episode, task: Task) -> Episode:
        """The episode with its task's category. That is only asked for where it decides what is trained on."""
        if not task.category and episode.gamed == MANY_NUMBERS:
            with contextlib.suppress(GraphJinError):
                task = self.find_task(episode.task_id or name_of(task))
        return dataclasses.replace(episode, category=task.category)

    def announce_wait(self) -> None:
        """Say that this thread is about to wait for one of this server's worlds, outside any pool."""
        for listener in wait_listeners:
            listener({self.url})

    def start_request(self, task: Task | str, reward_profile: str | None) -> dict[str, Any]:
        check_reward_profile(reward_profile)
        task = self.identify(task)
        request = {"task_id": task.task_id} if task.task_id else {"slug": task.slug}
        return request | ({"reward_profile": reward_profile} if reward_profile else {})

    def call(
        self,
        method: str,
        path: str,
        parse: Callable[[dict[str, Any]], T],
        body: bytes | None = None,
        *,
        timeout: float | None = None,
    ) -> T:
        return parsed(self.transport, method, path, self.send(method, path, body, timeout), parse)

    def send(self, method: str, path: str, body: bytes | None, timeout: float | None = None) -> Reply:
        try:
            reply = self.transport.request(method, path, body, timeout=timeout or self.timeout)
            if not 200 <= reply.status < 300:
                raise status_error(self.transport, method, path, reply)
        except GraphJinError as error:
            self.watch.note(error)
            raise
        return reply

    def delete(self, route: str, episode_id: str, timeout: float | None = None) -> None:
        if not episode_id:
            raise InvalidRequest("the episode id is empty")
        with contextlib.suppress(EpisodeGone):
            self.call("DELETE", f"{route}/{quote(episode_id, safe='')}", dict, timeout=timeout)

    def _get(self, path: str, parse: Callable[[dict[str, Any]], T], timeout: float, tries: int) -> T:
        """A GET changes nothing, so it can be sent again after a passing fault."""
        for failures in range(1, tries):
            try:
                return self.call("GET", path, parse, timeout=timeout)
            except GraphJinError as error:
                if error.kind not in (FailureKind.SERVER_ERROR, FailureKind.CONNECTION_LOST):
                    raise
            sleep(backoff(failures))
        return self.call("GET", path, parse, timeout=timeout)


def check_reward_profile(name: str | None) -> None:
    if name and name not in REWARD_PROFILES:
        message = f"reward_profile must be {' or '.join(REWARD_PROFILES)}, not {name!r}"
        raise InvalidRequest(message, code="invalid_reward_profile")


def sized_request(request: Mapping[str, Any], what: str) -> bytes:
    """The body for a request that carries a policy's output."""
    body = strict_json.dumps(request)
    if len(body) > MAX_REQUEST_BYTES:
        message = f"the {what} is too large: its request has {len(body):,} bytes, and the server reads 1 MiB"
        raise InvalidRequest(message, kind=FailureKind.COMPLETION_TOO_LARGE)
    return body


def parsed(transport: Transport, method: str, path: str, reply: Reply, parse: Callable[[dict[str, Any]], T]) -> T:
    """Parse a reply that must be a JSON object. `parse` raises ValueError for anything that breaks the protocol."""
    try:
        value = strict_json.loads(reply.body)
        if not isinstance(value, dict):
            raise ValueError("it is not a JSON object")
        return parse(value)
    except ValueError as error:
        url = transport.address.url + path
        # JSON is not quoted: a score can hold the right answer, and error messages end up in prompts.
        start = "" if reply.body.startswith((b"{", b"[")) else f"; it reads {transport.excerpt(reply.body)!r}"
        message = f"{method} {url}: the reply is not the expected JSON ({transport.excerpt(str(error))}){start}"
        raise GraphJinError(message, url=url, status=reply.status, kind=FailureKind.BAD_REPLY) from None


def status_error(transport: Transport, method: str, path: str, reply: Reply) -> GraphJinError:
    status, url = reply.status, transport.address.url + path
    try:
        body = strict_json.loads(reply.body)
        code = strict_json.optional(body, "error", str)
        detail = f"{code}: {body['message']}" if code and body.get("message") else code
    except (ValueError, AttributeError):
        code = detail = None
    detail = transport.excerpt(detail or reply.body)
    mode = path.split("/")[1] if path else ""
    if 300 <= status < 400:
        target = transport.excerpt(re.sub(r"\?.*|(?<=//)[^/]*@", "", reply.headers.get("location", "")))
        detail = f"a redirect to {target}, which is not followed; give that address yourself if you trust it"
    elif status == 404 and code is None and mode in ("step", "external"):
        detail = mode_is_off(mode)
    error = EpisodeGone if code == "unknown_episode" else _ERRORS.get(status, GraphJinError)
    kind = FailureKind.SERVER_ERROR if status >= 500 or status in (408, 429) or code == "unreadable_body" else None
    return error(f"{method} {url}: {status} {detail}", url=url, status=status, code=code, kind=kind)


def mode_is_off(mode: str) -> str:
    return f"{mode} mode is off: start the server with --{mode} (in a container, -e GJ_ENV_{mode.upper()}=true)"


def _parse_tasks(reply: dict[str, Any]) -> list[Task]:
    if "tasks" not in reply:
        raise ValueError("it has no `tasks`")
    return [Task.from_json(task) for task in strict_json.objects(reply, "tasks")]
