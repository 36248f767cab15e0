"""One server's requests: its health, its tasks, and what its errors mean. `BaseEnvironment` is its public face."""

from __future__ import annotations

import contextlib
import dataclasses
import difflib
import re
import time
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar
from urllib.parse import quote

from ...errors import EpisodeGone, EpisodeTimeout, FailureKind, GraphJinError, InvalidRequest, NothingAwaiting
from ..concurrency.cancel import backoff, sleep
from ..types import strict_json
from ..types.episode import Episode
from ..types.failures import require_seconds
from ..types.gaming import MANY_NUMBERS
from ..types.server_info import lookup
from ..types.values import Task
from .address import Address
from .http import Reply, Transport
from .watch import Watch

DEFAULT_URL = "http://127.0.0.1:8090"
DEFAULT_TIMEOUT = 600.0
REWARD_PROFILES = ("rl", "benchmark")
MAX_REQUEST_BYTES = 2**20

T = TypeVar("T")

_TASK_ID = re.compile(r"gjv1_[0-9a-f]{24}")
_ERRORS = {409: NothingAwaiting, 410: EpisodeGone, 504: EpisodeTimeout}

wait_listeners: list[Callable[[set[str]], object]] = []

Self = TypeVar("Self", bound="BaseEnvironment")


def as_tasks(tasks: Iterable[Task | str]) -> Iterable[Task | str]:
    """One task, given where several are expected, stands for a list of one."""
    return [tasks] if isinstance(tasks, (Task, str)) else tasks


def name_of(task: Task | str) -> str:
    name = (task.task_id or task.slug) if isinstance(task, Task) else task
    if not isinstance(name, str) or not name.strip():
        raise InvalidRequest(f"a task must be a Task, a task id or a slug, not {name!r:.80}")
    return name


class TaskIndex:
    """The tasks that `url` serves, by id and by slug."""

    def __init__(self, url: str, tasks: Iterable[Task] = ()) -> None:
        self._url = url
        self._named: dict[str, list[Task]] = {}
        for task in tasks:
            for name in {task.task_id, task.slug}:
                self._named.setdefault(name, []).append(task)

    def __contains__(self, name: str) -> bool:
        return name in self._named

    def find(self, name: str) -> Task:
        url, matches = self._url, self._named.get(name, [])
        if len(matches) == 1:
            return matches[0]
        if matches:
            ids = ", ".join(match.task_id for match in matches)
            raise InvalidRequest(f"{len(matches)} tasks share the slug {name!r}; use an id: {ids}", url=url)
        close = " or ".join(map(repr, self._close_to(name)))
        hint = f"did you mean {close}?" if close else "`graphjin-env tasks` lists them"
        raise InvalidRequest(f"{url} serves no task {name!r}; {hint}", url=url, code="unknown_task")

    def _close_to(self, name: str) -> list[str]:
        """Up to three names. Slugs and ids are long, so a part of one counts before a misspelling does."""
        typed = "-".join(re.findall(r"\w+", name.lower()))
        containing = sorted((known for known in self._named if typed and typed in known.lower()), key=len)
        return containing[:3] or difflib.get_close_matches(typed, self._named, 3)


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


class BaseEnvironment:
    """One server.

    `base_url` is its URL, or another environment object, whose address, headers and timeout are then shared.
    `timeout` is the seconds that a whole request may take, including its wait for a free world.
    `headers` go with every request, for a proxy in front of the server.
    """

    def __init__(
        self,
        base_url: str | BaseEnvironment = DEFAULT_URL,
        timeout: float = DEFAULT_TIMEOUT,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self._endpoint: Endpoint = endpoint_for(base_url, timeout, headers)
        # The endpoint can outlive this object, so close its idle connections when we are dropped.
        if not isinstance(base_url, BaseEnvironment):
            weakref.finalize(self, self._endpoint.transport.close)

    @property
    def base_url(self) -> str:
        """The server's URL, without any credentials that it was given with."""
        return self._endpoint.url

    @property
    def timeout(self) -> float:
        return self._endpoint.timeout

    @timeout.setter
    def timeout(self, seconds: float) -> None:
        self._endpoint.timeout = require_seconds("timeout", seconds)

    def health(self) -> dict[str, Any]:
        """The server's /health, as sent."""
        return self._endpoint.health(self.timeout)

    def wait_until_ready(self, timeout: float = 60.0) -> dict[str, Any]:
        """Wait up to `timeout` seconds for a server that is still booting, and return its /health."""
        deadline = time.monotonic() + timeout
        while True:
            try:
                return self._endpoint.health(max(deadline - time.monotonic(), 1.0))
            except GraphJinError as error:
                if error.kind in (FailureKind.REFUSED, FailureKind.BAD_REPLY) or time.monotonic() >= deadline:
                    raise
            time.sleep(0.1)

    def tasks(self) -> list[Task]:
        """The tasks on this server's side of the split."""
        return self._endpoint.tasks()

    def close(self) -> None:
        """Close idle connections. It is optional, and the object stays usable."""
        self._endpoint.transport.close()

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.base_url!r}, timeout={self.timeout})"


def endpoint_for(
    server: str | BaseEnvironment, timeout: float = DEFAULT_TIMEOUT, headers: Mapping[str, str] | None = None
) -> Endpoint:
    """A new endpoint at a URL, or on an environment object's connections."""
    seconds = require_seconds("timeout", timeout)
    if not isinstance(server, BaseEnvironment):
        return Endpoint(Transport(Address(server, headers)), seconds)
    if headers:
        raise InvalidRequest("give headers with a URL: an environment object brings its own")
    return Endpoint(server._endpoint.transport, server.timeout if timeout is DEFAULT_TIMEOUT else seconds)


def own_endpoint(environment: BaseEnvironment) -> Endpoint:
    """The one that it sends through, which remembers its server's tasks and restarts."""
    return environment._endpoint
