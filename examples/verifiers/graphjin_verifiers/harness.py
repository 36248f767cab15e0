"""Plays one step episode in this process. Each prompt goes to verifiers' endpoint, and so into the trace."""

import asyncio

import verifiers.v1 as vf

from graphjin_env import OpenAIPolicy, Runner, Task

from .taskset import GRADE_KEY, URL_VARIABLE, GraphJinData


class Fault(RuntimeError):
    """The infrastructure failed, so the episode has no grade."""


class Suspect(RuntimeError):
    """The episode has no grade, and the policy may have caused that."""


class GraphJinHarnessConfig(vf.HarnessConfig):
    response_format: bool = True
    """Send each stage's JSON schema to the model. It constrains sampling, and so changes the logprobs."""


class GraphJinHarness(vf.Harness[GraphJinHarnessConfig]):
    NEEDS_CONTAINER = False
    EXECUTES_CODE = False  # the model's programs run in the server

    async def launch(
        self,
        ctx: vf.ModelContext,
        trace: vf.Trace,
        runtime: vf.Runtime,
        endpoint: str,
        secret: str,
        mcp_urls: dict[str, str],
        data: vf.TaskData,
    ) -> vf.ProgramResult:
        if not isinstance(data, GraphJinData):
            raise TypeError("this harness plays only the tasks of the graphjin-verifiers taskset")
        if data.system_prompt is not None:
            raise ValueError("the server writes every prompt, so a system prompt would have no effect")
        policy = OpenAIPolicy(endpoint, ctx.model, api_key=secret, response_format=self.config.response_format)
        # A new episode needs a new trace, so retrying is left to verifiers.
        url = runtime.env[URL_VARIABLE]
        with await asyncio.to_thread(Runner, url, policy, retries=0, reward_profile=data.reward_profile) as runner:
            [[episode]] = await runner.run_async([Task(data.id)])

        if episode.error:
            raise (Suspect if episode.error.suspect else Fault)(f"no grade: {episode.error}")
        # A Runner starts again after a server restart, and a policy asks again after an aborted reply.
        if sum(call.node is not None for call in trace.calls) != len(episode.turns):
            raise Fault("no grade: the trace holds completions that were not part of the graded episode")
        # The rest of the score can hold the right answer.
        trace.info[GRADE_KEY] = {
            "reward": episode.reward,
            "passed": episode.passed,
            "status": episode.status,
            "failure_category": episode.score.get("failure_category"),
            "stages": [turn.stage for turn in episode.turns],
            "reward_version": runner.provenance["reward_version"],
        }
        return vf.ProgramResult(exit_code=0, stdout="", stderr="")
