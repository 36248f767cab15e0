"""What answers a prompt: plain functions, coroutines, batched functions, and one of those for each stage."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import functools
import inspect
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

from ...errors import InvalidRequest, PolicyError
from ..concurrency.cancel import Cancelled, on_cancel
from ..concurrency.loop import LoopThread
from ..concurrency.threads import take
from ..types.episode import StepState
from ..types.failures import failure, require_count
from ..types.values import FAULT, STEP_STAGES, Completion, with_thought_apart
from .fingerprint import fingerprint, reads
from .verdicts import Ending, judge_ending

Output = str | tuple[str, int, int] | Completion
Completer = Callable[[StepState], Output | Awaitable[Output]]
Outputs = Sequence[Output | PolicyError]
BatchFunction = Callable[[list[StepState]], Outputs | Awaitable[Outputs]]


@dataclass(frozen=True, eq=False)
class Batched:
    fn: BatchFunction
    max_size: int | None

    def __call__(self, state: StepState) -> Completion:
        (outcome,) = self.complete([state])
        if isinstance(outcome, PolicyError):
            raise outcome
        return outcome

    def complete(self, states: list[StepState]) -> list[Completion | PolicyError]:
        outputs = awaited(self.fn(states))
        if isinstance(outputs, (str, Completion)) or outputs is None:
            raise TypeError(f"a batched policy must return a list of completions, not {type(outputs).__name__}")
        completions = [_completion_or_error(output) for output in outputs]
        if len(completions) != len(states):
            raise ValueError(f"a batched policy was given {len(states)} prompts and answered {len(completions)}")
        return completions

    def outcomes(self, states: list[StepState]) -> list[Completion | PolicyError]:
        """`complete`, but a PolicyError that it raises takes the place of the completions that it concerns."""
        try:
            return self.complete(states)
        except PolicyError as error:
            if len(states) == 1 or not failure(error.kind, "", has_witness=True).suspect:
                for_others = PolicyError(
                    str(error), url=error.url, status=error.status, code=error.code, kind=error.kind
                )
                return [error, *[for_others] * (len(states) - 1)]  # So what it carries counts once.
            repeated = (*error.asked_again, (FAULT, f"a whole batch failed: {error}"))
        # One prompt's overflow must not count against the others.
        first, *others = (outcome for state in states for outcome in self.outcomes([state]))
        first = copy.copy(first)
        object.__setattr__(first, "asked_again", repeated + first.asked_again)
        return [first, *others]


def linger_after(seconds: float) -> float:
    """How long a batch waits for more prompts. The longer the last call took, the more a fuller batch is worth."""
    return min(max(seconds / 4, 0.05), 1.0)


@dataclass(frozen=True, eq=False)
class ByStage:
    default: Completer
    stages: dict[str, Completer]

    def __call__(self, state: StepState) -> Output | Awaitable[Output]:
        return route(self, state.stage)(state)


def batched(fn: BatchFunction, max_size: int | None = None) -> Completer:
    """A policy that answers every waiting episode in one call, on the thread that called the Runner.

    `fn` takes a list of states and returns one completion for each, in order. A PolicyError in place of
    a completion fails that episode alone.
    """
    check_callable("a batched policy", fn)
    if max_size is not None:
        max_size = require_count("max_size", max_size)
    return Batched(fn, max_size)


def by_stage(default: Completer, **policies: Completer) -> Completer:
    """A policy that sends the named stages to their own policies: `by_stage(helper, executor=trained)`."""
    for stage, policy in {"default": default, **policies}.items():
        check_callable(f"the {stage} policy", policy)
    if unknown := sorted(set(policies) - set(STEP_STAGES)):
        raise InvalidRequest(f"there is no stage {unknown[0]!r}; the stages are {', '.join(STEP_STAGES)}")
    return ByStage(default, policies)


def route(policy: Completer, stage: str) -> Completer:
    while isinstance(policy, ByStage):
        policy = policy.stages.get(stage, policy.default)
    return policy


def leaves(policy: Completer) -> list[Completer]:
    return [route(policy, stage) for stage in (*STEP_STAGES, "")]


def is_batched(policy: Completer) -> bool:
    return any(isinstance(leaf, Batched) for leaf in leaves(policy))


def map_leaves(policy: Completer, change: Callable[[Completer], Completer]) -> Completer:
    if isinstance(policy, ByStage):
        stages = {stage: map_leaves(leaf, change) for stage, leaf in policy.stages.items()}
        return ByStage(map_leaves(policy.default, change), stages)
    return change(policy)


def describe(policy: object) -> dict[str, Any]:
    """What a run log records about a policy: its own `describe()` if it has one, or else its name and what it reads."""
    if isinstance(policy, ByStage):
        return {"by_stage": {name: describe(p) for name, p in {"default": policy.default, **policy.stages}.items()}}
    if isinstance(policy, Batched):
        return describe(policy.fn)
    if callable(own := getattr(policy, "describe", None)):
        return dict(own())
    described = {"name": getattr(policy, "__qualname__", type(policy).__qualname__)}
    if isinstance(policy, functools.partial):
        described |= {"function": describe(policy.func).get("name"), "fingerprint": fingerprint(policy)}
    return described | {"reads": reads(policy)}


def check_callable(what: str, value: object) -> None:
    if not callable(value):
        raise InvalidRequest(f"{what} must be callable, not {type(value).__name__}")


def as_completion(output: object) -> Completion:
    """What any policy returned, as the environment may see it. An ending that gives no answer is a PolicyError."""
    completion = _converted(output)
    if completion.finish_reason is None:  # There is no ending to judge, which saves several regular expressions.
        return with_thought_apart(completion)
    if (ruling := judge_ending(Ending(completion.finish_reason))).is_output:
        return ruling.applied_to(completion)
    error = ruling.error(f"the policy's completion has the finish reason {completion.finish_reason!r:.80}", completion)
    error.asked_again = completion.asked_again
    raise error


def _completion_or_error(output: object) -> Completion | PolicyError:
    try:
        return output if isinstance(output, PolicyError) else as_completion(output)
    except PolicyError as error:
        return error


def _converted(output: object) -> Completion:
    if isinstance(output, Completion):
        return output
    if isinstance(output, str):
        return Completion(output)
    if isinstance(output, (tuple, list)) and len(output) == 3:
        return Completion(*output)
    raise TypeError(
        f"a policy must return text, (text, prompt_tokens, completion_tokens) or a Completion, not {output!r:.80}"
    )


def awaited(result: Any, loop: asyncio.AbstractEventLoop | None = None) -> Any:
    """`result` itself or, if it is awaitable, its value. It runs on `loop`, or on a loop of our own."""
    if not inspect.isawaitable(result):
        return result

    async def outcome() -> tuple[Any, BaseException | None]:
        try:
            return await result, None
        # asyncio would replace some of these exceptions, and stop its loop on others.
        except (Exception, SystemExit, KeyboardInterrupt) as error:
            return None, error

    def start() -> None:
        tasks.append(chosen.create_task(outcome()))
        tasks[0].add_done_callback(ended.put)
        if inspect.iscoroutine(result):  # If the task is cancelled before it begins, nothing else would close it.
            tasks[0].add_done_callback(lambda _: result.close())

    def cancel() -> None:
        with contextlib.suppress(RuntimeError):  # The loop has been closed.
            chosen.call_soon_threadsafe(lambda: [task.cancel() for task in tasks])
        ended.put(None)

    chosen = loop or _coroutines.loop
    tasks: list[asyncio.Task[Any]] = []
    ended: SimpleQueue[asyncio.Task[Any] | None] = SimpleQueue()
    try:
        chosen.call_soon_threadsafe(start)
        with on_cancel(cancel):
            if (task := take(ended)) is None:
                raise Cancelled
    except BaseException:
        cancel()
        raise
    value, error = task.result()
    if error:
        raise error
    return value


# One loop for users' coroutines, for the life of the process: an async client is bound to the loop that first used it.
_coroutines = LoopThread(asyncio.new_event_loop)
