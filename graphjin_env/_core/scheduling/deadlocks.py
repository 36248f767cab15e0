"""A thread must not wait for worlds that only it can give back. This runs on that thread, before it waits."""

from __future__ import annotations

import inspect
import threading
from collections import Counter
from collections.abc import Iterator, Set
from types import FrameType

from ...errors import InvalidRequest
from ..concurrency.cancel import current_scope
from ..concurrency.loop import ask, post
from ..concurrency.threads import users_thread
from ..transport.endpoint import wait_listeners
from .dispatcher import Dispatcher
from .slot import Slot
from .worlds import Worlds, all_worlds


def make_way(urls: Set[str], worlds: Worlds | None = None, own: Dispatcher | None = None) -> None:
    """If this thread is about to wait, and no world is free, have the runs that it has paused give some up."""
    for run in _other_runs(urls, own):
        if run.paused_by == users_thread():
            post(_make_way, run, urls, worlds, own)


wait_listeners.append(make_way)


def _make_way(paused: Dispatcher, urls: Set[str], worlds: Worlds | None, own: Dispatcher | None) -> None:
    """It runs on the loop. The youngest episodes go first, because they lose the least."""
    its_pool, own_slots = paused.scheduler.worlds, own.slots if own else set()
    taken = [slot for pool in _pools_on(urls) for slot in pool.slots - own_slots]
    youngest_first = sorted(paused.slots, key=lambda slot: -slot.since)
    wanted = min(own.unfinished, own.scheduler.concurrency) if own else 1
    if its_pool is worlds:
        is_same_runner = own is not None and own.scheduler is paused.scheduler
        has_no_share = is_same_runner and len(paused.slots) >= paused.scheduler.concurrency
        if has_no_share or len(its_pool.slots - own_slots) >= its_pool.capacity:
            paused.make_way(youngest_first[:wanted])
        return
    # Another pool does not know which worlds are taken, and would wait inside any server that is full.
    in_use = Counter(slot.server.endpoint.url for slot in taken if slot.server)
    for server in its_pool.servers:
        if server.endpoint.url in urls and in_use[server.endpoint.url] >= server.pool:
            paused.make_way([slot for slot in youngest_first if slot.server is server][:wanted])


def endless_wait(worlds: Worlds, own: Dispatcher | None = None) -> InvalidRequest | None:
    """Return an error if this thread holds every world that it could get."""
    urls = worlds.servers.urls
    held: Counter[tuple[Worlds, object]] = Counter()  # By pool and holder.
    remedy = "end a session first, or pass `wait=` if another thread will"
    for run in _other_runs(urls, own):
        if run.answered_by == users_thread() and run.paused_by != users_thread() and run.unfinished:
            pool = run.scheduler.worlds
            elsewhere = sum(server.pool for server in pool.servers if server.endpoint.url not in urls)
            held[pool, run.scheduler] += max(0, min(run.unfinished, run.scheduler.limit) - elsewhere)
            remedy = "a queue or collector needs it to answer prompts, so close it first, or wait inside `updating()`"
    for pool in _pools_on(urls):
        for slot in _this_threads_slots(pool):
            if slot.outcome is None and slot.server and slot.server.endpoint.url in urls:
                held[pool, slot.holder] += 1
    holds_the_servers = held.total() >= sum(server.pool for server in worlds.servers)
    holds_the_pool = sum(count for (pool, _), count in held.items() if pool is worlds) >= worlds.full_capacity
    holds_its_share = own is not None and held[worlds, own.scheduler] >= own.scheduler.concurrency
    if holds_the_servers or holds_the_pool or holds_its_share:
        return InvalidRequest(f"this thread would wait for ever for worlds that it holds itself: {remedy}")
    return None


def _this_threads_slots(pool: Worlds) -> set[Slot]:
    """The attempt that this thread is playing, and the sessions that only it can end."""
    slots, frames = list(pool.slots), set(open_frames())
    playing = {slot for slot in slots if slot.attempt.scope is current_scope.get()}
    sessions = {slot for slot in slots if slot.opened_in in frames}
    return playing | sessions if sessions and not _has_workers() else playing


def _has_workers() -> bool:
    """Whether the program has threads to which this one may have handed its sessions, and which will end them."""
    not_workers = {threading.current_thread(), threading.main_thread()}
    # The loop lists them. A thread that ends meanwhile is freed there, where that cannot swallow a Ctrl-C.
    return ask(lambda: any(not thread.daemon for thread in set(threading.enumerate()) - not_workers))


def open_frames() -> Iterator[FrameType]:
    """The functions that this thread is in, innermost first, without those that only pass a `with` block on."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__") != "contextlib" and frame.f_globals.get("__package__") != __package__:
            yield frame


def _pools_on(urls: Set[str]) -> list[Worlds]:
    return [worlds for worlds in all_worlds.list() if worlds.servers.urls & urls]


def _other_runs(urls: Set[str], own: Dispatcher | None) -> list[Dispatcher]:
    clients = [client for worlds in _pools_on(urls) for client in worlds.clients.list()]
    return [client for client in clients if isinstance(client, Dispatcher) and client is not own]
