"""A thread that waits for a world inside `updating()` gets one from the run that it has paused, if none is free."""

from __future__ import annotations

from collections import Counter
from collections.abc import Set

from ..concurrency.loop import post
from ..concurrency.threads import users_thread
from ..transport.endpoint import wait_listeners
from .dispatcher import Dispatcher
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


def _pools_on(urls: Set[str]) -> list[Worlds]:
    return [worlds for worlds in all_worlds.list() if worlds.servers.urls & urls]


def _other_runs(urls: Set[str], own: Dispatcher | None) -> list[Dispatcher]:
    clients = [client for worlds in _pools_on(urls) for client in worlds.clients.list()]
    return [client for client in clients if isinstance(client, Dispatcher) and client is not own]
