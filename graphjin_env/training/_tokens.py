"""Rows as the lists that a policy-gradient step takes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from ..errors import InvalidRequest

_HOW_TO_GET_IDS = (
    "Tokenising the text again can change them, so they must come from the policy: `transformers_policy` gives them, "
    "`OpenAIPolicy(..., return_token_ids=True)` asks vLLM or SGLang, and your own function can return a `Completion`"
)


def token_arrays(rows: Iterable[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """Four lists with one entry for each row of `batch.rows()` or `training_rows`. Nothing is padded.

    `input_ids` is the prompt and then the completion. `loss_mask` is 1 on the tokens that were sampled.
    `logprobs` lines up with both, and is 0.0 on the prompt; it is None for a row whose policy gave none.
    `advantage` is one number.
    """
    arrays: dict[str, list[Any]] = {"input_ids": [], "loss_mask": [], "logprobs": [], "advantage": []}
    for number, row in enumerate(rows):
        prompt, sampled, logprobs = checked_tokens(number, row)
        arrays["input_ids"].append([*prompt, *sampled])
        arrays["loss_mask"].append([0] * len(prompt) + [1] * len(sampled))
        arrays["logprobs"].append(None if logprobs is None else [0.0] * len(prompt) + list(logprobs))
        arrays["advantage"].append(row["advantage"])
    return arrays


def checked_tokens(number: int, row: Mapping[str, Any]) -> tuple[list[int], list[int], list[float] | None]:
    """The row's prompt, its sampled tokens and their logprobs."""
    prompt, sampled, logprobs = row["prompt_token_ids"], row["token_ids"], row["logprobs"]
    if not prompt or sampled is None:
        missing = "token_ids" if prompt else "prompt_token_ids"
        raise InvalidRequest(f"row {number} has no {missing}. {_HOW_TO_GET_IDS}")
    if logprobs is not None and len(logprobs) != len(sampled):
        raise InvalidRequest(f"row {number} has {len(logprobs)} logprobs for {len(sampled)} sampled tokens")
    return prompt, sampled, logprobs
