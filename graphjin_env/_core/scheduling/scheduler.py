"""A runner's settings and totals, and when its runs are hopeless."""

from __future__ import annotations

import logging
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from ...errors import FailureKind, GraphJinError
from ..episodes.attempt import Attempt
from ..transport.endpoint import Endpoint
from ..types.episode import Episode
from ..types.failures import Failure
from .faults import RecentResults
from .witnesses import Witnesses
from .worlds import Worlds

log = logging.getLogger(__name__)

Play = Callable[[Endpoint, Attempt], Episode]  # Plays one episode on the given server.

_REFUSALS = 3  # Not the first, because the server guesses that its provider refused from a policy's words.


@dataclass(eq=False)
class Scheduler:
    """What the runs of one runner share."""

    worlds: Worlds
    play: Play
    mode: str
    retries: int
    concurrency: int
    reward_profile: str | None
    episode_timeout: float | None
    suspect_reward: float | None
    recent: RecentResults = field(init=False)
    witnesses: Witnesses = field(default_factory=Witnesses)
    is_closed: bool = False
    warned_of_outage_at: float = -math.inf
    ended: Counter[bool] = field(default_factory=Counter)  # By whether it was graded.
    retried: Counter[str] = field(default_factory=Counter)
    probes: Counter[bool] = field(default_factory=Counter)  # By whether it was graded.
    _warned_of: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.recent = self.worlds.take_over_streak()

    @property
    def limit(self) -> int:
        """How many attempts may run now."""
        return min(self.worlds.capacity, self.concurrency)

    @property
    def running(self) -> int:
        return self.worlds.held_by(self)

    @property
    def hopeless_streak(self) -> int:
        """How many faults in a row stop the runs. One broken task must not, nor one blip that hits every world."""
        faults = max(20, 3 * min(self.worlds.full_capacity, self.concurrency))
        return faults if self.recent.failures_span_many_tasks else 10 * faults

    def is_hopeless(self, last: Failure) -> bool:
        if last.kind is FailureKind.PROVIDER_REFUSED:
            return self.recent.streak.total() >= _REFUSALS
        # Faults are quick and grades are slow, so an episode that is still playing may yet work.
        return not self.running and self.recent.streak.total() >= self.hopeless_streak

    def give_up(self, last: Failure) -> GraphJinError:
        """End the streak of faults, and return the error that stops the runs."""
        count = _REFUSALS if last.kind is FailureKind.PROVIDER_REFUSED else self.hopeless_streak
        self.recent.streak.clear()
        return GraphJinError(f"nothing can be graded: {count} attempts in a row failed, last {last}", kind=last.kind)

    def warn_once(self, message: str, *arguments: object) -> None:
        if message not in self._warned_of:
            self._warned_of.add(message)
            log.warning(message, *arguments)
