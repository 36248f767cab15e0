"""External episodes as a SkyRL text environment, and the generator that keeps it within the pool.

Importing this module registers the environment as `ENV_ID`.
"""

from __future__ import annotations

import asyncio
import contextvars
import copy
import logging
from collections.abc import Iterable
from typing import Any

from .. import FailureKind, InvalidRequest, Lease, PolicyError, Pool, Task
from . import refuse_held_out, refuse_shared_tasks
from ._external import THOUGHT_OPENING, Step, TextRules, end_unanswered, require_pool, retrying_async

try:
    import skyrl_gym  # type: ignore[import-not-found]
    from skyrl.train.generators.skyrl_gym_generator import SkyRLGymGenerator  # type: ignore[import-not-found]
    from skyrl_gym.envs.base_text_env import BaseTextEnv  # type: ignore[import-not-found]
except ImportError as error:
    message = f"graphjin_env.integrations.skyrl needs SkyRL, on Python 3.12: pip install 'skyrl[skyrl-train]' ({error})"
    raise ImportError(message) from error

__all__ = ["ENV_ID", "GraphJinEnv", "GraphJinGenerator", "dataset_rows"]

ENV_ID = "graphjin"

log = logging.getLogger(__name__)

_EPISODE = "graphjin_episode"  # the key under which the generator hands an environment its attempt
_trajectories: contextvars.ContextVar[list[asyncio.Task[Any]]] = contextvars.ContextVar("the batch's trajectories")


def dataset_rows(tasks: Iterable[Task]) -> list[dict[str, Any]]:
    """A row of SkyRL's dataset for each of `tasks`, such as `pool.tasks()`. Save them as JSON lines or Parquet."""
    return [
        {"prompt": [{"role": "user", "content": task.prompt}], "env_class": ENV_ID, "task_id": task.task_id}
        for task in tasks
    ]


class GraphJinEnv(BaseTextEnv):  # type: ignore[misc]
    """One trajectory. `GraphJinGenerator` makes it, with a leased world in `extras`, and gives that world back."""

    def __init__(self, env_config: object = None, extras: dict[str, Any] | None = None) -> None:
        super().__init__()
        if not extras or _EPISODE not in extras:
            raise InvalidRequest(
                f"the environment {ENV_ID!r} needs GraphJinGenerator, because SkyRL's own generator would deadlock "
                "on the pool: return one from your experiment's get_generator"
            )
        self._attempt: _Attempt = extras[_EPISODE]

    def init(self, prompt: object) -> tuple[list[dict[str, Any]], dict[str, Any]]:
        """The server's prompt replaces the row's, which lacks the tools and any earlier chat."""
        return list(self._attempt.opening), {}

    def step(self, action: str) -> dict[str, Any]:
        step = self._attempt.step(action)
        observations = [] if step.done else [{"role": "user", "content": step.observation}]
        return {"observations": observations, "reward": step.reward, "done": step.done, "metadata": {}}

    def get_metrics(self) -> dict[str, Any]:
        return self._attempt.metrics()


class _Attempt:
    """A trajectory in one world. It stands in for the engine, because SkyRL tells no environment why a reply ended."""

    def __init__(self, lease: Lease, rules: TextRules, engine: Any) -> None:
        self._lease, self._rules, self._engine = lease, rules, engine
        self._turns, self._stop_reason = 0, None
        self.opening, self.latest = rules.opening(lease), Step()

    def step(self, text: str) -> Step:
        self._turns += 1
        self.latest = self._rules.step(self._lease, self._turns, text, self._stop_reason)
        return self.latest

    def metrics(self) -> dict[str, Any]:
        return {**self.latest.figures, "answered": not self.latest.figures.get("suspect", True), "turns": self._turns}

    async def generate(self, *arguments: Any, **options: Any) -> Any:
        output = await self._engine.generate(*arguments, **options)
        self._stop_reason = output["stop_reasons"][0]
        return output

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)


class GraphJinGenerator(SkyRLGymGenerator):  # type: ignore[misc]
    """SkyRL's generator, in which a trajectory waits for one of `pool`'s worlds without taking a thread.

        GraphJinGenerator(cfg.generator, cfg.environment.skyrl_gym, engine, tokenizer, pool=Pool(url))

    Evaluation uses `eval_pool`, if there is one. After a fault a trajectory is generated anew, up to `retries` times,
    and then the batch raises. `system` replaces the default instructions. The other arguments are SkyRL's, and rows of
    other environments run as usual.
    """

    def __init__(
        self,
        *arguments: Any,
        pool: Pool,
        eval_pool: Pool | None = None,
        retries: int = 5,
        system: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(*arguments, **options)
        if self.batched:
            raise InvalidRequest("generator.batched must be false, because an episode takes several turns")
        self._pool = require_pool("pool", pool)
        self._eval_pool = pool if eval_pool is None else require_pool("eval_pool", eval_pool)
        if self._eval_pool is not pool:
            refuse_shared_tasks(pool.tasks(), self._eval_pool.tasks())
        prompt = self._render([{"role": "user", "content": "Hello."}], tokenize=False)
        self._rules = TextRules(
            self.max_turns, retries, system, thought_is_open=prompt.rstrip().endswith(THOUGHT_OPENING)
        )
        self._has_warned = False

    async def generate(self, *arguments: Any, **options: Any) -> Any:
        """SkyRL leaves the other trajectories running when a batch fails or is cancelled. This stops them."""
        trajectories: list[asyncio.Task[Any]] = []
        token = _trajectories.set(trajectories)
        try:
            return await super().generate(*arguments, **options)
        finally:
            _trajectories.reset(token)
            for trajectory in trajectories:
                trajectory.cancel()
            await asyncio.gather(*trajectories, return_exceptions=True)

    async def agent_loop(
        self,
        prompt: object,
        env_class: str,
        env_extras: dict[str, Any],
        max_tokens: int,
        max_input_length: int,
        *arguments: Any,
        **options: Any,
    ) -> Any:
        """One trajectory, of which only the attempt that met no fault is returned."""
        limits = max_tokens, max_input_length
        if trajectory := asyncio.current_task():
            _trajectories.get([]).append(trajectory)
        if env_class != ENV_ID:
            return await super().agent_loop(prompt, env_class, env_extras, *limits, *arguments, **options)
        if not env_extras.get("task_id"):
            raise InvalidRequest(f"a row of the environment {ENV_ID!r} needs a task_id, as dataset_rows gives it")
        pool = self._eval_pool
        if options.get("training_phase") != "eval":
            refuse_held_out(pool := self._pool, "pass the pool as `eval_pool`")

        async def play() -> Any:
            async with pool.lease(env_extras["task_id"]) as lease:
                attempt = await asyncio.to_thread(_Attempt, lease, self._rules, self.inference_engine_client)
                self._require_room(attempt.opening, max_input_length)
                watched = copy.copy(self)
                watched.inference_engine_client = attempt
                run = super(GraphJinGenerator, watched).agent_loop
                output = await run(prompt, env_class, {**env_extras, _EPISODE: attempt}, *limits, *arguments, **options)
                if not attempt.latest.done:  # SkyRL stops a chat that is too long, and does not tell its environment.
                    attempt.latest = await asyncio.to_thread(end_unanswered, lease, self._overflow(max_input_length))
                    last = output.step_outputs[-1] if self.generator_cfg.step_wise_trajectories else output
                    last.env_metrics = attempt.metrics()
                return output

        return await retrying_async(play, self._rules.retries)

    def _overflow(self, max_input_length: int) -> PolicyError:
        message = f"a chat outgrew generator.max_input_length ({max_input_length})"
        if not self._has_warned:
            self._has_warned = True
            log.warning("%s; every such one earns 0", message)
        return PolicyError(message, kind=FailureKind.CONTEXT_OVERFLOW)

    def _require_room(self, opening: list[dict[str, Any]], max_input_length: int) -> None:
        if (length := len(self._render(opening, tokenize=True))) > max_input_length:
            raise InvalidRequest(
                f"generator.max_input_length is {max_input_length}, and the prompt with its tools takes {length} "
                "tokens; it must hold the whole chat"
            )

    def _render(self, messages: list[dict[str, Any]], *, tokenize: bool) -> Any:
        return self.tokenizer.apply_chat_template(
            messages,
            chat_template=self.custom_chat_template if self.use_conversation_multi_turn else None,
            add_generation_prompt=True,
            tokenize=tokenize,
            return_dict=False,
            **self.generator_cfg.chat_template_kwargs,
        )


skyrl_gym.register(ENV_ID, GraphJinEnv)
