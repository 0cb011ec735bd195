"""The gather of dense and expert parameters after a step, and the collectives that MindSpeed wraps."""

import torch

from conformance.contracts.against.optimizers import model_and_optimizer, step
from conformance.probes.probe import probe

SHARDED = "--bf16 --use-distributed-optimizer"
SPLIT = {"ranks": 2, "seams": ["megatron.core.distributed.DistributedDataParallel.start_param_sync"]}


def note_gathers(model):
    gathers = []
    for kind, (group,) in {"dense": model.bucket_groups, "moe": model.expert_parallel_bucket_groups}.items():
        gather = group.start_param_sync
        group.start_param_sync = lambda *a, kind=kind, gather=gather, **k: (gathers.append(kind), gather(*a, **k))
    return gathers


@probe("param-sync", "A step leaves a rank with stale weights", SHARDED, ranks=2)
def test_every_rank_gets_every_shard(config):
    weights = step(*model_and_optimizer(config), torch.tensor(1.0))  # Adam's first step subtracts the rate
    return {"weights": (weights, torch.full_like(weights, 1 - 2**-8))}


@probe("param-sync", "A step does not gather each bucket once", SHARDED, **SPLIT)
def test_each_bucket_is_gathered_once(config):
    seen = {}
    for by_keyword in (False, True):
        model, optimizer = model_and_optimizer(config, by_keyword=by_keyword)
        gathers = note_gathers(model)
        step(model, optimizer, torch.tensor(1.0))
        seen[f"gathers, with chunks given by {'keyword' if by_keyword else 'position'}"] = gathers, ["dense", "moe"]
    return seen


@probe("param-sync", "After a step, a forced sync leaves out a group", SHARDED, **SPLIT)
def test_a_forced_sync_after_a_step(config):
    model, optimizer = model_and_optimizer(config)
    step(model, optimizer, torch.tensor(1.0))
    gathers = note_gathers(model)
    model.start_param_sync(force_sync=True)
    return {"gathers": (gathers, ["dense", "moe"])}


@probe(
    "param-sync",
    "After a step that raised, a forced sync leaves out a group",
    SHARDED,
    rests_on=[test_a_forced_sync_after_a_step],
    **SPLIT,
)
def test_a_forced_sync_after_a_step_that_raised(config):
    from contextlib import suppress

    model, optimizer = model_and_optimizer(config)
    optimizer.chained_optimizers[0].optimizer.step = lambda: 1 / 0
    with suppress(ZeroDivisionError):
        step(model, optimizer, torch.tensor(1.0))
    gathers = note_gathers(model)
    model.start_param_sync(force_sync=True)
    return {"gathers": (gathers, ["dense", "moe"])}


@probe("param-sync", "all_reduce does not add up", SHARDED, ranks=2)
def test_all_reduce(config):
    seen = {}
    for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.int32, torch.int64, torch.float64):
        total = torch.ones(1, dtype=dtype, device=torch.cuda.current_device())
        torch.distributed.all_reduce(total)
        seen[f"1 + 1 in {dtype}"] = total.item(), 2
    return seen
