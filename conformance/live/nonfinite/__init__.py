"""Finds where a NaN or Inf first appears.

`lookout` picks the tensors, `readings` brings their extremes to the host, `sights` and `ledger` judge those of one
rank, `board` shows each rank the others' suspects, `suspects` picks the origin among them, and `finder` joins all that.
"""

from conformance.live.nonfinite.finder import Finder
from conformance.live.nonfinite.suspects import Nonfinite

__all__ = ["Finder", "Nonfinite"]
