"""The pool of worlds, the episodes that hold them, and the latency and faults that each episode is dealt."""

from __future__ import annotations

import random
import sqlite3
import threading
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ._agent import Agent
from ._database import new_world
from ._session import Session
from ._tasks import Task
from ._web import HangUp, Refusal, Request

FAULTS = ("500", "410", "504", "lost_reply", "outage")  # These are dealt by default.
CATALOG_FAULT = "catalog_seed_failed"

_LATENCY_SIGMA = 0.59  # The spread of episode times in GraphJin's published run.
_REFUSALS = {"500": "episode_failed", "410": "episode_gone", "504": "episode_timeout"}


@dataclass(eq=False)
class OpenEpisode:
    episode_id: str
    session: Session
    latency: float
    fault: str | None
    fault_turn: int
    expires: float = float("inf")
    started: float = field(default_factory=time.monotonic)
    busy: threading.Lock = field(default_factory=threading.Lock)
    ended: threading.Event = field(default_factory=threading.Event)
    state: Any = None  # its Agent, or an external episode's McpEndpoint

    def delay(self, request: Request | None = None) -> None:
        """Spend the episode's latency, once. It is cut short by the episode's end, or by `request` hanging up."""
        until, self.latency = time.monotonic() + self.latency, 0.0
        while (left := until - time.monotonic()) > 0 and not self.ended.wait(min(left, 0.05)):
            if request:
                request.check_connected()


class WorldPool:
    def __init__(self, size: int, *, latency: float, fault_rate: float, faults: Sequence[str], seed: int) -> None:
        if size < 1:
            raise ValueError(f"pool must be at least 1, not {size}")
        if not latency >= 0 or not 0 <= fault_rate <= 1:
            raise ValueError("latency must not be negative, and fault_rate must be between 0 and 1")
        if not faults or not set(faults) <= {*FAULTS, CATALOG_FAULT}:
            raise ValueError(f"faults must be some of {', '.join(FAULTS)} and {CATALOG_FAULT}, not {faults!r}")
        self.size, self.peak = size, 0
        self.episodes: dict[str, OpenEpisode] = {}
        self._latency, self._fault_rate, self._faults, self._seed = latency, fault_rate, faults, seed
        self._changed = threading.Condition()
        self._started: Counter[str] = Counter()  # how many episodes of each mode, and of each attempt
        self.dealt: Counter[str] = Counter()  # how many episodes, and how many of them with a fault
        self._closed = False

    @cached_property
    def _untouched(self) -> sqlite3.Connection:
        """Each episode gets a copy. It is opened late, so that a sandbox that fails to start leaves nothing open."""
        return new_world()

    def start(self, mode: str, task: Task, profile: str, request: Request) -> OpenEpisode:
        """Wait for a world without limit. Hanging up leaves the queue."""
        repeat = request.json().get("repeat")  # only a hosted request has one
        attempt = f"{task.task_id}/{repeat}" if repeat else task.task_id
        with self._changed:
            while len(self.episodes) >= self.size and not self._closed:
                self._changed.wait(0.05)
                request.check_connected()
            if self._closed:
                raise HangUp
            self._started.update([mode, attempt])
            rng = random.Random(f"{self._seed}/{attempt}/{self._started[attempt]}")
            faults = [fault for fault in self._faults if fault != CATALOG_FAULT or mode != "external"]
            episode = OpenEpisode(
                episode_id=f"{mode}-{self._started[mode]}",
                session=Session(task, new_world(self._untouched), profile, is_external=mode == "external"),
                latency=self._latency * rng.lognormvariate(0, _LATENCY_SIGMA),
                fault=rng.choice(faults) if faults and rng.random() < self._fault_rate else None,
                fault_turn=rng.randint(1, 2),
            )
            self.episodes[episode.episode_id] = episode
            self.dealt.update(episodes=1, faults=episode.fault is not None)
            self.peak = max(self.peak, len(self.episodes))
            return episode

    def find(self, mode: str, episode_id: str) -> OpenEpisode:
        episode = self.episodes.get(episode_id)
        if episode is None or not episode.episode_id.startswith(mode) or episode.state is None:
            raise Refusal(410, "episode_gone", f"{episode_id} has ended or was reclaimed")
        return episode

    def end(self, episode: OpenEpisode) -> None:
        """Take the world back. The caller must not hold `episode.busy`."""
        episode.ended.set()
        with episode.busy:
            if isinstance(episode.state, Agent):
                episode.state.close()
            episode.session.world.close()
        with self._changed:
            self.episodes.pop(episode.episode_id, None)
            self._changed.notify()

    def inject(self, episode: OpenEpisode) -> None:
        """Raise the episode's fault, if it is one of HTTP. The others show in the score."""
        fault, episode.fault = episode.fault, None
        if fault == "lost_reply":
            raise HangUp
        if fault in _REFUSALS:
            if fault == "410":
                self.end(episode)
            raise Refusal(int(fault), _REFUSALS[fault], "injected by the sandbox")

    def reclaim(self) -> None:
        now = time.monotonic()
        for episode in list(self.episodes.values()):
            if episode.expires < now and not episode.busy.locked():
                self.end(episode)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._untouched.close()
        for episode in list(self.episodes.values()):
            self.end(episode)
