"""The episodes of one group, which a framework starts together on one event loop, and otherwise keeps apart."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterator

_groups: dict[str, Siblings] = {}


class Siblings:
    """Lets each episode of a group learn how many of them got a reward."""

    def __init__(self) -> None:
        self.size = self._survivors = 0
        self._playing: set[object] = set()
        self._all_ended = asyncio.Event()

    @staticmethod
    @contextlib.contextmanager
    def join(name: str) -> Iterator[Siblings]:
        """Each episode joins from its own task, before it first waits. One that leaves by an error has no reward."""
        siblings = _groups.setdefault(name, Siblings())
        siblings.size += 1
        siblings._playing.add(asyncio.current_task())
        try:
            yield siblings
        finally:
            siblings._end()
            _groups.pop(name, None)

    async def count_survivors(self, has_reward: bool) -> int:
        """Say how this episode ended, and wait for the others."""
        self._survivors += has_reward
        self._end()
        await self._all_ended.wait()
        return self._survivors

    def _end(self) -> None:
        self._playing.discard(asyncio.current_task())
        if not self._playing:
            self._all_ended.set()
