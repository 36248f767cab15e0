"""Measuring a checkpoint, comparing two, and reporting on several. See docs/guide/3-measure.md."""

from .._core.pickles import pin_public_names
from ._compare import Comparison, compare
from ._measure import measure, measure_async
from ._rank import Ranking, rank
from ._report import report
from ._run import Run, load_run
from ._summary import Summary

__all__ = [
    "Comparison",
    "Ranking",
    "Run",
    "Summary",
    "compare",
    "load_run",
    "measure",
    "measure_async",
    "rank",
    "report",
]

pin_public_names(globals())
