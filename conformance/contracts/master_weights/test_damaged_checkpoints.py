"""A checkpoint that does not fit fails on every rank with its cause, and changes nothing."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing
from torch.distributed.checkpoint import CheckpointException

from conformance.contract import contract
from conformance.contracts.master_weights import checkpoints
from conformance.contracts.master_weights.bench import (
    COMPRESS,
    NO_GLOO,
    REUSE,
    Bench,
    Param,
    Setup,
    assert_refused,
    assert_same_state,
)
from conformance.training import versions

FEATURES = ("master-weights", "compression")
SETUP = Setup(((Param(1500), Param(777, "expert"), Param(2100)),), {**REUSE, **COMPRESS})


def prepared(subject, setup, folder, form=checkpoints.FILES):
    """A trained bench, and a checkpoint of another with other settings."""
    other = Bench(subject, replace(setup, seed=1)).train(5, 6)
    for group in other.optimizer.param_groups:
        group["lr"] = 0.5
    checkpoints.save(other, folder, form)
    return Bench(subject, setup).train(0)


def expert_tensors(states):
    """The last member of the chain, so that the first has been accepted by then."""
    return next(iter(states[-1][0].values()))


GATHERED_DAMAGES = {
    "exp_avg_sq of buffer 0 is torch.float32": lambda s: expert_tensors(s).update(exp_avg_sq=torch.zeros(5)),
    "param of buffer 0 is torch.bfloat16": lambda s: expert_tensors(s).update(param=torch.zeros(777).bfloat16()),
    "exp_avg of buffer 0 is missing": lambda s: expert_tensors(s).pop("exp_avg"),
    "numel_unpadded 778": lambda s: expert_tensors(s).update(numel_unpadded=778),
    "has 2 buffers": lambda s: s[-1].update({1: s[-1][0]}),
    "was saved for": lambda s: s[-1].update({0: {(torch.float16, torch.float32): {}}}),
    "IndexError": lambda s: s.pop(),
}


def load_damaged_files(subject, setup, folder):
    bench = prepared(subject, setup, folder)
    whole, damaged = checkpoints.own_file(folder, "gathered"), folder / "damaged.pt"
    for cause, damage in GATHERED_DAMAGES.items():
        if dist.get_rank() == 0:
            damage(states := torch.load(whole, weights_only=True))
            torch.save(states, damaged)
        assert_refused(bench, cause, bench.optimizer.load_parameter_state, damaged)
    if dist.get_rank() == 0:
        damaged.write_bytes(whole.read_bytes()[:-100])
    assert_refused(bench, "rank 0 met (RuntimeError|OSError)", bench.optimizer.load_parameter_state, damaged)
    assert_refused(bench, "FileNotFoundError", bench.optimizer.load_parameter_state, folder / "absent.pt")
    assert_same_state("a step later", bench.train(1).snapshot(), Bench(subject, setup.stock()).train(0, 1).snapshot())


@contract(FEATURES, ranks=2)
@pytest.mark.parametrize(
    "options", [{}, pytest.param(NO_GLOO, marks=pytest.mark.depth("default"))], ids=["gloo", "no_gloo"]
)
def test_a_damaged_gathered_checkpoint(ranks, options, tmp_path):
    ranks.run(load_damaged_files, replace(SETUP, options={**SETUP.options, **options}), tmp_path)


REPLICATED_DAMAGES = {
    "master 0": lambda saved: saved["fp32_from_fp16_params"][0].__setitem__(0, torch.zeros(5)),
    "groups of": lambda saved: saved["fp32_from_fp16_params"][0].pop(),
    "exp_avg of parameter 0": lambda saved: saved["optimizer"]["state"][0].update(exp_avg=torch.zeros(5)),
    "has no wd_mult": lambda saved: saved["optimizer"]["param_groups"][0].pop("wd_mult"),
}


def load_damaged_state_dicts(subject, setup, folder):
    bench = prepared(subject, setup, folder)
    for cause, damage in REPLICATED_DAMAGES.items():
        saved = checkpoints.read(bench, folder)["optimizer"]
        if dist.get_rank() == 1:
            damage(saved[-1])
        assert_refused(bench, f"rank 1 .*{cause}", bench.optimizer.load_state_dict, saved)


@contract(FEATURES, ranks=2)
def test_a_state_dict_damaged_on_one_rank(ranks, tmp_path):
    ranks.run(load_damaged_state_dicts, replace(SETUP, distributed=False), tmp_path)


def load_damaged_shards(subject, setup, folder, form="dp_reshardable"):
    bench = prepared(subject, setup, folder, form)
    # Without the model, which Megatron reads in place.
    wanted = checkpoints.sharded(bench, form, loading=True)["optimizer"]
    saved = dist_checkpointing.load({"optimizer": wanted}, str(folder))["optimizer"]
    if dist.get_rank() == 1:
        (buckets,) = saved[1]["param_state"][0].values()
        buckets[0][0]["exp_avg"] = buckets[0][0]["exp_avg"][:1]
    assert_refused(bench, "rank 1 .*exp_avg", bench.optimizer.load_state_dict, saved)


def load_truncated_file(subject, setup, folder):
    form = "dp_reshardable" if versions.SAVES_BY_BUCKET else "fully_reshardable"
    bench = prepared(subject, setup, folder, form)
    before = bench.snapshot()
    if dist.get_rank() == 0:
        files = sorted(folder.glob("*.distcp"))
        for file in files[-1:] if versions.SHARES_READ_ERRORS else files:
            file.write_bytes(file.read_bytes()[:-2000])
    dist.barrier()
    with pytest.raises(CheckpointException):
        checkpoints.read(bench, folder, form)
    assert_same_state("after a truncated file", bench.snapshot(), before)


@contract(FEATURES, ranks=2, depth="default")
@pytest.mark.parametrize("load", [load_damaged_shards, load_truncated_file], ids=["shard", "file"])
def test_a_damaged_distributed_checkpoint(ranks, load, tmp_path):
    ranks.run(load, SETUP, tmp_path)
