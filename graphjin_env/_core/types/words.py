"""Counts, as summaries say them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping


def tally(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in Counter(counts).most_common())


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
