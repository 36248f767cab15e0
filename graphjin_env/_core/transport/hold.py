"""The promise that a world goes back, on every way out of an episode."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from ...errors import EpisodeGone, FailureKind, GraphJinError
from ..concurrency.cancel import backoff, current_scope, on_cancel, within
from ..concurrency.loop import later
from ..concurrency.threads import ReusedThreads, notify_after_fork, start_thread, uninterrupted
from ..types import strict_json
from .endpoint import Endpoint, parsed
from .http import Reply

T = TypeVar("T")
log = logging.getLogger(__name__)

GRACE_SECONDS = 1.2  # how long stopping waits for a world that is being granted
_DELETE_TRIES = 16  # about a minute

# Who holds each episode, by server and episode id.
_holders: weakref.WeakValueDictionary[tuple[str, str], Hold] = weakref.WeakValueDictionary()
_askers = ReusedThreads()  # They ask for worlds on behalf of the main thread.


def acquire(endpoint: Endpoint, route: str, path: str, body: bytes, parse: Callable[[dict[str, Any]], T]) -> T:
    """Ask for a world. Only the reply's id can free it, so we never hang up, even once nobody wants the world."""
    endpoint.watch.recheck_health()
    note_id = endpoint.watch.expect_id(route)

    def ask() -> Reply:
        with within(None):
            return endpoint.send("POST", path, body)

    def read(reply: dict[str, Any]) -> T:
        note_id(strict_json.field(reply, "episode_id", str))
        return parse(reply)

    def give_back(reply: Reply) -> None:
        with contextlib.suppress(ValueError, AttributeError), within(None):
            if episode_id := strict_json.field(strict_json.loads(reply.body), "episode_id", str):
                Hold(endpoint, route, episode_id).release()

    reply = _surviving_ctrl_c(ask, give_back) if threading.current_thread() is threading.main_thread() else ask()
    try:
        return parsed(endpoint.transport, "POST", path, reply, read)
    except GraphJinError:
        give_back(reply)
        raise


def _surviving_ctrl_c(ask: Callable[[], Reply], give_back: Callable[[Reply], None]) -> Reply:
    """Ask on another thread, which goes on waiting for the reply if this one is interrupted."""
    outcomes: SimpleQueue[Reply | BaseException] = SimpleQueue()
    kept: list[Reply | BaseException] = []  # `outcomes` could lose it to an interrupt just as it is taken

    def work() -> None:
        try:
            kept.append(ask())
        except BaseException as error:
            kept.append(error)
        outcomes.put(kept[0])

    def clean_up() -> None:
        if isinstance(outcome := kept[0] if kept else outcomes.get(), Reply):
            give_back(outcome)
        cleaned.set()

    try:
        outcome = outcomes.get() if _askers.start(work) else ask()
    except BaseException as error:
        if not isinstance(error, GraphJinError):
            with uninterrupted():
                cleaned = threading.Event()
                if start_thread(clean_up):
                    cleaned.wait(GRACE_SECONDS)
        raise
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome


class Hold:
    """A world that we hold. It goes back once: on `release`, or sooner if the attempt is cancelled."""

    def __init__(self, endpoint: Endpoint, route: str, episode_id: str) -> None:
        self._endpoint, self._route, self._id = endpoint, route, episode_id
        self._restarts = endpoint.watch.restarts
        self._key = endpoint.url, episode_id
        self._scope = current_scope.get()
        self._lock = threading.Lock()
        self._released = False
        self._cancelling = contextlib.ExitStack()
        _holders[self._key] = self  # If this id had an earlier holder, that episode ended when the server restarted.
        endpoint.watch.follow(self)
        notify_after_fork(self)
        try:
            self._cancelling.enter_context(on_cancel(self.release))
        except BaseException:
            self.release()
            raise

    def after_fork(self) -> None:
        self._lock = threading.Lock()

    @property
    def ours(self) -> bool:
        """Whether the id still names our episode. A restarted server reuses ids, and a forked child has copies."""
        return self._restarts == self._endpoint.watch.restarts and _holders.get(self._key) is self

    @contextlib.contextmanager
    def requesting(self) -> Iterator[None]:
        """Wraps each request about the episode, on whichever thread. An id that is not ours is never sent."""
        if self._scope and self._scope.reason:
            raise self._scope.reason
        with within(self._scope):
            if self.ours and not self._released:
                self._endpoint.watch.recheck_health()
            if self._released or not self.ours:
                raise self._gone()
            try:
                yield
            except EpisodeGone:
                self.forget()
                raise

    def check_task(self, started: str, replied: str) -> None:
        """Refuse a reply about another task, which is how an id that another process was given shows."""
        if started and replied and started != replied:
            self._endpoint.watch.note(error := self._gone())
            raise error

    def forget(self) -> None:
        """The episode has ended, and its world went back with that."""
        self._endpoint.watch.unfollow(self)
        if _holders.get(self._key) is self:
            _holders.pop(self._key, None)

    def release(self) -> None:
        """Give the world back. A failure is not raised, so that it hides no earlier error."""
        with uninterrupted() if self.ours else contextlib.nullcontext(), self._lock, within(None):
            if not self._released:
                self._released = True
                self._delete(1, wait_until=time.monotonic() + 0.4)
                self._cancelling.close()

    def _gone(self) -> EpisodeGone:
        url = self._endpoint.url
        message = f"{self._id} at {url} has ended, or a restarted server or a replica gave its id to another episode"
        return EpisodeGone(message, url=url)

    def _delete(self, tries: int, wait_until: float = 0.0) -> None:
        """Keep trying, in the background after a moment: a blip that hits every episode would strand the whole pool."""
        timeout = 0.5 if time.monotonic() < wait_until else 5.0
        try:
            if self.ours:
                self._endpoint.watch.recheck_health(timeout)
            if self.ours:
                self._endpoint.delete(self._route, self._id, 2 * timeout)
        except GraphJinError as error:
            if self.ours and tries < _DELETE_TRIES:
                pause, again = backoff(tries), partial(self._delete, tries + 1, wait_until)
                if error.kind is not FailureKind.UNREACHABLE and time.monotonic() + pause < wait_until:
                    time.sleep(pause)
                    again()
                else:
                    later(pause, again, blocks=True)
                return
            if self.ours and error.kind is not FailureKind.UNREACHABLE:  # A server that is down holds no world.
                log.warning("could not give back %s, which the server will reclaim when idle: %s", self._id, error)
        self.forget()
