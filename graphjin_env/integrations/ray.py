"""A Runner whose policy lives on Ray actors. See docs/reference/frameworks.md.

The episodes are played in the driver, so an actor holds no world. It only answers prompts.
"""

from __future__ import annotations

import asyncio
import atexit
import logging
import os
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, cast

from .. import Completer, Environment, InvalidRequest, OpenAIPolicy, PolicyError, Runner, StepEnvironment, StepState
from .._core.concurrency.cancel import note_blameless_wait
from .._core.concurrency.loop import ask
from .._core.policies.policy import Batched, awaited, check_callable, linger_after, map_leaves, route
from .._core.policies.training import Call, answering, current_call
from .._core.scheduling.dispatcher import runs_of

try:
    import ray
    from ray.exceptions import ObjectLostError, OutOfMemoryError, RayActorError, RayTaskError
except ImportError as error:
    raise ImportError("graphjin_env.integrations.ray needs Ray: pip install ray", name="ray") from error

__all__ = ["RayRunner"]

log = logging.getLogger(__name__)

_Server = str | Environment | StepEnvironment
_DEATHS = (RayActorError, OutOfMemoryError, ObjectLostError)
_CALLS_AT_ONCE = 1000  # As many as Ray lets into an actor.
_FIXED_OPTIONS = {"max_restarts": 0, "max_task_retries": 0}
_NEVER_BEGUN = object()  # The outcome of a prompt whose actor died before its policy was called.


class RayRunner(Runner):
    """A Runner with one Ray actor for each entry of `servers`. An entry is a server or a list of servers.

    Each actor has a copy of `policy`, and each prompt goes to the least busy one that is alive. An OpenAIPolicy only
    sends requests, so it stays in this process. `actor_options` goes to Ray for every actor, as in `{"num_gpus": 1}`.
    The other options are a Runner's.
    """

    def __init__(
        self,
        servers: Sequence[_Server | Sequence[_Server]],
        policy: Completer | None = None,
        *,
        actor_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        if fixed := ", ".join(sorted(_FIXED_OPTIONS.keys() & set(actor_options or ()))):
            raise InvalidRequest(f"actor_options cannot set {fixed}: a restarted actor would have no policy")
        entries = _listed(servers)
        every_server = [server for entry in entries for server in _listed(entry)]
        super().__init__(every_server, None if policy is None else self._ask, **options)
        self._replicas: list[_Replica] = []
        if policy is not None:
            remote = ray.remote(_Actor).options(**(actor_options or {}), **_FIXED_OPTIONS)
            self._replicas = [_Replica(remote.remote()) for _ in entries]
            atexit.register(self.close)  # Before Ray shuts down, because a later prompt would start it again.
            try:
                self.set_policy(policy)
            except BaseException:
                self.close()
                raise

    def set_policy(self, policy: Completer) -> None:
        """Give every actor a copy of `policy` as it is now. Under a Collector, call it inside `updating()`."""
        check_callable("policy", policy)
        if not self._replicas:
            raise InvalidRequest("only a RayRunner that was given a policy can replace it")
        if ask(lambda: any(not (run.error or run.gate.is_closed) for run in runs_of(self._scheduler))):
            raise InvalidRequest("a run is under way. Under a Collector, call `set_policy` inside `updating()`")
        replicas = self._living()
        # An OpenAIPolicy is left out, because one that has been copied takes no adapter.
        copy = ray.put(map_leaves(policy, lambda leaf: cast(Any, None) if isinstance(leaf, OpenAIPolicy) else leaf))
        self._player = policy
        for replica, loading in [(replica, replica.actor.load.remote([copy])) for replica in replicas]:
            try:
                ray.get(loading)
            except _DEATHS as error:
                if not replica.note_death(error):
                    raise
        self._living()

    def close(self) -> None:
        """Stop every run, free its worlds and end the actors. It can be called twice."""
        super().close()
        atexit.unregister(self.close)
        for replica in self._replicas:
            replica.end("the runner was closed")

    def _living(self) -> list[_Replica]:
        """It raises if there is none."""
        if living := [replica for replica in self._replicas if not replica.why_ended and ray.is_initialized()]:
            return living
        cause = self._replicas[0].why_ended or "Ray has been shut down"
        raise PolicyError(f"no actor is left: {cause}", kind="policy_refused")

    def _ask(self, state: StepState) -> Any:
        player: Any = self._player
        policy = route(player, state.stage)
        return policy(state) if isinstance(policy, OpenAIPolicy) else self._ask_an_actor(state)

    async def _ask_an_actor(self, state: StepState) -> Any:
        outcome = _NEVER_BEGUN
        while outcome is _NEVER_BEGUN:
            outcome = await min(self._living(), key=lambda replica: (len(replica.calls), replica.asked_at)).ask(state)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome


class _Replica:
    """One actor, as the driver sees it."""

    def __init__(self, actor: Any) -> None:
        self.actor = actor
        self.calls: set[asyncio.Task[Any]] = set()
        self.asked_at = 0.0
        self.why_ended = ""

    async def ask(self, state: StepState) -> Any:
        """The policy's output or its error. A call counts until it ends, so an actor that hangs stays the busiest."""
        note_blameless_wait("its prompt was waiting for an actor")
        self.asked_at = time.monotonic()
        self.calls.add(call := asyncio.create_task(self._call(state)))
        call.add_done_callback(self.calls.discard)
        return await asyncio.shield(call)

    def note_death(self, error: Exception) -> bool:
        """Say whether the error shows that it has died. A RayTaskError is the policy's, even one about an actor."""
        if isinstance(error, RayTaskError) or not isinstance(error, _DEATHS):
            return False
        if not self.why_ended:
            log.warning("an actor died, so its prompts go to any others: %s", error)
        self.end(f"an actor died: {error}")  # It may only be out of reach.
        return True

    def end(self, why: str) -> None:
        if not self.why_ended and ray.is_initialized():
            self.why_ended = why
            ray.kill(self.actor)

    async def _call(self, state: StepState) -> Any:
        has_begun = False
        try:
            replies = self.actor.answer.remote(state, current_call.get())
            has_begun = await (await anext(replies))
            note_blameless_wait(None)
            return await (await anext(replies))
        except Exception as error:
            if not self.note_death(error):
                return error
            return PolicyError(self.why_ended) if has_begun else _NEVER_BEGUN


@dataclass(eq=False)
class _Prompt:
    state: StepState
    call: Call
    policy: Any
    has_begun: Future[bool] = field(default_factory=Future)
    outcome: Future[Any] = field(default_factory=Future)


class _Actor:
    """Answers prompts with its copy of the policy. That is loaded, and a batched one is called, on one thread."""

    def __init__(self) -> None:
        self._policy: Any = None  # A future, so that prompts wait for a load, and fail if it did.
        self._threads, self._batch_thread = ThreadPoolExecutor(_CALLS_AT_ONCE), ThreadPoolExecutor(1)
        self._waiting: list[_Prompt] = []
        self._linger = linger_after(0.0)
        # Ray warns that `ray.get` blocks the event loop, even when another thread calls it.
        os.environ.setdefault("RAY_WARN_BLOCKING_GET_INSIDE_ASYNC", "0")

    async def load(self, boxed_policy: list[Any]) -> None:
        """The reference comes in a list, so that the old copy can go first. Two models may not fit at once."""
        self._policy = None
        self._policy = asyncio.wrap_future(self._batch_thread.submit(ray.get, boxed_policy[0]))
        await self._policy

    async def answer(self, state: StepState, call: Call) -> AsyncIterator[Any]:
        """Yields True when the policy is called, and then its outcome."""
        prompt = _Prompt(state, call, route(await self._policy, state.stage))
        if isinstance(prompt.policy, Batched):
            self._waiting.append(prompt)
            self._batch_thread.submit(self._answer_a_batch)
        else:
            self._threads.submit(_answer, [prompt], call, lambda: [awaited(prompt.policy(state))])
        yield await asyncio.wrap_future(prompt.has_begun)
        yield await asyncio.wrap_future(prompt.outcome)

    def _answer_a_batch(self) -> None:
        """It is called once for each prompt, so an earlier call may have answered them all."""
        if not self._waiting:
            return
        policy, call = self._waiting[0].policy, self._waiting[0].call

        def next_batch() -> list[_Prompt]:
            alike = [one for one in self._waiting if one.policy is policy and one.call.weights == call.weights]
            return alike[: policy.max_size]

        if len(next_batch()) != policy.max_size:
            time.sleep(self._linger)
        batch, started = next_batch(), time.monotonic()
        for prompt in batch:
            self._waiting.remove(prompt)
        _answer(batch, Call(call.weights, call.is_for_training), lambda: policy.outcomes([one.state for one in batch]))
        self._linger = linger_after(time.monotonic() - started)


def _answer(prompts: list[_Prompt], call: Call, outcomes: Callable[[], list[Any]]) -> None:
    for prompt in prompts:
        prompt.has_begun.set_result(True)
    try:
        for prompt, outcome in zip(prompts, answering(call, outcomes), strict=True):
            prompt.outcome.set_result(outcome)
    except PolicyError as error:  # It travels as a result, because Ray would add a traceback to its message.
        for prompt in prompts:
            prompt.outcome.set_result(error)
    except BaseException as error:
        # Ray would take SystemExit as an order to die, and asyncio cannot pass StopIteration on.
        can_travel = isinstance(error, Exception) and not isinstance(error, StopIteration)
        for prompt in prompts:
            prompt.outcome.set_exception(error if can_travel else RuntimeError(f"the policy raised {error!r}"))


def _listed(servers: Any) -> list[Any]:
    return [servers] if isinstance(servers, _Server) else list(servers)
