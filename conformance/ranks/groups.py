"""Process groups that last as long as a rank's world, since making one costs more than most cases."""

import torch.distributed as dist

from conformance.ranks.worker import at_world_end

_groups: dict[tuple[int, int], dist.ProcessGroup] = {}


def subgroup(size: int, stride: int = 1) -> dist.ProcessGroup:
    """This rank's group of `size` ranks that lie `stride` apart. Every rank of the world must ask."""
    if (size, stride) not in _groups:
        world = dist.get_world_size()
        if world % (size * stride):
            raise ValueError(f"size {size} and stride {stride} do not divide a world of {world}")
        if not _groups:
            at_world_end(_groups.clear)
        firsts = [rank for rank in range(world) if rank % (size * stride) < stride]
        members = [list(range(first, first + size * stride, stride)) for first in firsts]
        _groups[size, stride], _ = dist.new_subgroups_by_enumeration(members)
    return _groups[size, stride]
