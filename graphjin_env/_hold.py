"""The promise that a world goes back, on every way out of an episode."""

from __future__ import annotations

import contextlib
import logging
import os
import threading
import time
from collections.abc import Iterator

from ._cancel import backoff, current_scope, on_cancel
from ._endpoint import Endpoint
from .errors import EpisodeGone, FailureKind, GraphJinError

log = logging.getLogger(__name__)


class Hold:
    """A world that we hold. It goes back once: when the block is left, or sooner if the attempt is cancelled."""

    def __init__(self, endpoint: Endpoint, route: str, episode_id: str) -> None:
        self._endpoint, self._route, self._id = endpoint, route, episode_id
        self._token = endpoint._holds[episode_id] = object()
        self._lock = threading.Lock()
        self._pid = os.getpid()
        self._watch = on_cancel(self.release)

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
        return self._endpoint._holds.get(self._id) is self._token and self._pid == os.getpid()

    @contextlib.contextmanager
    def speaking(self) -> Iterator[None]:
        """Wraps each request. A restarted server reuses ids, so one that is gone must never be sent again."""
        if not self.ours:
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
            self._endpoint._holds.pop(self._id, None)

    def release(self) -> None:
        """Give the world back. A failure is logged and not raised, so that it hides no earlier error."""
        with self._lock:
            shield = current_scope.set(None)  # this request must outlive the cancelling that caused it
            try:
                for tries in 1, 2, 3:
                    if self.ours and not self._try_delete(last=tries == 3):
                        time.sleep(backoff(tries))
            finally:
                current_scope.reset(shield)
                self.forget()

    def _gone(self) -> EpisodeGone:
        url = self._endpoint.base_url
        message = f"{self._id} at {url} has ended, or a restarted server or a replica gave its id to another episode"
        return EpisodeGone(message, url=url)

    def _try_delete(self, *, last: bool) -> bool:
        try:
            self._endpoint._delete(self._route, self._id, min(self._endpoint.timeout, 1.5))
        except GraphJinError as error:
            if not last and error.kind in (FailureKind.SERVER_ERROR, FailureKind.CONNECTION_LOST):
                return False
            log.warning("could not give back %s, which the server will reclaim when it is idle: %s", self._id, error)
        self.forget()
        return True
