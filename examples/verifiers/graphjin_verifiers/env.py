"""What a run's rollouts share: the server's pool, and defaults that suit the harness."""

import asyncio

import verifiers.v1 as vf

from graphjin_env import StepEnvironment

from .harness import Fault
from .taskset import GraphJinTasksetConfig

# Retrying a Suspect would hide a bad policy.
_RETRY_FAULTS = vf.RetryRule(type="HarnessError", message=f": {Fault.__name__}: ", max_retries=2)


class GraphJinEnvConfig(vf.SingleAgentEnvConfig):
    agent: vf.AgentConfig = vf.AgentConfig(runtime=vf.SubprocessConfig(), retries=vf.RetryConfig(rules=[_RETRY_FAULTS]))


class GraphJinEnv(vf.SingleAgentEnv, vf.Env[GraphJinEnvConfig]):  # vf-replay accepts only a SingleAgentEnv
    """Starts a rollout only when a world is free for it, so that the wait counts against no rollout's timeout."""

    async def start(self) -> None:
        config: GraphJinTasksetConfig = self.taskset.config
        with StepEnvironment(config.task.resolved_url) as server:
            health = await asyncio.to_thread(server.wait_until_ready)
        self._worlds = asyncio.Semaphore(health["workers"])

    async def run(self, task: vf.Task, agents: vf.Agents) -> None:
        async with self._worlds:
            await super().run(task, agents)
