"""External episodes for a framework that asks the model itself, as an exchange of text or of tool calls."""

from __future__ import annotations

import asyncio
import contextlib
import json
import logging
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

from .. import Completion, Episode, FailureKind, GraphJinError, InvalidRequest, Lease, PolicyError, Pool, Task
from . import figures, require_reward

T = TypeVar("T")
log = logging.getLogger(__name__)

IDLE_TIMEOUT = 300.0
_PREVIEW_RETRIES = 7
_ENDED = "episode_ended"  # The `code` of an error after which the episode cannot go on in a new world.
THOUGHT_OPENING = "<think>"

_CALL_FORMAT = '<tool_call>\n{"name": "the_tool", "arguments": {"a_parameter": "its value"}}\n</tool_call>'
_BROKEN_CALL = f"Invalid tool call: it must be a JSON object with a name, like this:\n{_CALL_FORMAT}"
_TAG = re.compile(r"<tool_call>\s*|</think>")


class Step(NamedTuple):
    """What follows a model's reply: the text that it reads next, or else all that it may learn of its result."""

    observation: str = ""
    reward: float = 0.0
    figures: Mapping[str, float] = {}

    @property
    def done(self) -> bool:
        return bool(self.figures)


def last_step(episode: Episode) -> Step:
    return Step("", require_reward(episode), figures(episode))


def end_unanswered(lease: Lease, reason: PolicyError) -> Step:
    """End a lease whose model will not answer. It is a fault all the same, if one hit any of its calls."""
    with contextlib.suppress(PolicyError), lease:
        raise reason
    return last_step(lease.episode)


def opening_messages(lease: Lease, system: str | None, manual: str) -> list[dict[str, Any]]:
    """The lease's opening messages. The port's own `manual` follows the instructions."""
    if system == "":
        return lease.opening_messages(manual)
    instructions, *chat = lease.opening_messages(system)
    return [{"role": "system", "content": f"{instructions['content']}\n\n{manual}"}, *chat]


def retrying(attempt: Callable[[], T], retries: int) -> T:
    for retried in range(retries):
        try:
            return attempt()
        except GraphJinError as error:
            time.sleep(_pause_before_retry(error, retried))
    return attempt()


async def retrying_async(attempt: Callable[[], Awaitable[T]], retries: int) -> T:
    for retried in range(retries):
        try:
            return await attempt()
        except GraphJinError as error:
            await asyncio.sleep(_pause_before_retry(error, retried))
    return await attempt()


def _pause_before_retry(error: GraphJinError, retried: int) -> float:
    """How many seconds to wait. It raises `error` if a retry cannot mend it."""
    if error.kind in (FailureKind.REFUSED, FailureKind.CANCELLED) or error.code in ("no_world_available", _ENDED):
        raise error
    return min(0.1 * 2.0 ** min(retried, 6), 5.0)


class Replay:
    """Carries an episode over into a new world after a fault, for a framework that cannot start it again.

    All the work so far is repeated there, and the episode goes on only if each result is what the model has read.
    """

    def __init__(self, history: Iterable[tuple[Callable[[Lease], Any], Any]] = ()) -> None:
        self.history = list(history)  # Each piece of work, and its result.
        self._lease: Lease | None = None

    def run(self, lease: Lease, work: Callable[[Lease], T]) -> T:
        if lease is not self._lease and any(earlier(lease) != result for earlier, result in self.history):
            message = "a new world did not repeat what the model had read"
            raise GraphJinError(message, kind=FailureKind.EPISODE_GONE, code=_ENDED)
        self._lease, result = lease, work(lease)
        self.history.append((work, result))
        return result


class WrittenCall(NamedTuple):
    name: str
    arguments: str  # JSON text, which the lease checks


class WrittenReply(NamedTuple):
    """What a model said after its thought. A call that cannot be read is None. With any call, there is no answer."""

    calls: list[WrittenCall | None]
    answer: str


def read_reply(text: str, thought_is_open: bool = False) -> WrittenReply:
    """All that comes before a closing tag is thought, because some chat templates put the opening tag in the prompt.

    `thought_is_open` says that this one does, so a text without a closing tag is a thought that was cut off.
    """
    calls: list[WrittenCall | None] = []
    start = position = 0
    while tag := _TAG.search(text, position):
        if tag[0] == "</think>":
            calls, start, position, thought_is_open = [], tag.end(), tag.end(), False
        else:
            call, position = _read_call(text, tag.end())
            calls.append(call)
    said = text[start:].strip()
    if thought_is_open or said.startswith(THOUGHT_OPENING):
        return WrittenReply([], "")
    return WrittenReply(calls, "" if calls else said)


def _read_call(text: str, start: int) -> tuple[WrittenCall | None, int]:
    """Return the call and where its JSON ends. So its strings may hold tags, and the closing tag may be missing."""
    try:
        call, end = json.JSONDecoder().raw_decode(text, start)
        if isinstance(call, dict) and isinstance(call.get("name"), str):
            arguments = call.get("arguments") or {}
            return WrittenCall(call["name"], arguments if isinstance(arguments, str) else json.dumps(arguments)), end
    except (ValueError, RecursionError):
        pass
    return None, start


@dataclass(frozen=True)
class TextRules:
    """How a lease is played as text. Calls are written as Hermes and Qwen models write them.

    A reply without a call is the answer. A fault raises a GraphJinError, and so never becomes a reward.
    """

    max_turns: int
    retries: int
    system: str | None
    thought_is_open: bool

    def __post_init__(self) -> None:
        if type(self.max_turns) is not int or self.max_turns < 2:
            raise InvalidRequest(f"max_turns must be 2 or more, for a tool call and an answer, not {self.max_turns!r}")
        if type(self.retries) is not int or self.retries < 0:
            raise InvalidRequest(f"retries must be a whole number, 0 or more, not {self.retries!r}")
        require_settings(self.system)

    def opening(self, lease: Lease) -> list[dict[str, Any]]:
        tools = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in lease.openai_tools())
        manual = (
            f"These are your tools:\n<tools>\n{tools}\n</tools>\n\nCall a tool like this:\n{_CALL_FORMAT}\n\n"
            f"A reply without a call is your final answer. You have {self.max_turns} replies, including that one."
        )
        return opening_messages(lease, self.system, manual)

    def step(self, lease: Lease, turn: int, text: str, finish_reason: str | None = None) -> Step:
        """Act on the model's text. `turn` counts from 1."""
        calls, answer = read_reply(text, self.thought_is_open)
        try:
            feedback = lease.check_reply(Completion(answer, finish_reason=finish_reason))
        except PolicyError as error:  # The reply was filtered or aborted.
            return end_unanswered(lease, error)
        if not feedback:
            return last_step(lease.submit_reply(answer))
        if turn >= self.max_turns:
            return end_unanswered(lease, PolicyError(f"no answer after max_turns={turn}", kind=FailureKind.MAX_TURNS))
        results = [lease.call_for_model(*call).text if call else _BROKEN_CALL for call in calls]
        observation = "\n".join(f"<tool_response>\n{result}\n</tool_response>" for result in results) or feedback
        return Step(observation.encode(errors="backslashreplace").decode())  # tokenizers refuse a lone surrogate


class RemoteLease:
    """One client's episode. Its first request waits for a world, without a thread, for up to `wait` seconds.

    The world goes back at the answer, at a fault, on `close`, or after `idle_timeout` seconds without a request.
    Unless it was answered, the episode then has no grade, and every request raises a GraphJinError that says why.

    With `retries`, a fault does not end it at once: it is replayed in a new world.
    """

    def __init__(self, pool: Pool, task_id: str, wait: float | None, idle_timeout: float, retries: int = 0) -> None:
        self._retries, self._replay = retries, Replay()
        self._pool, self._task_id, self._wait, self._idle_timeout = pool, task_id, wait, idle_timeout
        self._turn = asyncio.Lock()
        # A thread of its own keeps the calls in order, even one whose request was cancelled, and starves nobody.
        self._thread = ThreadPoolExecutor(1, "graphjin-env")
        self._reservation: contextlib.AbstractAsyncContextManager[Lease] | None = None
        self._lease: Lease | None = None
        self._latest_call: tuple[tuple[int, str, str], asyncio.Task[str]] | None = None
        self._answer: asyncio.Task[Step] | None = None
        self._ending: tuple[str, FailureKind] | None = None
        self._idle_timer: asyncio.TimerHandle | None = None
        self._reaping: asyncio.Task[None] | None = None

    @property
    def ended(self) -> bool:
        return self._ending is not None

    async def open(self) -> Lease:
        """Wait for the world. If that fails, the model has seen nothing yet, so the client may ask again."""
        async with self._request():
            return await retrying_async(self._leased, self._retries)

    async def run(self, work: Callable[[Lease], T]) -> T:
        async with self._request():
            try:
                return await retrying_async(partial(self._on_its_thread, work), self._retries)
            except Exception as error:
                if not self.ended:
                    kind = error.kind if isinstance(error, GraphJinError) else FailureKind.SERVER_ERROR
                    # Only the log gets the details. They can quote a score, and a client may show them to its model.
                    log.warning("an episode of %s has no grade: %r", self._task_id, error)
                    await self.close(f"the episode has no grade: {kind}", kind)
                raise self._why_ended() from None

    async def call(self, name: str, arguments: Mapping[str, Any] | str) -> str:
        """What the model reads after a tool call that it wrote."""
        return await self.run(lambda lease: lease.call_for_model(name, arguments).text)

    async def call_once(self, number: int, name: str, arguments: str) -> str:
        """As `call`, but a request that is sent again gets the first one's result, even if that one was cancelled."""
        request = number, name, arguments
        if self._latest_call is None or self._latest_call[0] != request:
            self._latest_call = request, asyncio.create_task(self.call(name, arguments))
        return await asyncio.shield(self._latest_call[1])

    async def answer(self, reply: str) -> Step:
        """Submit the model's last message. A request that is sent again gets the first one's grade.

        The framework has ended the chat, so a model that gave no answer cannot be told. It has run out of turns.
        """

        def submit(lease: Lease) -> Step:
            if objection := lease.check_reply(reply):
                return end_unanswered(lease, PolicyError(objection, kind=FailureKind.MAX_TURNS))
            return last_step(lease.submit_reply(reply))

        async def submit_and_close() -> Step:
            step = await self.run(submit)
            await self.close("the episode has been answered")
            return step

        self._answer = self._answer or asyncio.create_task(submit_and_close())
        return await asyncio.shield(self._answer)

    async def close(self, reason: str = "the session was closed", kind: FailureKind = FailureKind.CANCELLED) -> None:
        """Give the world back, or stop waiting for it. It can be called twice, and the first reason stands."""
        self._ending = self._ending or (reason, kind)
        self._stop_idle_timer()
        self._thread.shutdown(wait=False)
        self._replay, self._latest_call = Replay(), None
        await self._leave_world()

    async def _leave_world(self) -> None:
        reservation, self._reservation, self._lease = self._reservation, None, None
        if reservation:
            await reservation.__aexit__(None, None, None)

    @contextlib.asynccontextmanager
    async def _request(self) -> AsyncIterator[None]:
        """Requests take turns, and the client counts as idle only between them."""
        async with self._turn:
            self._stop_idle_timer()
            try:
                yield
            finally:
                if not self.ended:
                    self._idle_timer = asyncio.get_running_loop().call_later(self._idle_timeout, self._reap)

    async def _leased(self) -> Lease:
        if self._lease is None and not self.ended:
            self._reservation = self._pool.lease(self._task_id, self._wait)
            self._lease = await self._reservation.__aenter__()
        if self._lease is None or self.ended:
            raise self._why_ended()
        return self._lease

    async def _on_its_thread(self, work: Callable[[Lease], T]) -> T:
        lease = await self._leased()
        try:
            return await asyncio.wrap_future(self._thread.submit(self._replay.run, lease, work))
        except GraphJinError:
            await self._leave_world()
            raise

    def _why_ended(self) -> GraphJinError:
        assert self._ending
        return GraphJinError(self._ending[0], kind=self._ending[1], code=_ENDED)

    def _reap(self) -> None:
        reason = f"the episode has no grade: its client sent nothing for idle_timeout={self._idle_timeout:g} s"
        log.warning("%s: %s", self._task_id, reason)
        self._reaping = asyncio.create_task(self.close(reason, FailureKind.EPISODE_GONE))

    def _stop_idle_timer(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()


def preview(pool: Pool, task: Task | str, read: Callable[[Lease], T], wait: float | None = None) -> T:
    """Read what only a lease tells, such as the tools, and give the world back. A fault is retried."""

    def attempt() -> T:
        with pool.lease(task, wait) as lease:
            return read(lease)

    return retrying(attempt, _PREVIEW_RETRIES)


def require_pool(name: str, pool: object) -> Pool:
    if not isinstance(pool, Pool):
        raise InvalidRequest(f"{name} must be a Pool, such as Pool(url), not {type(pool).__name__}")
    return pool


def require_settings(system: object, idle_timeout: object = IDLE_TIMEOUT) -> None:
    if not isinstance(system, str | None):
        raise InvalidRequest(f"system must be text, not {type(system).__name__}")
    if isinstance(idle_timeout, bool) or not isinstance(idle_timeout, int | float) or not idle_timeout > 0:
        raise InvalidRequest(f"idle_timeout must be a positive number of seconds, not {idle_timeout!r}")
