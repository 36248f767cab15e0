"""A thread must not wait for worlds that only it can give back. This runs on that thread, before it waits."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Iterator, Set
from types import FrameType

from .._net._cancel import current_scope
from .._net._loop import post
from .._net._threads import users_thread
from ..errors import InvalidRequest
from ._scheduler import Run, Scheduler
from ._worlds import Worlds, all_worlds


def make_way(urls: Set[str], own: Run | None = None) -> None:
    """Have the runs that this thread has paused give up their worlds on these servers."""
    for run in _other_runs(urls, own):
        if run.paused_by == users_thread():
            post(run.make_way)


def refuse_endless_wait(worlds: Worlds, own: Run | None = None) -> None:
    """Raise if this thread holds every world that it could get."""
    held: Counter[tuple[Worlds, object]] = Counter()
    remedy = "end a session first, or pass `wait=` if another thread will"
    for run in _other_runs(worlds.servers.urls, own):
        if run.answered_by == users_thread() != run.paused_by and run.unfinished:
            held[run.scheduler.worlds, run.scheduler] += min(run.unfinished, run.scheduler.limit)
            remedy = "a stream or collector needs it to answer prompts, so close it first, or wait inside `updating()`"
    frames, scope = set(open_frames()), current_scope.get()
    for pool in _pools_on(worlds.servers.urls):
        for slot in list(pool.slots):
            if (slot.opened_in in frames or slot.attempt.scope is scope) and not slot.has_ended:
                held[pool, slot.holder] += 1
    scheduler: Scheduler | None = own.scheduler if own else None
    in_this_pool = sum(count for (pool, _), count in held.items() if pool is worlds)
    holds_the_servers = held.total() >= sum(server.pool for server in worlds.servers)
    holds_its_share = scheduler is not None and held[worlds, scheduler] >= scheduler.concurrency
    if holds_the_servers or holds_its_share or in_this_pool >= worlds.full_capacity:
        raise InvalidRequest(f"this thread would wait for ever for worlds that it holds itself: {remedy}")


def open_frames() -> Iterator[FrameType]:
    """The functions that this thread is in, innermost first, without those that only pass a `with` block on."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__") != "contextlib" and frame.f_globals.get("__package__") != __package__:
            yield frame


def _pools_on(urls: Set[str]) -> list[Worlds]:
    return [worlds for worlds in all_worlds.list() if worlds.servers.urls & urls]


def _other_runs(urls: Set[str], own: Run | None) -> list[Run]:
    clients = [client for worlds in _pools_on(urls) for client in worlds.clients.list()]
    return [client for client in clients if isinstance(client, Run) and client is not own]
