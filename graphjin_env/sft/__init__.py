"""SFT records from exported trajectories and run logs. docs/sft.md is the guide."""

from .._released import pin_public_names
from ._convert import convert
from ._summary import Summary

__all__ = ["Summary", "convert"]

pin_public_names(globals())
