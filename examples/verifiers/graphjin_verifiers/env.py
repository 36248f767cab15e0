"""What a run's rollouts share: the server's pool, and defaults that suit the harness."""

import asyncio
from typing import Any

import verifiers.v1 as vf

from graphjin_env import Pool, StepEnvironment

from .harness import Fault, refuse_to_train_on_held_out, reserve

_RETRY_FAULTS = vf.RetryRule(type="HarnessError", message=f": {Fault.__name__}: ", max_retries=2)


class GraphJinEnvConfig(vf.SingleAgentEnvConfig):
    agent: vf.AgentConfig = vf.AgentConfig(runtime=vf.SubprocessConfig())
    retries: vf.RetryConfig = vf.RetryConfig(rules=[_RETRY_FAULTS])  # here, so that a retry waits in `run` too


class GraphJinEnv(vf.SingleAgentEnv, vf.Env[GraphJinEnvConfig]):  # vf-replay accepts only a SingleAgentEnv
    """Starts a rollout only when it has a world, so that the wait counts against no rollout's timeout."""

    _pool: Pool | None = None

    async def start(self) -> None:
        server = StepEnvironment(self.taskset.config.task.resolved_url)
        await asyncio.to_thread(server.wait_until_ready)
        self._pool = await asyncio.to_thread(Pool, server)

    async def run_slot(self, slot: Any, ctx: vf.ModelContext, *arguments: Any, **options: Any) -> vf.Episode:
        """An error from here reaches the caller, while one from `run` is only recorded in its episode."""
        refuse_to_train_on_held_out(self._pool, self.config.agent.client or ctx.client)
        return await super().run_slot(slot, ctx, *arguments, **options)

    async def run(self, task: vf.Task, agents: vf.Agents) -> None:
        async with reserve(self._pool, task.data):
            await super().run(task, agents)

    async def stop(self) -> None:
        if self._pool:
            await asyncio.to_thread(self._pool.close)
