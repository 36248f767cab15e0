"""The one place that knows about `fork`. In a child only the forking thread lives on, so whatever holds a lock, a
thread, a connection or a claim of the parent's must drop it there."""

from __future__ import annotations

import os
import weakref
from typing import Generic, Protocol, TypeVar

T = TypeVar("T")


class WeakRegistry(Generic[T]):
    """The objects that were added and still exist.

    Unlike a WeakSet it can be read while other threads change it, and runs no Python code when an object dies.
    Python would swallow a Ctrl-C that arrived in such code.
    """

    def __init__(self) -> None:
        self._references: set[weakref.ref[T]] = set()

    def add(self, item: T) -> None:
        self._references.add(weakref.ref(item, self._references.discard))

    def list(self) -> list[T]:
        return [item for reference in list(self._references) if (item := reference()) is not None]


class ForkAware(Protocol):
    def after_fork(self) -> None:
        """Forget what belongs to the parent process. It runs in the child, and must not wait for anything."""


_objects: WeakRegistry[ForkAware] = WeakRegistry()


def notify_after_fork(item: ForkAware) -> None:
    _objects.add(item)


def _notify_all() -> None:
    for item in _objects.list():
        item.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_notify_all)
