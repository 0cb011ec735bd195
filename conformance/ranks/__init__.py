"""Real processes for multi-rank contracts, reused from case to case."""

from conformance.ranks.groups import subgroup
from conformance.ranks.pool import RankFailure, RankHang, RankPool, Ranks
from conformance.ranks.worker import at_world_end

__all__ = ["RankFailure", "RankHang", "RankPool", "Ranks", "at_world_end", "subgroup"]
