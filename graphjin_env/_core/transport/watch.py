"""Noticing that a server has restarted or gone silent while episodes are open on it.

A restarted server hands out the same episode ids again, and may be another build or serve the other side of the split.
So its /health is read twice a second while it is in use, and at once after any sign of trouble.
"""

from __future__ import annotations

import contextlib
import math
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from ...errors import FailureKind, GraphJinError
from ..concurrency.loop import later, now
from ..concurrency.threads import notify_after_fork
from ..types.server_info import lookup
from .http import CONNECTION_REFUSED, Transport

BEAT_SECONDS = 0.5  # A real server takes about 2 s to boot, so at least one check sees each restart.
LOOK_SECONDS = 5.0
_STALL_SECONDS = 2.0  # a /health that takes this long shows that the server stood still
_NO_ANSWER = (FailureKind.REQUEST_TIMEOUT, FailureKind.UNREACHABLE)


class Watch:
    """`get_health(timeout, tries)` reads /health. `listener` is told each answer, and each silence that has lasted."""

    def __init__(self, transport: Transport, get_health: Callable[[float, int], dict[str, Any]]) -> None:
        self.restarts = 0  # as far as we have seen; an episode from before the latest one is gone
        self.silent_at = -math.inf  # when it last refused a connection, or was seen to stand still
        self.listener: Callable[[dict[str, Any] | GraphJinError], object] | None = None
        self._transport, self._get_health = transport, get_health
        self._lock = threading.Lock()
        self._users: weakref.WeakSet[object] = weakref.WeakSet()
        self._is_beating = False
        self._boot_ms: object = None
        self._highest_ids: dict[str, int] = {}
        self._errors = self._explained_signs = self._unanswered_beats = 0
        self._looked_at = math.inf
        notify_after_fork(self)

    def after_fork(self) -> None:
        """To a child, the parent's episodes are as gone as after a restart."""
        self._lock, self._users, self._is_beating = threading.Lock(), weakref.WeakSet(), False
        self.restarts += 1

    def follow(self, user: object) -> None:
        """Keep reading /health until `unfollow`."""
        self._users.add(user)
        with self._lock:
            if not self._is_beating:
                self._is_beating = True
                later(BEAT_SECONDS, self._beat, blocks=True)

    def unfollow(self, user: object) -> None:
        self._users.discard(user)

    @property
    def in_doubt(self) -> bool:
        """Whether the server may have restarted since /health was last read."""
        return self._signs() != self._explained_signs or time.monotonic() - self._looked_at > 3 * BEAT_SECONDS

    def note(self, error: GraphJinError) -> None:
        """Any failed request may be a sign of a restart, and the next /health tells.

        A refused connection may be only a proxy's. It counts as a restart if /health tells no boots apart.
        """
        with self._lock:
            self._errors += 1
            if error.code == CONNECTION_REFUSED:
                self.silent_at = now()
                if self._boot_ms is None:
                    self._restarted()

    def expect_id(self, route: str) -> Callable[[str], None]:
        """Call this before a request for a world, and its result with the new id. Ids only rise, until a restart."""
        restarts, floor = self.restarts, self._highest_ids.get(route, 0)

        def granted(episode_id: str) -> None:
            if (digits := episode_id.rpartition("-")[2]).isdecimal() and len(digits) < 20:
                with self._lock:
                    if int(digits) <= floor and restarts == self.restarts:
                        self._errors += 1
                        self._restarted()
                    self._highest_ids[route] = max(int(digits), self._highest_ids.get(route, 0))

        return granted

    def recheck_health(self, timeout: float | None = None) -> None:
        """Bring `restarts` up to date if that is needed, and possible."""
        if self.in_doubt:
            with contextlib.suppress(GraphJinError):
                self.look(timeout)

    def look(self, timeout: float | None = None, tries: int = 1) -> dict[str, Any]:
        """Read /health now."""
        signs, started = self._signs(), time.monotonic()
        try:
            health = self._get_health(timeout or LOOK_SECONDS, tries)
        except GraphJinError as error:
            # A proxy hides /health, so asking again is no use.
            if error.kind in (FailureKind.REFUSED, FailureKind.BAD_REPLY):
                self._explained_signs, self._looked_at = self._signs(), math.inf
            raise
        finally:
            if time.monotonic() - started > _STALL_SECONDS:
                self.silent_at = now()
        # The server sends no id for a boot, so we use how long the boot took.
        boot_ms = lookup(health, "capabilities.boot_ms")
        with self._lock:
            if self._boot_ms not in (None, boot_ms):
                self._restarted()
            self._boot_ms = boot_ms
        if self.listener:
            self.listener(health)
        self._explained_signs, self._looked_at = signs, time.monotonic()
        return health

    def _signs(self) -> int:
        return self._errors + self._transport.idle.count_hang_ups()

    def _restarted(self) -> None:
        self.restarts += 1
        self._boot_ms, self._highest_ids = None, {}

    def _beat(self) -> None:
        with self._lock:
            if not self._users:
                self._is_beating, self._unanswered_beats = False, 0
                return
        try:
            self.look()
            self._unanswered_beats = 0
        except GraphJinError as error:
            # One timeout is not enough: it may be this process that stood still.
            self._unanswered_beats = self._unanswered_beats + 1 if error.kind in _NO_ANSWER else 0
            if self._unanswered_beats >= 2 and self.listener:
                self.listener(error)
        finally:
            later(BEAT_SECONDS, self._beat, blocks=True)
