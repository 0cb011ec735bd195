"""`attend_across` on shares of a sequence is the reference's `attend` on all of it, and keeps only a share."""

from dataclasses import dataclass
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import mindspeed_ref
from conformance.compare import Mismatch, assert_saving, assert_statistics
from conformance.contract import contract
from conformance.meters import NewStorages
from conformance.tolerances import STATISTICAL_ROWS
from conformance.training.batches import held_by
from mindspeed_npu import attend
from mindspeed_npu.backends import kernel_usage, ring_attention
from mindspeed_npu.context_parallel import attend_across

LENGTH = 64
RESULTS = ("context", "gradient of query", "gradient of key", "gradient of value")


@dataclass(frozen=True)
class Call:
    degree: int = 1
    heads: int = 4
    groups: int = 2
    value_width: int = 16
    packed: bool = False
    window: tuple[int, int] | None = None
    scale: float | None = None

    def draw(self, seed):
        """Query, key, value and the context's gradient, and the keywords that both sides take."""
        generator, samples = torch.Generator().manual_seed(seed), STATISTICAL_ROWS // (LENGTH * self.groups) + 1
        shapes = [(self.heads, 16), (self.groups, 16), (self.groups, self.value_width), (self.heads, self.value_width)]
        tensors = [torch.randn(LENGTH, samples, *shape, generator=generator).bfloat16() for shape in shapes]
        # From one document to one for nearly every token, and last some that end just where chunks do.
        starts = torch.rand(samples, LENGTH, generator=generator) < torch.linspace(0, 1, samples)[:, None] ** 3
        starts[-2] = torch.arange(LENGTH) % (LENGTH // 4) == 0
        documents = starts.cumsum(1) if self.packed else None
        return tensors, {"documents": documents, "window": self.window, "scale": self.scale}


def results_of(function, tensors):
    *operands, upstream = (tensor.detach().requires_grad_() for tensor in tensors)
    context = function(*operands)
    return [each.detach().cpu() for each in (context, *torch.autograd.grad(context, operands, upstream))]


def own_share(subject, tensors):
    return [tensor[held_by(dist.get_rank(), dist.get_world_size(), LENGTH)].to(subject.device) for tensor in tensors]


def whole_of(shares):
    return torch.cat(shares)[torch.cat([held_by(rank, len(shares), LENGTH) for rank in range(len(shares))]).argsort()]


def attend_to_shares(subject, call):
    tensors, terms = call.draw(subject.seed)
    across = partial(attend_across, group=dist.group.WORLD, ulysses_degree=call.degree, **terms)
    before = kernel_usage()
    return results_of(across, own_share(subject, tensors)), {use.backend for use in kernel_usage() - before}


def judge(subject, ranks, call):
    tensors, terms = call.draw(subject.seed)
    formula = partial(mindspeed_ref.attend, **terms)
    oracle, reference = results_of(formula, [each.double() for each in tensors]), results_of(formula, tensors)
    shares, backends = zip(*ranks.run(attend_to_shares, call), strict=True)
    for name, parts, exact, rounded in zip(RESULTS, zip(*shares, strict=True), oracle, reference, strict=True):
        assert_statistics(f"{name} of {call}", whole_of(parts), exact, rounded)
    return set.union(*backends)


@contract("attention", ranks=(2, 4), portable=True)
def test_a_ring_attends_as_to_the_whole_sequence(subject, ranks):
    for call in (Call(), Call(heads=6, value_width=8, packed=True, scale=0.4)):
        judge(subject, ranks, call)


@contract("attention", ranks=(2, 4))
def test_so_does_ulysses(subject, ranks):
    """With fewer key heads than ranks, and with a number that they do not divide."""
    ulysses = partial(Call, ranks.size)
    for call in (ulysses(groups=1, value_width=8, packed=True), ulysses(heads=12, groups=3, window=(9, 0), scale=0.4)):
        judge(subject, ranks, call)


@contract("attention", ranks=4, depth="default")
def test_and_a_ring_of_teams(subject, ranks):
    for call in (Call(2), Call(2, groups=1, packed=True)):
        judge(subject, ranks, call)


@contract("attention", ranks=8, depth="deep")
@pytest.mark.parametrize("degree", [1, 2, 4, 8])
def test_on_eight_ranks(subject, ranks, degree):
    judge(subject, ranks, Call(degree, heads=16, groups=1, packed=True))


@contract("attention", ranks=2, devices=("npu",))
def test_the_ring_runs_on_the_vendors_attention(subject, ranks):
    assert judge(subject, ranks, Call(value_width=8, packed=True)) == {"ascend"}


def bytes_kept(subject):
    tensors, measured = Call(groups=4).draw(subject.seed)[0][:3], []
    across = partial(attend_across, group=dist.group.WORLD)
    for function, operands in ((attend, tensors), (across, own_share(subject, tensors))):
        leaves = [each.to(subject.device).requires_grad_() for each in operands]
        # What a first call sets up for good is not kept for backward.
        function(*leaves)
        with NewStorages(subject.device) as storages:
            _context = function(*(leaf.clone() for leaf in leaves))
        measured.append(storages.live_bytes())
    return measured


@contract("attention", ranks=(2, 4))
def test_a_ring_keeps_only_its_own_share_for_backward(subject, ranks):
    whole, share = max(ranks.run(bytes_kept))
    assert_saving(subject, "attention", "bytes kept by a ring", baseline=whole, measured=share, at_most=1 / ranks.size)


def transfers_during_blocks(subject):
    """For each block, forward and then backward, the dtypes of what had been sent and not yet awaited."""
    under_way, seen, start = {}, [], dist.batch_isend_irecv

    def starting(operations):
        works, outgoing = start(operations), operations[0].tensor
        under_way[id(outgoing)] = outgoing.dtype
        return [*works, mock.Mock(wait=partial(under_way.pop, id(outgoing)))]

    def noting(kernel, *args):
        seen.append(set(under_way.values()))
        return kernel(*args)

    kernels = {
        name: partial(noting, getattr(ring_attention, name)) for name in ("attend_block", "attend_block_backward")
    }
    with mock.patch.object(dist, "batch_isend_irecv", starting), mock.patch.multiple(ring_attention, **kernels):
        attend_to_shares(subject, Call())
    return seen


@contract("attention", ranks=(2, 4))
def test_a_ring_computes_while_it_sends(ranks):
    keys, gradients = {torch.bfloat16}, {torch.float32}
    expected = [*[keys] * (ranks.size - 1), set(), keys, *[keys | gradients] * (ranks.size - 2), gradients]
    for seen in ranks.run(transfers_during_blocks):
        if seen != expected:
            raise Mismatch(f"under way during each block were {seen}, but must be {expected}")


def refuse_each(subject):
    query, key, value = own_share(subject, Call().draw(0)[0][:3])
    good = {"query": query, "key": key, "value": value, "group": dist.group.WORLD}
    for named, bad in [
        ("query", {"query": query[0]}),
        ("key", {"key": key[:-2]}),
        ("dtype", {"value": value.float()}),
        ("multiple of 4", {"query": query[1:], "key": key[1:], "value": value[1:]}),
        ("ulysses_degree", {"ulysses_degree": 4}),
        ("ulysses_degree", {"ulysses_degree": 0}),
        ("window", {"window": (3, 0)}),
        ("documents", {"documents": torch.zeros(query.shape[1], len(query), dtype=torch.long)}),
    ]:
        with pytest.raises(ValueError, match=named):
            attend_across(**{**good, **bad})


@contract("attention", ranks=2)
def test_bad_arguments_stop_every_rank(ranks):
    ranks.run(refuse_each)
