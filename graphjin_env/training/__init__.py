"""Batches of episodes for a training loop. There is no loss and no optimizer here. See docs/guide/5-train.md."""

from .._core.pickles import pin_public_names
from ._collector import Batch, Collector
from ._databases import require_training_side
from ._metrics import metrics
from ._pack import pack, token_arrays
from ._progress import Curriculum
from ._weights import load_weights

__all__ = [
    "Batch",
    "Collector",
    "Curriculum",
    "load_weights",
    "metrics",
    "pack",
    "require_training_side",
    "token_arrays",
]

pin_public_names(globals())
