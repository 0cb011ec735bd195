"""Cuts a case among tensor-parallel ranks, and puts their results together again."""

from dataclasses import dataclass, replace

import torch
from hypothesis import strategies as st

from conformance.compare import Mismatch, assert_identical
from conformance.contracts.norm_linear.cases import Case, cases
from conformance.ranks import subgroup
from conformance.strategies import FINITE_SPECIALS, sizes

NORM_GRADIENTS = ("norm_weight.grad", "norm_bias.grad")


@dataclass(frozen=True)
class Sharded:
    """`share` is a rank's share of the outputs, and of axis 0 under sequence parallelism.

    The ranks of a group lie as far apart as they can, so that a rank's place in its group is not its global rank.
    Each group has values of its own, as data-parallel replicas do.
    """

    share: Case
    sequence_parallel: bool
    # None is the whole world.
    tp: int | None = None

    def group(self):
        world = torch.distributed.get_world_size()
        return subgroup(self.tp or world, world // (self.tp or world))

    def whole(self, tp, first_rank=0):
        first, *rest = self.share.leading
        leading = (first * tp if self.sequence_parallel else first, *rest)
        fill = replace(self.share.fill, seed=self.share.fill.seed + first_rank)
        return replace(self.share, leading=leading, out=self.share.out * tp, fill=fill)

    def part(self, group):
        """This rank's inputs and upstream gradient."""
        case = self.whole(group.size(), torch.distributed.get_global_rank(group, 0))

        def mine(tensor, axis):
            return None if tensor is None else tensor.tensor_split(group.size(), axis)[group.rank()]

        inputs = case.inputs()
        for name in ("weight", "bias", *(["x"] if self.sequence_parallel else [])):
            inputs[name] = mine(inputs[name], 0)
        return inputs, mine(case.upstream(), -1)

    def join(self, results):
        """The whole problem's results, from those of one group's ranks."""
        joined = {}
        for name in results[0]:
            parts = [result[name] for result in results]
            if any(part is None or (part.shape, part.dtype) != (parts[0].shape, self.share.dtype) for part in parts):
                raise Mismatch(f"{name} must be a {self.share.dtype} tensor of one shape on every rank, not {parts}")
            if name == "output":
                joined[name] = torch.cat(parts, -1)
            elif name in ("weight.grad", "bias.grad") or (name == "x.grad" and self.sequence_parallel):
                joined[name] = torch.cat(parts)
            elif self.sequence_parallel:
                joined[name] = torch.stack(parts).double().sum(0)
            else:
                for rank, part in enumerate(parts):
                    assert_identical(f"{name} on rank {rank}, a replica of rank 0's", part, parts[0], any_nan=True)
                joined[name] = parts[0]
        return joined

    def judge(self, results):
        """Judges the results of all the world's ranks."""
        tp = self.tp or len(results)
        groups = len(results) // tp
        for first in range(groups):
            joined = self.join(results[first::groups])
            self.whole(tp, first).judge(joined, tp, NORM_GRADIENTS if self.sequence_parallel else ())


def sharded_cases(world, specials=FINITE_SPECIALS, **overrides):
    leading = st.builds(lambda first, rest: (first, *rest), sizes(17), st.lists(st.integers(1, 3), max_size=2))
    shares = cases(specials, leading=leading, width=sizes(70, smallest=1), out=sizes(17))
    parts = {
        "share": shares,
        "sequence_parallel": st.booleans(),
        "tp": st.sampled_from([None, None, world // 2]),
    }
    return st.builds(Sharded, **{**parts, **overrides})


def as_a_layer(case):
    """The nearest case that Megatron's layer has: only its LayerNorm has a bias, and always; it has some outputs."""
    share = case.share
    absent = (*(["norm_bias"] if share.norm == "rms" else []), *(["bias"] if "bias" in share.absent else []))
    return replace(case, share=replace(share, absent=absent, out=max(share.out, 1)))
