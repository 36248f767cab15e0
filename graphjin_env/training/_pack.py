"""Rows as prefix trees, so that a trainer computes the tokens that they share only once.

Sorting the rows by their tokens puts them in depth-first order. Each row then adds to the tree only what follows the
prefix that it shares with the row before it, and a pack is a run of neighbours.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from .._core.types.failures import require_count, require_finite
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


class _Row(NamedTuple):
    inputs: list[int]  # The prompt and the sampled tokens but the last, which predicts nothing.
    number: int
    targets: Sequence[int]
    logprobs: Sequence[float] | None
    advantage: float
    temperature: float
    shared: int = 0  # How many of its first inputs the row before it has too.


def pack(rows: Iterable[Mapping[str, Any]], *, max_tokens: int = 16384, ranks: int = 1) -> list[dict[str, Any]]:
    """Lay `batch.rows()` out as prefix trees of at most `max_tokens` tokens. Rank r trains on `packs[r::ranks]`.

    Each pack is a dict of plain lists. These have an entry for each token:
        input_ids: Its id.
        position_ids: Its position in its own rows.
        ends: Token i attends to token j exactly when `j <= i < ends[j]`.

    These have an entry for each sampled token:
        sources: The index of the token whose logits predict it.
        targets: Its id.
        advantages: Its row's advantage.
        logprobs: The sampler's logprob. In place of the list there is None, if the policy gave none.
        temperatures: The one that it was sampled at. It is 1 for a greedy row, and for a row that names none.
        rows: Its row's index in `rows`.

    Every rank gets the same number of packs, and at least one. A pack that only fills up that number has one token
    and no targets. A row that is longer than `max_tokens` is an error.
    """
    max_tokens, ranks = require_count("max_tokens", max_tokens), require_count("ranks", ranks)
    parsed = [_parse(number, row, max_tokens) for number, row in enumerate(rows)]
    trained = [row for row in parsed if row.targets]
    has_logprobs = _have_logprobs(trained)
    runs = _balanced_runs(_depth_first(trained), max_tokens, ranks)
    packs = [_tree(run) for run in runs]
    packs.sort(key=lambda one: len(one["input_ids"]), reverse=True)  # Packs that run side by side are alike in size.
    return packs if has_logprobs else [one | {"logprobs": None} for one in packs]


def _parse(number: int, row: Mapping[str, Any], max_tokens: int) -> _Row:
    prompt, sampled, logprobs = checked_tokens(number, row)
    tokens = [*prompt, *sampled]
    if len(tokens) > max_tokens:
        raise InvalidRequest(f"row {number} has {len(tokens)} tokens, and is never cut: raise max_tokens={max_tokens}")
    advantage = require_finite(f"row {number}'s advantage", row["advantage"])
    temperature = require_finite(f"row {number}'s temperature", row.get("temperature") or 1.0)
    if temperature < 0:
        raise InvalidRequest(f"row {number}'s temperature must not be negative, and it is {temperature}")
    return _Row(tokens[:-1], number, sampled, logprobs, advantage, temperature)


def _have_logprobs(rows: list[_Row]) -> bool:
    without = [row.number for row in rows if row.logprobs is None]
    if 0 < len(without) < len(rows):
        raise InvalidRequest(f"row {without[0]} has no logprobs, and other rows have them: pack the two kinds apart")
    return not without


def _depth_first(rows: list[_Row]) -> list[_Row]:
    ordered = sorted(rows, key=lambda row: row.inputs)
    later = [row._replace(shared=_shared_length(last.inputs, row.inputs)) for last, row in itertools.pairwise(ordered)]
    return ordered[:1] + later


def _shared_length(first: list[int], second: list[int]) -> int:
    for position, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return position
    return min(len(first), len(second))


def _balanced_runs(rows: list[_Row], max_tokens: int, ranks: int) -> list[list[_Row]]:
    """The fewest runs that fit and that the ranks can share evenly, with the largest as small as it can be."""
    rounds = max(1, math.ceil(len(_runs(rows, max_tokens)) / ranks))
    count = rounds * ranks
    longest = max((len(row.inputs) for row in rows), default=0)
    limits = range(longest, max_tokens + 1)
    lowest = bisect.bisect_left(limits, True, key=lambda limit: len(_runs(rows, limit)) <= count)
    runs = _runs(rows, limits[lowest])
    return runs + [[] for _ in range(count - len(runs))]


def _runs(rows: list[_Row], limit: int) -> list[list[_Row]]:
    """Cut the rows wherever a tree would pass `limit` tokens. The first row of a run has nothing to share."""
    runs: list[list[_Row]] = []
    size = 0
    for row in rows:
        size += len(row.inputs) - row.shared
        if runs and size <= limit:
            runs[-1].append(row)
        else:
            runs.append([row._replace(shared=0)])
            size = len(row.inputs)
    return runs


def _tree(rows: list[_Row]) -> dict[str, Any]:
    keys = "input_ids", "position_ids", "ends", "sources", "targets", "advantages", "logprobs", "temperatures", "rows"
    tree: dict[str, list[Any]] = {key: [] for key in keys}
    if not rows:
        return tree | {"input_ids": [0], "position_ids": [0], "ends": [1]}
    ends: dict[int, int] = {}  # The end of each token whose branch is finished.
    path: list[int] = []  # Where each of the latest row's inputs is in the tree.
    for row in rows:
        start, new = len(tree["input_ids"]), row.inputs[row.shared :]
        ends.update(dict.fromkeys(path[row.shared :], start))
        path[row.shared :] = range(start, start + len(new))
        tree["input_ids"] += new
        tree["position_ids"] += range(row.shared, len(row.inputs))

        count = len(row.targets)
        tree["sources"] += path[-count:]
        tree["targets"] += row.targets
        tree["advantages"] += [row.advantage] * count
        tree["logprobs"] += row.logprobs or []
        tree["temperatures"] += [row.temperature] * count
        tree["rows"] += [row.number] * count
    size = len(tree["input_ids"])
    return tree | {"ends": [ends.get(index, size) for index in range(size)]}
