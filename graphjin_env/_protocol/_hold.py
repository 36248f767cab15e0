"""The promise that a world goes back, on every way out of an episode."""

from __future__ import annotations

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from .._model import _json
from .._net._cancel import backoff, later, on_cancel, shielded
from .._net._http import Reply
from ..errors import EpisodeGone, FailureKind, GraphJinError
from ._endpoint import Endpoint, parsed

T = TypeVar("T")
log = logging.getLogger(__name__)

GRACE_SECONDS = 1.2  # how long stopping waits for a world that is being granted
_DELETE_TRIES = 16  # about a minute

_holders: dict[tuple[int, str, str], Hold] = {}  # by process, server and episode id


def acquire(endpoint: Endpoint, route: str, path: str, body: bytes, parse: Callable[[dict[str, Any]], T]) -> T:
    """Ask for a world. Only the reply's id can free it, so we never hang up, even once nobody wants the world."""

    def ask() -> Reply:
        with shielded():
            return endpoint._send("POST", path, body)

    def give_back(reply: Reply) -> None:
        with contextlib.suppress(ValueError, AttributeError):
            if episode_id := _json.field(_json.loads(reply.body), "episode_id", str):
                Hold(endpoint, route, episode_id).release()

    reply = _surviving_ctrl_c(ask, give_back) if threading.current_thread() is threading.main_thread() else ask()
    try:
        return parsed(endpoint._transport, "POST", path, reply, parse)
    except GraphJinError:
        give_back(reply)
        raise


def _surviving_ctrl_c(ask: Callable[[], Reply], give_back: Callable[[Reply], None]) -> Reply:
    """Ask on another thread, which goes on waiting for the reply if this one is interrupted."""
    reply: Future[Reply] = Future()
    wanted: Future[bool] = Future()

    def work() -> None:
        try:
            reply.set_result(ask())
        except BaseException as error:
            reply.set_exception(error)
        else:
            if not wanted.result():
                give_back(reply.result())

    thread = threading.Thread(target=work, daemon=True)
    try:
        thread.start()
        reply.result()
    except BaseException:
        wanted.set_result(False)
        if thread.is_alive():
            thread.join(GRACE_SECONDS)
        raise
    wanted.set_result(True)
    return reply.result()


class Hold:
    """A world that we hold. It goes back once: when the block is left, or sooner if the attempt is cancelled."""

    def __init__(self, endpoint: Endpoint, route: str, episode_id: str) -> None:
        self._endpoint, self._route, self._id = endpoint, route, episode_id
        self._lock = threading.Lock()
        self._released = False
        self._watch = on_cancel(self.release)
        _holders[self._key] = self  # an earlier holder's episode died with a restart

    def __enter__(self) -> Hold:
        try:
            self._watch.__enter__()
        except BaseException:
            self.release()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.release()
        finally:
            self._watch.__exit__()

    @property
    def ours(self) -> bool:
        return _holders.get(self._key) is self

    @contextlib.contextmanager
    def requesting(self) -> Iterator[None]:
        """Wraps each request. A restarted server reuses ids, so one that is gone must never be sent again."""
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
            raise self._gone()

    def forget(self) -> None:
        """The episode has ended, and its world went back with that."""
        if self.ours:
            _holders.pop(self._key, None)

    def release(self) -> None:
        """Give the world back. A failure is not raised, so that it hides no earlier error."""
        with self._lock, shielded():
            if not self._released:
                self._released = True
                self._delete(1, wait_until=time.monotonic() + 0.4)

    @property
    def _key(self) -> tuple[int, str, str]:
        return os.getpid(), self._endpoint.base_url, self._id

    def _gone(self) -> EpisodeGone:
        url = self._endpoint.base_url
        message = f"{self._id} at {url} has ended, or a restarted server or a replica gave its id to another episode"
        return EpisodeGone(message, url=url)

    def _delete(self, tries: int, wait_until: float = 0.0) -> None:
        """Keep trying, in the background after a moment: a blip that hits every episode would strand the whole pool."""
        try:
            if self.ours:
                self._endpoint._delete(self._route, self._id, 1.0 if time.monotonic() < wait_until else 10.0)
        except GraphJinError as error:
            if tries < _DELETE_TRIES:
                pause, again = backoff(tries), partial(self._delete, tries + 1, wait_until)
                if error.kind is not FailureKind.UNREACHABLE and time.monotonic() + pause < wait_until:
                    time.sleep(pause)
                    again()
                else:
                    with contextlib.suppress(RuntimeError):  # no new threads while the interpreter exits
                        later(pause, again)
                return
            log.warning("could not give back %s, which the server will reclaim when it is idle: %s", self._id, error)
        self.forget()
