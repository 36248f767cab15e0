"""Batches of episodes for a training loop. There is no loss and no optimizer here. See docs/guide/5-train.md."""

from .._core.pickles import pin_public_names
from ._collector import Batch, Collector
from ._guards import require_training_side
from ._metrics import metrics
from ._order import Curriculum
from ._pack import pack
from ._tokens import token_arrays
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
