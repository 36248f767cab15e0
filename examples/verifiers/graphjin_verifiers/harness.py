"""Plays one step episode in this process. Each prompt goes to verifiers' endpoint, and so into the trace."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar

import verifiers.v1 as vf

from graphjin_env import Episode, GraphJinError, OpenAIPolicy, Pool, StepSession

from .taskset import GRADE_KEY, URL_VARIABLE, GraphJinData

# What `reserve` got for the rollout that runs inside it. The harness takes it out of the list.
_reserved: ContextVar[list[tuple[Pool, StepSession | GraphJinError]]] = ContextVar("reserved")


class Fault(RuntimeError):
    """The infrastructure failed, so the episode has no grade."""


class Suspect(RuntimeError):
    """The episode has no grade, and the policy may have caused that."""


@contextlib.asynccontextmanager
async def reserve(pool: Pool, data: GraphJinData) -> AsyncIterator[None]:
    """Wait for a world and start the episode. If that fails, the harness raises it, so that a trace records it."""
    async with contextlib.AsyncExitStack() as stack:
        try:
            started = await stack.enter_async_context(pool.step(data.id, reward_profile=data.reward_profile))
        except GraphJinError as error:
            started = error
        stack.callback(_reserved.reset, _reserved.set([(pool, started)]))
        yield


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
        async with contextlib.AsyncExitStack() as stack:
            if not _reserved.get(None):  # under another env, or in a retry of the agent's own
                pool = stack.enter_context(await asyncio.to_thread(Pool, runtime.env[URL_VARIABLE]))
                await stack.enter_async_context(reserve(pool, data))
            pool, started = _reserved.get().pop()
            episode = await _play(started, policy)

        if episode.error:
            raise (Suspect if episode.error.suspect else Fault)(f"no grade: {episode.error}")
        # A policy asks again after an aborted reply.
        if sum(call.node is not None for call in trace.calls) != len(episode.turns):
            raise Fault("no grade: the trace holds completions that were not part of the graded episode")
        # The rest of the score can hold the right answer.
        trace.info[GRADE_KEY] = {
            "reward": episode.reward,
            "passed": episode.passed,
            "status": episode.status,
            "failure_category": episode.score.get("failure_category"),
            "stages": [turn.stage for turn in episode.turns],
            "reward_version": pool.provenance["reward_version"],
        }
        return vf.ProgramResult(exit_code=0, stdout="", stderr="")


async def _play(session: StepSession | GraphJinError, policy: OpenAIPolicy) -> Episode:
    """Nothing is retried here, because a new episode needs a new trace."""
    if isinstance(session, GraphJinError):
        raise session if session.kind in ("refused", "unreachable") else Fault(f"no grade: {session.kind}: {session}")

    def play() -> Episode:
        with contextlib.suppress(GraphJinError), session:  # the episode's `error` says what went wrong
            while not session.state.done:
                session.send(policy(session.state))
        return session.episode

    thread = ThreadPoolExecutor(1)  # the loop's own executor may have fewer threads than there are worlds
    try:
        return await asyncio.wrap_future(thread.submit(play))
    finally:
        thread.shutdown(wait=False)
