"""The control for examples/train_with_rl.py: the same run, with each batch's advantages shuffled among its rows.

    python -m benchmarks.rl_control runs/control --seed 0

It takes the example's options. If this run came out `better` too, the example's gain would not be due to the rewards.
"""

from __future__ import annotations

import random
import runpy
from pathlib import Path
from typing import Any
from unittest import mock

from graphjin_env.training import Batch

EXAMPLE = Path(__file__).parents[1] / "examples" / "train_with_rl.py"
_true_rows = Batch.rows


def shuffled_rows(batch: Batch, **options: Any) -> list[dict[str, Any]]:
    rows = _true_rows(batch, **options)
    advantages = random.Random(batch.step).sample([row["advantage"] for row in rows], len(rows))
    return [row | {"advantage": advantage} for row, advantage in zip(rows, advantages, strict=True)]


if __name__ == "__main__":
    with mock.patch.object(Batch, "rows", shuffled_rows):
        runpy.run_path(str(EXAMPLE), run_name="__main__")
