"""External episodes as a GEM environment. Importing this module registers it as `ENV_ID`."""

from __future__ import annotations

import contextlib
import itertools
import random
import threading
import time
import weakref
from collections.abc import Iterable
from typing import Any

from .. import FailureKind, GraphJinError, InvalidRequest, Pool, Task
from ._retry import pause_before_retry
from ._text_episode import Rules, TextEpisode, require_pool

try:
    import gem  # type: ignore[import-not-found]
except ImportError as error:
    raise ImportError("graphjin_env.integrations.gem needs GEM: pip install gem-llm") from error

__all__ = ["ENV_ID", "GraphJinEnv"]

ENV_ID = "graphjin:External-v0"

# The episodes that hold each pool's worlds. A vector resets its members one by one, so a member that waited for
# a sibling's world would wait for ever.
_holders: weakref.WeakKeyDictionary[Pool, set[_Game]] = weakref.WeakKeyDictionary()


class GraphJinEnv(gem.Env):  # type: ignore[misc]
    """Holds one of `pool`'s worlds from `reset` until the episode ends, or until `close`.

        envs = gem.make_vec([ENV_ID] * pool.capacity, pool=pool)

    It plays `tasks` (by default all) in an order shuffled by `seed`. An episode with no answer after `max_turns` is
    truncated, with reward 0. `system` replaces the default instructions. Set `thought_is_open` if the chat template
    ends its prompt with <think>. After a fault the episode is replayed in a new world, up to `retries` times a step.
    `wait` is how many seconds it waits for a world.
    """

    def __init__(
        self,
        pool: Pool,
        tasks: Iterable[Task | str] | None = None,
        *,
        seed: int | None = None,
        max_turns: int = 12,
        system: str | None = None,
        thought_is_open: bool = False,
        retries: int = 5,
        wait: float | None = 60.0,
    ) -> None:
        super().__init__()
        self._pool, self._wait = require_pool("pool", pool), wait
        self._rules = Rules(max_turns, retries, system, thought_is_open)
        self._tasks = [tasks] if isinstance(tasks, Task | str) else list(pool.tasks() if tasks is None else tasks)
        if not self._tasks:
            raise InvalidRequest("tasks is empty")
        self._holders, self._capacity = _holders.setdefault(pool, set()), pool.capacity
        self._random = random.Random(seed)
        self._upcoming: list[Task | str] = []
        self._unplayed: Task | str | None = None
        self._game: _Game | None = None
        self._lock = threading.RLock()  # when a threaded vector's step raises, the other steps are still running

    def reset(self, seed: int | None = None) -> tuple[str, dict[str, Any]]:
        """Start on the next task, or on the same one if it has had no step. A `seed` starts the order anew."""
        with self._lock:
            self.close()
            if seed is not None:
                self._random, self._upcoming, self._unplayed = random.Random(seed), [], None
            # Keeping an unplayed task also means that a vector's late automatic reset changes no prompt.
            task = self._unplayed = self._unplayed or self._next_task()
            game = self._game = _Game(self._pool, task, self._rules, self._wait)
            self._holders.add(game)
            if len(self._holders) > (capacity := max(self._capacity, self._pool.capacity)):  # a server may be resting
                self.close()
                raise InvalidRequest(
                    "there are more environments than worlds, and each holds one between its steps: "
                    f"make at most pool.capacity ({capacity}), and close those that you no longer use"
                )
            self._play(game, None)
            return _as_text(game.episode.opening), {"task_id": game.task_id}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        """Act on the model's text. A fault that outlasts the retries raises a GraphJinError, and ends the episode."""
        if not isinstance(action, str):
            raise InvalidRequest(f"an action must be the model's text, not {type(action).__name__}")
        with self._lock:
            if not (game := self._game):
                raise InvalidRequest("no episode is open: call reset")
            self._unplayed = None
            observation, episode = self._play(game, action), game.episode
            if episode.done:
                self.close()
            info = {"task_id": game.task_id, **({"passed": episode.passed} if episode.done else {})}
            return observation, episode.reward, episode.answered, episode.done and not episode.answered, info

    def close(self) -> None:
        """Give the world back. It can be called twice and from any thread, and `reset` works afterwards."""
        with self._lock:
            game, self._game = self._game, None
            if game:
                self._holders.discard(game)
                game.leave_world()

    def _next_task(self) -> Task | str:
        self._upcoming = self._upcoming or self._random.sample(self._tasks, len(self._tasks))
        return self._upcoming.pop()

    def _play(self, game: _Game, action: str | None) -> str:
        try:
            return game.play(action)
        except BaseException:
            self.close()
            raise


class _Game:
    """One episode as the model sees it, in as many worlds as it takes.

    GEM can neither mask an episode nor start it again, so after a fault the model's actions are repeated in a new
    world. The episode goes on only if that world says exactly what the model has already read.
    """

    episode: TextEpisode
    task_id: str

    def __init__(self, pool: Pool, task: Task | str, rules: Rules, wait: float | None) -> None:
        self._pool, self._task, self._rules, self._wait = pool, task, rules, wait
        self._history: list[tuple[str, str]] = []
        self._opening: list[dict[str, Any]] | None = None
        self._world = contextlib.ExitStack()

    def play(self, action: str | None) -> str:
        """The observation that follows `action`. None starts the episode."""
        fault = None
        for retried in itertools.count():
            try:
                if (fault or action is None) and not self._enter_world():
                    break
                if action is None:
                    return ""
                self._history.append((action, observation := self.episode.step(action)))
                return observation
            except GraphJinError as error:
                fault = error
                self.leave_world()
                time.sleep(pause_before_retry(error, retried, self._rules.retries))
        message = f"a new world did not repeat what the model had read before this fault: {fault}"
        raise GraphJinError(message, kind=FailureKind.EPISODE_GONE) from fault

    def leave_world(self) -> None:
        self._world.close()

    def _enter_world(self) -> bool:
        """Lease a world and replay the episode so far. The result is whether it went the same way."""
        lease = self._world.enter_context(self._pool.lease(self._task, self._wait))
        self.episode, self.task_id = TextEpisode(lease, self._rules), lease.task_id
        self._opening = self._opening or self.episode.opening
        return self.episode.opening == self._opening and all(
            self.episode.step(action) == observation for action, observation in self._history
        )


def _as_text(messages: list[dict[str, Any]]) -> str:
    instructions, *chat = messages
    return "\n\n".join([instructions["content"], *(f"{one.get('role')}: {one.get('content')}" for one in chat)])


gem.register(ENV_ID, GraphJinEnv)
