"""External episodes as a GEM environment. Importing this module registers it as `ENV_ID`."""

from __future__ import annotations

import contextlib
import copy
import random
import re
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from .. import GraphJinError, InvalidRequest, Lease, Pool, Task
from . import refuse_held_out
from ._external import Replay, TextRules, require_pool, retrying

try:
    import gem  # type: ignore[import-not-found]
except ImportError as error:
    raise ImportError("graphjin_env.integrations.gem needs GEM: pip install gem-llm") from error

__all__ = ["ENV_ID", "GraphJinEnv"]

ENV_ID = "graphjin:External-v0"

T = TypeVar("T")
_CUT_OFF = re.compile(r"<[|\uff5c]INVALID_ACTION[|\uff5c]>")  # What GEM's trainers send for a reply that was cut off.
_NO_POOL = 'give it a pool or, for a trainer that passes none, call gem.register("my-id", GraphJinEnv, pool=Pool(url))'

# The environments that hold each pool's worlds. A vector resets its members one by one, so a member that waited for
# a sibling's world would wait for ever.
_holders: weakref.WeakKeyDictionary[Pool, set[GraphJinEnv]] = weakref.WeakKeyDictionary()


class GraphJinEnv(gem.Env):  # type: ignore[misc]
    """Holds one of `pool`'s worlds from `reset` until the episode ends, or until `close`.

        envs = gem.make_vec([ENV_ID] * pool.capacity, pool=pool)

    It plays `tasks` (by default all) in an order shuffled by `seed`. An episode with no answer after `max_turns` is
    both terminated and truncated, with reward 0. `system` replaces the default instructions. Set `thought_is_open` if
    the chat template ends its prompt with <think>. After a fault the episode is replayed in a new world, up to
    `retries` times a step. `wait` is how many seconds it waits for a world. Only with `eval` may the pool serve the
    held-out side.

    `copy.deepcopy` and `spawn` give an environment at the same point of the same episode, which takes a world of its
    own at its first step.
    """

    def __init__(
        self,
        pool: Pool | None = None,
        tasks: Iterable[Task | str] | None = None,
        *,
        seed: int | None = None,
        eval: bool = False,
        max_turns: int = 12,
        system: str | None = None,
        thought_is_open: bool = False,
        retries: int = 5,
        wait: float | None = 60.0,
    ) -> None:
        super().__init__()
        if pool is None:
            raise InvalidRequest(f"GraphJinEnv has no server: {_NO_POOL}")
        self._pool, self._wait = require_pool("pool", pool), wait
        if not eval:
            refuse_held_out(pool, "pass eval=True to gem.make or gem.register")
        self._rules = TextRules(max_turns, retries, system, thought_is_open)
        self._tasks = [tasks] if isinstance(tasks, Task | str) else list(pool.tasks() if tasks is None else tasks)
        if not self._tasks:
            raise InvalidRequest("tasks is empty")
        self._capacity = pool.capacity
        self._is_copy = False
        self._random = random.Random(seed)
        self._upcoming: list[Task | str] = []
        self._unplayed: Task | str | None = None
        self._task: Task | str = ""
        self._replay: Replay | None = None  # Of the open episode.
        self._lease: Lease | None = None
        self._world = contextlib.ExitStack()
        self._lock = threading.RLock()  # when a threaded vector's step raises, the other steps are still running

    def reset(self, seed: int | None = None) -> tuple[str, dict[str, Any]]:
        """Start on the next task, or on the same one if it has had no step. A `seed` starts the order anew."""
        with self._lock:
            self.close()
            if seed is not None:
                self._random, self._upcoming, self._unplayed = random.Random(seed), [], None
            # Keeping an unplayed task also means that a vector's late automatic reset changes no prompt.
            self._task = self._unplayed = self._unplayed or self._next_task()
            self._replay = Replay()
            opening, task_id = self._play(lambda lease: (self._rules.opening(lease), lease.task_id))
            self._task = task_id
            if self._is_copy:  # A trainer drops its copies without closing them, after a vector has reset them.
                self._leave_world()
            return _as_text(opening), {"task_id": task_id}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        """Act on the model's text. A fault that outlasts the retries raises a GraphJinError, and ends the episode."""
        if not isinstance(action, str):
            raise InvalidRequest(f"an action must be the model's text, not {type(action).__name__}")
        with self._lock:
            if not self._replay:
                raise InvalidRequest("no episode is open: call reset")
            self._unplayed = None
            turn, finish_reason = len(self._replay.history), "length" if _CUT_OFF.fullmatch(action) else None
            step = self._play(lambda lease: self._rules.step(lease, turn, action, finish_reason))
            if step.done:
                self.close()
            info = {"task_id": self._task, **step.figures}
            # Every ending is `terminated`. After one that is only truncated, a critic adds what might have followed.
            return step.observation, step.reward, step.done, bool(step.figures.get("suspect")), info

    def spawn(self, same_state: bool = False, seed: int | None = None) -> GraphJinEnv:
        """Make a copy. Without `same_state`, it has no episode open, and plays the tasks in another order."""
        if same_state:
            return copy.deepcopy(self)
        child = self._copy_without_episode()
        child._random, child._upcoming = random.Random(self._random.random() if seed is None else seed), []
        return child

    def __deepcopy__(self, memo: dict[int, Any]) -> GraphJinEnv:
        with self._lock:
            twin = self._copy_without_episode()
            if self._replay:
                twin._replay = Replay(self._replay.history)
                if self._unplayed:  # The copies play this task, and the original may never take a step.
                    self._unplayed = None
                    self._leave_world()
            return twin

    def close(self) -> None:
        """Give the world back. It can be called twice and from any thread, and `reset` works afterwards."""
        with self._lock:
            self._replay = None
            self._leave_world()

    def _leave_world(self) -> None:
        _holders.get(self._pool, set()).discard(self)
        self._lease = None
        self._world.close()

    def _copy_without_episode(self) -> GraphJinEnv:
        twin = copy.copy(self)
        twin._random, twin._upcoming = copy.copy(self._random), list(self._upcoming)
        twin._replay = twin._lease = twin._unplayed = None
        twin._is_copy, twin._world, twin._lock = True, contextlib.ExitStack(), threading.RLock()
        return twin

    def _next_task(self) -> Task | str:
        self._upcoming = self._upcoming or self._random.sample(self._tasks, len(self._tasks))
        return self._upcoming.pop()

    def _play(self, work: Callable[[Lease], T]) -> T:
        def attempt() -> T:
            assert self._replay
            try:
                self._lease = self._lease or self._enter_world()
                return self._replay.run(self._lease, work)
            except GraphJinError:
                self._leave_world()
                raise

        try:
            return retrying(attempt, self._rules.retries)
        except BaseException:
            self.close()
            raise

    def _enter_world(self) -> Lease:
        holders = _holders.setdefault(self._pool, set())
        holders.add(self)
        if len(holders) > (capacity := max(self._capacity, self._pool.capacity)):  # A server may be resting.
            raise InvalidRequest(
                "there are more environments than worlds, and each holds one between its steps: "
                f"make at most pool.capacity ({capacity}), and close those that you no longer use"
            )
        return self._world.enter_context(self._pool.lease(self._task, self._wait))


def _as_text(messages: list[dict[str, Any]]) -> str:
    instructions, *chat = messages
    return "\n\n".join([instructions["content"], *(f"{one.get('role')}: {one.get('content')}" for one in chat)])


gem.register(ENV_ID, GraphJinEnv)
