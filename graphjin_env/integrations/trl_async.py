"""Step episodes for TRL's `AsyncGRPOTrainer`, which trains on every turn, with one advantage for each episode."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from .. import Completion, Episode, Runner, StepState, training_rows
from ..training import require_training_side
from . import figures
from ._token_chat import Recorded, TokenChat, record_of, require_room_for_first_prompt, template_encoder

try:
    from trl.trainer.async_grpo_trainer import AsyncRolloutLoop, Rollout, RolloutGroup
except ImportError as error:
    raise ImportError(f"{__name__} needs TRL and PyTorch: pip install torch trl") from error

__all__ = ["RolloutLoop"]

log = logging.getLogger(__name__)


class RolloutLoop(AsyncRolloutLoop):  # type: ignore[misc]
    """Plays one episode for each rollout of a `task_dataset`. Subclass it at module level, and set its attributes.

        class Loop(RolloutLoop):
            url = "http://127.0.0.1:8090"

        class Trainer(AsyncGRPOTrainer):
            loop_cls = Loop

    `url` is a server or a list of them. `stage` is the one to train, or "all". `runner_options` go to the `Runner`.
    """

    url: str | Sequence[str] = ""
    stage = "executor"
    runner_options: Mapping[str, Any] = {}

    async def setup(self) -> None:
        if not self.url:
            raise ValueError("a subclass of RolloutLoop must set `url` to a GraphJin server that runs with --step")
        training_rows([], stage=self.stage)  # It refuses an unknown stage.
        async with self.session.get(f"{self.vllm_server_url}/v1/models", raise_for_status=True) as reply:
            context_length = (await reply.json())["data"][0]["max_model_len"]
        encode = template_encoder(self.tokenizer, self.chat_template_kwargs)
        limit = self.config.max_completion_length
        self._chat = TokenChat(self.tokenizer, encode, limit, context_length, self.eos_token_ids)
        self._runner = await asyncio.to_thread(Runner, self.url, self._complete, **self.runner_options)
        require_training_side(self._runner)
        # Any more would grow stale as they wait for a world. TRL has already taken its first cap from the setting.
        self.config.max_concurrent_rollouts = min(self.config.max_concurrent_rollouts, 2 * self._runner.capacity)
        self._kv_cap: int = min(self._kv_cap, self.config.max_concurrent_rollouts)

    async def close(self) -> None:
        await asyncio.to_thread(self._runner.close)

    async def generate_one(self, prompt: str, tools: list[Any], group_id: int = 0) -> Rollout:
        """`prompt` is the task's id. An episode without a reward gives no row, and enters no mean."""
        [[episode]] = await self._runner.run_async([prompt])
        require_room_for_first_prompt(episode, "raise vLLM's --max-model-len, or lower max_completion_length")
        self._report(episode)
        trained = [turn.completion for turn in episode.turns if self.stage in (turn.stage, "all")]
        # A grade that the stage had no part in stays out of the baseline. A suspect may have ended inside it.
        if episode.training_reward is None or not (trained or episode.error):
            return Rollout(completion=[], completion_ids=[], turns=[], reward=None)
        records = [record_of(completion) for completion in trained]
        return Rollout(
            completion=[{"role": "assistant", "content": completion.text} for completion in trained],
            completion_ids=[token for record in records for token in record.output_ids],
            turns=records,
            reward=episode.training_reward,
        )

    def compute_advantages(self, group: RolloutGroup) -> Any:
        """TRL adds up the reward functions, so another one's number would put an ungraded episode in the baseline."""
        group.rewards[[reward is None for reward in group.rollout_rewards]] = float("nan")
        return super().compute_advantages(group)

    async def _complete(self, state: StepState) -> Completion:
        record = await self.generate_one_turn(self._chat.prompt(state))
        completion = self._chat.completion(record.prompt_ids, record.output_ids, record.output_log_probs)
        return Recorded(**vars(completion), record=record)

    def _report(self, episode: Episode) -> None:
        """TRL logs each pair as the sum of its first numbers over the sum of its second ones."""
        counts: dict[str, float] = {"ungraded": not episode.graded, "retries": len(episode.retried)}
        if episode.error:
            log.warning("an episode of %s has no grade: %s", episode.task_id, episode.error)
        if episode.error is None or episode.error.suspect:
            counts |= {"pass_rate" if name == "passed" else name: value for name, value in figures(episode).items()}
        self._push_metrics({f"graphjin/{name}": (float(value), 1.0) for name, value in counts.items()})
