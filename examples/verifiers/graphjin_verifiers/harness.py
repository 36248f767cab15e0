"""Plays one step episode in this process. Each prompt goes to verifiers' endpoint, and so into the trace."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar

import verifiers.v1 as vf

from graphjin_env import Completion, Episode, GraphJinError, OpenAIPolicy, PolicyError, Pool, StepSession, StepState
from graphjin_env.training import require_training_side

from .taskset import GRADE_KEY, URL_VARIABLE, GraphJinData

# What `reserve` got for the rollout that runs inside it. The harness takes it out of the list.
_reserved: ContextVar[list[tuple[Pool, StepSession | GraphJinError]]] = ContextVar("reserved")
# verifiers' own limits, at which it refuses the next model call, and the ending that each stands for.
_LIMITS = {
    "max_turns": "max_turns",
    "max_input_tokens": "context_overflow",
    "max_output_tokens": "context_overflow",
    "max_total_tokens": "context_overflow",
}


class Fault(RuntimeError):
    """The infrastructure failed, so the episode has no grade."""


def refuse_to_train_on_held_out(pool: Pool, client: vf.ClientConfig) -> None:
    """verifiers samples for training through its `train` client, and evaluates through the other."""
    if client.type == "train":
        require_training_side(pool)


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
    response_format: bool | None = None
    """Send each stage's JSON schema to the model. It changes the logprobs, so by default only an evaluation does."""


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
        with_schema = ctx.client.type != "train" if self.config.response_format is None else self.config.response_format
        policy = OpenAIPolicy(endpoint, ctx.model, api_key=secret, response_format=with_schema)
        async with contextlib.AsyncExitStack() as stack:
            if not _reserved.get(None):  # under another env, or in a retry of the agent's own
                pool = stack.enter_context(await asyncio.to_thread(Pool, runtime.env[URL_VARIABLE]))
                refuse_to_train_on_held_out(pool, ctx.client)
                await stack.enter_async_context(reserve(pool, data))
            pool, started = _reserved.get().pop()
            episode = await _play(started, policy, trace)

        if episode.training_reward is None:
            raise Fault(f"no grade: {episode.error}")
        # A policy asks again after an aborted reply. A reply that was filtered is in the trace, and may be no turn.
        ending = episode.error and str(episode.error.kind)
        if sum(call.node is not None for call in trace.calls) > len(episode.turns) + (ending == "content_filter"):
            raise Fault("no grade: the trace holds completions that were not part of the episode")
        # The rest of the score can hold the right answer.
        trace.info[GRADE_KEY] = {
            "reward": episode.training_reward,
            "server_reward": episode.reward,
            "passed": episode.passed,
            "suspect": ending,
            "gamed": episode.gamed,
            "status": episode.status,
            "failure_category": episode.score.get("failure_category"),
            "stages": [turn.stage for turn in episode.turns],
            "reward_version": pool.provenance["reward_version"],
        }
        return vf.ProgramResult(exit_code=0, stdout="", stderr="")


async def _play(session: StepSession | GraphJinError, policy: OpenAIPolicy, trace: vf.Trace) -> Episode:
    """Nothing is retried here, because a new episode needs a new trace."""
    if isinstance(session, GraphJinError):
        raise session if session.kind in ("refused", "unreachable") else Fault(f"no grade: {session.kind}: {session}")

    def ask(state: StepState) -> Completion:
        try:
            return policy(state)
        except PolicyError as error:
            if kind := _LIMITS.get(trace.stop_condition):
                raise PolicyError(f"the rollout reached its {trace.stop_condition}", kind=kind) from error
            raise

    def play() -> Episode:
        with contextlib.suppress(GraphJinError), session:  # the episode's `error` says what went wrong
            while not session.state.done:
                session.send(ask(session.state))
        return session.episode

    thread = ThreadPoolExecutor(1)  # the loop's own executor may have fewer threads than there are worlds
    try:
        return await asyncio.wrap_future(thread.submit(play))
    finally:
        thread.shutdown(wait=False)
