"""Saying so when a run, a session or an update has waited far longer than is usual."""

from __future__ import annotations

import asyncio
import itertools
import logging
import math
import time
from collections import deque
from collections.abc import Collection, Iterator

from ..concurrency.loop import now
from ..episodes.attempt import MODEL, TRAINER
from .slot import Slot

log = logging.getLogger(__name__)

_LEAST_SECONDS = 10.0
_REMEMBERED_EPISODES = 100
# The limits while nothing is usual yet. A real model's first answer can take a while.
_FIRST_ANSWER_SECONDS, _FIRST_WORLD_SECONDS = 120.0, 30.0
_END_IT = "set `episode_timeout` to end such episodes"
_ADVICE_FOR_A_WORLD = (
    "If this thread holds them itself, end a session or close a collector first, or wait inside `updating()`"
)


class StallWatch:
    """Looks at a pool's `open` and `queued` slots once a second, and warns once of each stall."""

    def __init__(self, open: Collection[Slot], queued: Collection[Slot]) -> None:
        self._open, self._queued = open, queued
        self._longest_waits: deque[float] = deque(maxlen=_REMEMBERED_EPISODES)
        self._last_end = self._warned_at = -math.inf
        self._is_watching = False

    def start(self) -> None:
        if not self._is_watching and (self._open or self._queued):
            self._is_watching = True
            asyncio.get_running_loop().call_later(1.0, self._look)

    def note_end(self, slot: Slot) -> None:
        self._last_end, attempt = now(), slot.attempt
        if slot.error is None and len(attempt.progress) > 1:
            longest = max(later - earlier for earlier, later in itertools.pairwise(attempt.progress))
            self._longest_waits.append(longest - attempt.seconds_paused)

    def _look(self) -> None:
        self._is_watching = False
        self.start()
        # The quickest episodes end first, so they show what is usual only once they are as many as the open ones.
        is_known = len(self._longest_waits) >= min(len(self._open), _REMEMBERED_EPISODES)
        for slot, seconds, what in self._waits():
            at_first = _FIRST_ANSWER_SECONDS if slot.attempt.began is not None else _FIRST_WORLD_SECONDS
            allowed = max(2 * max(self._longest_waits), _LEAST_SECONDS) if is_known else at_first
            if seconds > allowed and now() - seconds >= self._warned_at:
                self._warned_at, since = now(), time.strftime("%H:%M:%S", time.localtime(time.time() - seconds))
                log.warning("%s has waited %.0f s, since %s, for %s", _who_waits(slot), seconds, since, what)

    def _waits(self) -> Iterator[tuple[Slot, float, str]]:
        """For each runner or session that is waiting: one of its slots, how long none has moved, and for what."""
        by_holder: dict[object, list[Slot]] = {}
        for slot in self._open:
            is_in_the_users_hands = slot.gate is None and slot.attempt.waiting_for == MODEL
            if slot.attempt.waiting_for != TRAINER and not is_in_the_users_hands:
                by_holder.setdefault(slot.holder, []).append(slot)
        for slots in by_holder.values():
            waits = [min(slot.attempt.seconds_waiting, now() - slot.since) for slot in slots]
            oldest = slots[waits.index(max(waits))]
            yield oldest, min(waits), _what_it_needs(oldest, len(slots))
        last_move = max([self._last_end, *(slot.attempt.last_active for slot in self._open)])
        for slot in self._queued if self._open else ():  # With no world held, the servers are down, which was said.
            if slot.holder not in by_holder and not (slot.gate and slot.gate.is_pausing):
                since = max(last_move, slot.since, slot.gate.opened_at if slot.gate else -math.inf)
                what = f"a world. {len(self._open)} are held by episodes that are not moving. {_ADVICE_FOR_A_WORLD}"
                yield slot, now() - since, what
                return


def _who_waits(slot: Slot) -> str:
    return "a session" if slot.gate is None else "`updating()`" if slot.gate.is_closed else "a run"


def _what_it_needs(slot: Slot, count: int) -> str:
    assert slot.server
    attempt, url = slot.attempt, slot.server.endpoint.url
    if attempt.began is None:
        return (
            f"{url} to grant a world. Another process or pool holds them all, or one that was killed left them taken "
            f"for five to ten minutes. Share one `Pool`, or divide the worlds with `ranks`. {_ADVICE_FOR_A_WORLD}"
        )
    episode = f"{attempt.task.slug or attempt.task.task_id}" + (f" and {count - 1} more" if count > 1 else "")
    if attempt.waiting_for != MODEL:
        return f"the server {url}, in {episode}. Read that server's log, or {_END_IT}"
    cause = f", because {attempt.scope.blameless_wait}" if attempt.scope.blameless_wait else ""
    return f"the model, in {episode}{cause}. Check that the policy's calls return, or {_END_IT}"
