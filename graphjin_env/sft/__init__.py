"""SFT records from exported trajectories and run logs. See docs/guide/4-sft.md."""

from .._core.pickles import pin_public_names
from ._convert import convert
from ._summary import Summary

__all__ = ["Summary", "convert"]

pin_public_names(globals())
