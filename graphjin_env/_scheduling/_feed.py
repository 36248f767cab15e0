"""Reading a user's iterator of tasks, a little ahead of the worlds."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Iterator
from functools import partial
from queue import SimpleQueue

from .._model._values import Task
from .._net._loop import ask
from .._net._threads import start_thread, take

_READ_SECONDS = 0.05  # How long the caller waits for its iterator before it turns to finished groups.


class Feed:
    """An iterator of tasks, each of which gets `n` attempts. One that `may_block` is read on another thread."""

    def __init__(self, tasks: Iterator[Task], n: int, *, may_block: bool) -> None:
        self.n, self.exhausted = n, False
        self._tasks, self._may_block = tasks, may_block
        self._results: SimpleQueue[tuple[Task | BaseException | None]] = SimpleQueue()
        self._is_reading = False

    def take(self, wake: Callable[[], object]) -> Task | None:
        """The next task, or None if there is none just now. `wake` is called when one has been read."""
        if self.exhausted:
            return None
        wait = 0.0
        if not self._is_reading:
            self._is_reading, wait = True, _READ_SECONDS
            read = partial(contextvars.copy_context().run, self._read, wake)
            if not (self._may_block and ask(partial(start_thread, read))):
                self._read(wake)
        if not (result := take(self._results, wait)):
            return None
        self._is_reading = False
        if isinstance(task := result[0], BaseException):
            raise task
        self.exhausted = task is None
        return task

    def _read(self, wake: Callable[[], object]) -> None:
        try:
            self._results.put((next(self._tasks, None),))
        except BaseException as error:
            self._results.put((error,))
        wake()
