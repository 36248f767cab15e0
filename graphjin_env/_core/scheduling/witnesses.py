"""Whether the server, the model and this process kept their usual pace while an episode ran.

An episode that runs out of time, or breaks off, may be a slow sample or a victim. It counts against the model only if
graded episodes on the same server bear witness that nothing else was wrong. An ungraded episode is no witness.
"""

from __future__ import annotations

import asyncio
import itertools
from collections import deque
from enum import Enum
from statistics import median, median_high
from typing import NamedTuple

from ..concurrency.loop import now
from .servers import Server
from .slot import Slot

_GRADES_KEPT = 1000


class Doubt(Enum):
    """Why an ending cannot be put down to the model."""

    UNSEEN = "no other episode was graded, so the model may not be to blame"
    FAILING = "a probe failed too"
    STOOD_STILL = "everything stood still for much of its time"
    OVERLOADED = "every episode was slow"


class _Grade(NamedTuple):
    server: Server | None
    progress: list[float]  # When it began, when each answer came from the model or the server, and when it ended.
    seconds_paused: float
    load: int  # How many episodes were open when it ended.

    @property
    def ended(self) -> float:
        return self.progress[-1]

    @property
    def seconds(self) -> float:
        return self.ended - self.progress[0] - self.seconds_paused

    @property
    def waits(self) -> list[tuple[float, float]]:
        """From when to when it waited for each answer. The time for which we paused it is taken off each."""
        return [(asked, answered - self.seconds_paused) for asked, answered in itertools.pairwise(self.progress)]


class Witnesses:
    """A runner's latest graded episodes."""

    def __init__(self) -> None:
        self.failing: set[Server | None] = set()  # The servers on which a probe has failed since their last grade.
        self._grades: deque[_Grade] = deque(maxlen=_GRADES_KEPT)
        self._an_attempt_ended = asyncio.Event()

    def add(self, slot: Slot, *, is_graded: bool, load: int) -> None:
        if is_graded:
            attempt = slot.attempt
            self._grades.append(_Grade(slot.server, [*attempt.progress, now()], attempt.seconds_paused, load))
            self.failing.discard(slot.server)
        self._an_attempt_ended.set()

    def has_grade_after(self, slot: Slot) -> bool:
        """Whether the slot's server has graded an episode since the slot's own ended."""
        later = itertools.takewhile(lambda grade: grade.ended >= slot.ended_at, reversed(self._grades))
        return any(grade.server is slot.server for grade in later)

    async def wait_for_grade_after(self, slot: Slot, others: list[Slot], seconds: float) -> None:
        """Wait until there is one, or until these other attempts have ended, but for no more than `seconds`."""
        deadline = now() + seconds
        while not self.has_grade_after(slot) and any(other.outcome is None for other in others) and now() < deadline:
            self._an_attempt_ended.clear()
            timer = asyncio.get_running_loop().call_at(deadline, self._an_attempt_ended.set)
            await self._an_attempt_ended.wait()
            timer.cancel()

    def doubt_about(self, slot: Slot, limit: float) -> Doubt | None:
        """Why the slot's ending is not the model's, or None if it is. `limit` is the seconds that it was allowed."""
        began, ended = slot.attempt.began or slot.since, slot.ended_at
        grades = [grade for grade in self._grades if grade.server is slot.server and grade.ended >= began - limit]
        if slot.seconds_stopped > limit / 8 or self._stood_still(grades, began, limit):
            return Doubt.STOOD_STILL
        latest = [grade.seconds for grade in grades if grade.ended >= (began + ended) / 2]
        if latest and median_high(latest) > limit / 2:
            return Doubt.OVERLOADED
        if slot.server in self.failing:
            return Doubt.FAILING
        if not self.has_grade_after(slot):
            return Doubt.UNSEEN
        # A probe that is quick on an idle model does not show how the model does with many episodes at once.
        was_slow = ended - began > limit / 2
        return Doubt.OVERLOADED if was_slow and all(2 * grade.load < slot.load for grade in grades) else None

    def _stood_still(self, grades: list[_Grade], since: float, limit: float) -> bool:
        """Whether nothing was answered for a quarter of the limit, and a graded episode had to wait in silence too.

        A silence alone shows nothing: every open episode may be a slow sample.
        """
        if len(self._grades) == _GRADES_KEPT:  # What came before the oldest one is not known.
            since = max(since, self._grades[0].ended)
        answers = sorted(time for grade in grades for time in grade.progress[1:] if time > since)
        silences = [(start, end) for start, end in itertools.pairwise([since, *answers]) if end - start > limit / 10]
        if not (long_ones := [start for start, end in silences if end - start > limit / 4]):
            return False
        before = [grade for grade in self._grades if grade.ended <= long_ones[0]]
        usual = median(max(end - start for start, end in grade.waits) for grade in before) if before else 0.0
        return any(
            min(end, answered) - max(start, asked) > max(2 * usual, limit / 10)
            for start, end in silences
            for grade in grades
            for asked, answered in grade.waits
        )
