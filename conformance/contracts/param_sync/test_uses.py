"""`sync_params` in every way of use: above all on the same buckets, step after step."""

from contextlib import nullcontext

import torch
import torch.distributed as dist

from conformance.compare import Mismatch, assert_identical
from conformance.contract import contract
from conformance.ranks import subgroup
from conformance.strategies import FLOAT_DTYPES, Fill
from conformance.uses.caller import Results, Tensors, during, undisturbed
from conformance.uses.forward import arguments_of
from conformance.uses.sessions import search_sessions

OPTIONS = {
    "which": [None, None, "dense", "moe"],
    # The length of a rank's shard of each bucket.
    "dense": [(4, 4), (4,), (4, 4, 9), ()],
    "expert": [(4,), (6, 4), ()],
    "dtype": FLOAT_DTYPES,
    "dense_ranks": [2, 2, 1],
    "expert_ranks": [2, 2, 1],
    "container": [list, tuple],
}
SIDES = {"dense": "dense", "expert": "moe"}


def play(subject, session):
    """Returns each call's buckets, before it and after it. What a rank can judge alone is judged here."""
    tensors, results, seen, device = Tensors(), Results(), [], subject.device
    lists = {side: [] for side in SIDES}
    for number, step in enumerate(session, 1):
        way, chosen, leaves = step.way, step.chosen(OPTIONS), {}
        for side in SIDES:
            for index, shard in enumerate(chosen[side]):
                name, fill = f"{side}[{index}]", Fill(step.seed * 2 + dist.get_rank())
                values = fill.make([2 * shard], chosen["dtype"], salt=len(leaves))
                results.release(old := tensors.find(name, values))
                if old is None or way.renewal != "all kept":
                    old = tensors.renewed(name, values, device, way.renewal, way.inputs == "parameters")
                leaves[name] = old.requires_grad_(side not in way.frozen)
        buckets = arguments_of(leaves, way)
        before = {name: bucket.detach().to("cpu", copy=True) for name, bucket in buckets.items()}
        places = {name: (bucket.data_ptr(), bucket.requires_grad, bucket.grad_fn) for name, bucket in buckets.items()}
        for side, kept in lists.items():
            kept[:] = [bucket for name, bucket in buckets.items() if name.startswith(side)]
        given = [kept if chosen["container"] is list else tuple(kept) for kept in lists.values()]
        groups = {f"{side}_group": subgroup(chosen[f"{side}_ranks"]) for side in SIDES}
        autocast = torch.autocast(device.type, torch.bfloat16) if way.autocast else nullcontext()
        with during(f"call {number}"), way.grad_mode(), autocast, undisturbed({}, device):
            subject.impl.sync_params(*given, **groups, which=chosen["which"])
        after = {name: results.take(f"{name} of call {number}", bucket) for name, bucket in buckets.items()}
        if [id(bucket) for kept in given for bucket in kept] != list(map(id, buckets.values())):
            raise Mismatch(f"call {number} changed the caller's lists")
        for name, bucket in buckets.items():
            # Parameters are views of a bucket, and would keep its old memory.
            if (bucket.data_ptr(), bucket.requires_grad) != places[name][:2] or (
                bucket.grad_fn and not places[name][2]
            ):
                raise Mismatch(f"call {number} moved {name}, or changed its place in autograd")
            if bucket is not leaves[name]:
                results.release(bucket)
        seen.append((before, after))
    results.release_all()
    return seen


@contract("param-sync", "sync_params", ranks=2)
def test_any_use_gathers_the_shards_of_that_moment(subject, ranks):
    def check(session):
        for number, (step, *by_rank) in enumerate(zip(session, *ranks.run(play, session), strict=True), 1):
            chosen = step.chosen(OPTIONS)
            for rank, (before, after) in enumerate(by_rank):
                for name, expected in before.items():
                    side = name.partition("[")[0]
                    if chosen["which"] in (None, SIDES[side]) and chosen[f"{side}_ranks"] > 1:
                        expected = torch.cat([theirs[name].chunk(2)[n] for n, (theirs, _) in enumerate(by_rank)])
                    assert_identical(f"{name} of call {number} on rank {rank}", after[name], expected)

    search_sessions(subject, check, OPTIONS, list(SIDES), examples=45)
