"""SFT records from exported trajectories and run logs. docs/sft.md is the guide."""

from ._convert import convert
from ._summary import Summary

__all__ = ["Summary", "convert"]
