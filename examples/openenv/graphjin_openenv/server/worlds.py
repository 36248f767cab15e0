"""The GraphJin server's pool, as every session shares it."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

from graphjin_env import ExternalEnvironment, Lease


class Worlds:
    """Sessions wait here, for at most `wait` seconds.

    The server's own queue has no limit, so a batch that resets more sessions than the pool before it steps
    any of them would never leave it.
    """

    def __init__(self, server: ExternalEnvironment, wait: float) -> None:
        self.server, self._wait = server, wait
        self._held = 0
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def lease(self, task_id: str, reward_profile: str | None) -> Iterator[Lease]:
        pool = self.server.health()["workers"]
        with self._changed:
            if not self._changed.wait_for(lambda: self._held < pool, self._wait):
                raise TimeoutError(
                    f"no world came free in {self._wait:g} s: other sessions hold all {pool}; finish or close one"
                )
            self._held += 1
        try:
            with self.server.start(task_id, reward_profile=reward_profile) as lease:
                yield lease
        finally:
            with self._changed:
                self._held -= 1
                self._changed.notify_all()
