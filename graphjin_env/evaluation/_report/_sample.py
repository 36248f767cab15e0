"""As many transcripts as a page can hold, with each repeated text stored once."""

from __future__ import annotations

import enum
import heapq
import itertools
import re
from collections import Counter
from typing import Any

from ..._core.types.episode import Episode
from ._tables import encode
from ._transcript import transcript

TRANSCRIPT_BYTES = 14_000_000  # For the whole page.

Rank = tuple[float, ...]  # It starts with a `Need`.

# Each prompt repeats the programs and results of the turns before it, and those are its long lines.
_LONG_LINE = re.compile(r"^(.{200,})", re.MULTILINE)


class Need(enum.IntEnum):
    """Why the page needs a transcript, the best reason first."""

    ASKED_FOR = 0
    OPENED_FIRST = 1  # A task that regressed in the pair that the page opens with, or a step that has a button.
    REGRESSED = 2  # In any other pair.
    SHOWS_THE_REST = 3  # A task's first pass or first failure, or a step's first group.
    NONE = 4


class Sample:
    """The transcripts of the lowest ranks that fit the budget, chosen in one pass and in bounded memory."""

    def __init__(self) -> None:
        self._kept: dict[Rank, tuple[str, list[tuple[int, ...]]]] = {}  # the key, and each part as numbers of texts
        self._highest_first: list[Rank] = []  # a heap of negated ranks
        self._lowest_dropped: Rank | None = None
        self._numbers: dict[str, int] = {}
        self._texts: dict[int, str] = {}
        self._uses: Counter[int] = Counter()
        self._next_number = itertools.count()
        self._next_log = itertools.count()
        self._bytes = 0

    def add_log(self) -> int:
        """A number with which a log makes its ranks and keys its own."""
        return next(self._next_log)

    def offer(self, rank: Rank, key: str, episode: Episode) -> None:
        """The page finds the transcript by `key`. It replaces an earlier one of the same rank."""
        if self._lowest_dropped and rank >= self._lowest_dropped:
            return
        self._discard(rank)
        parts = [
            tuple(map(self._use, [part.kind, part.title, *filter(None, _LONG_LINE.split(part.text))]))
            for part in transcript(episode)
        ]
        self._kept[rank] = key, parts
        self._bytes += len(encode(self._kept[rank]))
        heapq.heappush(self._highest_first, _negated(rank))
        while self._bytes > TRANSCRIPT_BYTES:
            self._lowest_dropped = _negated(heapq.heappop(self._highest_first))
            self._discard(self._lowest_dropped)

    def _discard(self, rank: Rank) -> None:
        if entry := self._kept.pop(rank, None):
            self._bytes -= len(encode(entry))
            for number in itertools.chain(*entry[1]):
                self._release(number)

    def to_json(self) -> dict[str, Any]:
        return {"transcripts": dict(self._kept.values()), "texts": self._texts}

    def _use(self, text: str) -> int:
        if (number := self._numbers.get(text)) is None:
            number = self._numbers[text] = next(self._next_number)
            self._texts[number] = text
            self._bytes += len(encode({number: text}))
        self._uses[number] += 1
        return number

    def _release(self, number: int) -> None:
        self._uses[number] -= 1
        if not self._uses[number]:
            text = self._texts.pop(number)
            del self._uses[number], self._numbers[text]
            self._bytes -= len(encode({number: text}))


def _negated(rank: Rank) -> Rank:
    return tuple(-number for number in rank)
