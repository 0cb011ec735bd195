"""Checkpoints in the form that MindSpeed writes under --reuse-fp32-param, rebuilt here from its documented layout."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from conformance.contract import contract
from conformance.contracts.master_weights.bench import REUSE, Bench, Param, Setup, assert_refused, assert_same_state

SETUP = Setup(((Param(1500), Param(777), Param(70), Param(2100)),), REUSE, bucket_size=800)
IMPORT = {**REUSE, "import_mindspeed_checkpoint": True}


def mindspeed_halves(master, deterministic=False):
    """The weights, the residuals, and which ties were corrected to an even weight."""
    bits = master.view(torch.int32).long()
    corrected = (bits & 0x1FFFF == 0x8000) & deterministic
    shifted = bits + 0x8000 - corrected.long()
    return (shifted >> 16).short(), shifted.short(), corrected


def plant_ties(master, exp_avg_sq):
    bits = master.view(torch.int32)
    # MindSpeed itself loses a tie whose second moment is zero.
    bits[::5] = torch.where(exp_avg_sq > 0, bits & ~0xFFFF | 0x8000, bits)[::5]


def trained_with_ties(subject, setup):
    bench = Bench(subject, replace(setup, options=REUSE)).train(0)
    (member,) = bench.members
    state = member.get_parameter_state_dp_zero(use_gloo_comm=False, return_on_all_ranks=True)
    (tensors,) = state[0].values()
    plant_ties(tensors["param"], tensors["exp_avg_sq"])
    member.load_parameter_state_from_dp_zero(state)
    return bench, state


def as_mindspeed_saves(state, buffer, world_size, deterministic):
    """The checkpoint, and the model's flat buffer of weights."""
    ((dtypes, tensors),) = state[0].items()
    weights, residuals, corrected = mindspeed_halves(tensors["param"], deterministic)
    raw, flat_weights, by_rank, start = torch.zeros_like(tensors["param"]), [], [], 0
    for bucket in buffer.buckets:
        place, padding = slice(start, start + bucket.numel_unpadded), len(bucket.grad_data) - bucket.numel_unpadded
        high, low = (torch.nn.functional.pad(half[place], (0, padding)) for half in (weights, residuals))
        shards = high.view(world_size, -1)
        # A rank's masters cover its own shard and a neighbour's, which holds whatever the last split left there.
        memory = [[own, ~own] if rank == 0 else [~own, own] for rank, own in enumerate(shards)]
        words = torch.cat([half for pair in memory for half in pair]).view(torch.float32)
        for param in bucket.params_list:
            first, last, _ = (index - bucket.offset for index in buffer.param_index_map[param])
            alone = torch.cat([low[first:last], high[first:last]]).view(torch.float32)
            raw[place][first:last] = alone if world_size == 1 else words[first:last]
        flat_weights.append(high)
        by_rank.append(low.view(world_size, -1))
        start = place.stop
    second = torch.where(corrected | (not deterministic), tensors["exp_avg_sq"], -tensors["exp_avg_sq"])
    saved = {**state, 0: {dtypes: {**tensors, "param": raw, "exp_avg_sq": second}}}
    if world_size > 1:
        saved["shard_main_param_res"] = [torch.cat(by_rank, dim=1).flatten().view(torch.float16)]
    return saved, torch.cat(flat_weights).view(torch.bfloat16)


def import_gathered(subject, deterministic):
    source, state = trained_with_ties(subject, SETUP)
    size, (buffer,) = dist.get_world_size(), source.members[0].buffers
    saved, weights = as_mindspeed_saves(state, buffer, size, deterministic)

    def fresh(options):
        bench = Bench(subject, replace(SETUP, options=options, seed=1))
        bench.optimizer.load_state_dict(source.optimizer.state_dict())
        return bench, bench.members[0].buffers[0].param_data, bench.members[0].load_parameter_state_from_dp_zero

    bench, model, load = fresh(REUSE if size > 1 else IMPORT)
    assert_refused(bench, "the model's", load, saved)
    model.copy_(weights)
    if size > 1:
        assert_refused(bench, "data-parallel size", load, as_mindspeed_saves(state, buffer, 2 * size, False)[0])
        assert_refused(
            bench, "16-bit", load, {**saved, "shard_main_param_res": [saved["shard_main_param_res"][0].float()]}
        )
    else:
        assert_refused(bench, "import_mindspeed_checkpoint", load, state)
        unaware, unaware_model, unaware_load = fresh(REUSE)
        unaware_model.copy_(weights)
        assert_refused(unaware, "import_mindspeed_checkpoint", unaware_load, saved)
    load(saved)
    assert_same_state("imported", bench.snapshot(), source.snapshot())


@contract("master-weights", ranks=(2, 1))
@pytest.mark.parametrize("deterministic", [False, True])
def test_a_gathered_checkpoint_is_imported_exactly(ranks, deterministic):
    ranks.run(import_gathered, deterministic)


def import_replicated(subject, deterministic):
    setup = replace(SETUP, distributed=False)
    source, bench = Bench(subject, setup).train(0), Bench(subject, replace(setup, options=IMPORT, seed=1))
    saved = source.optimizer.state_dict()
    (masters,), (params,) = saved["fp32_from_fp16_params"], bench.members[0].float16_groups
    states = [saved["optimizer"]["state"][index] for index in range(len(masters))]
    for master, state in zip(masters, states, strict=True):
        plant_ties(master, state["exp_avg_sq"])
    source.optimizer.load_state_dict(saved)
    for param, master, state in zip(params, masters, states, strict=True):
        weight, residual, corrected = mindspeed_halves(master, deterministic)
        param.data.copy_(weight.view(torch.bfloat16))
        master.copy_(torch.cat([residual, weight]).view(torch.float32))
        state["exp_avg_sq"] *= torch.where(corrected | (not deterministic), 1, -1)
    bench.optimizer.load_state_dict(saved)
    assert_same_state("imported", bench.snapshot(), source.snapshot())


@contract("master-weights", ranks=1, depth="default")
@pytest.mark.parametrize("deterministic", [False, True])
def test_a_replicated_checkpoint_is_imported_exactly(ranks, deterministic):
    ranks.run(import_replicated, deterministic)
