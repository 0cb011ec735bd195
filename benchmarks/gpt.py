"""The MoE GPT of the whole-step rows, on real Megatron, and the checks that come before its timing."""

import io
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import HashStore

from benchmarks.bench import Bench, Readings, Work, assert_agrees, once
from benchmarks.memory import tensor_memory
from benchmarks.results import PEAK
from conformance.training import Job, Model, Run
from conformance.training.routing import Routing

STOCK = "stock"
FEATURES: dict[str, dict[str, Any]] = {
    "Compressed activations": {"compress_activation": "0"},
    "Compressed moments": {"compress_optimizer": True},
    "Master weights, fused AdamW": {"fused_adamw": True},
    "Grouped experts": {
        "moe_grouped_gemm": True,
        "gemm_gradient_accumulation_fusion": True,
        "moe_permute_fusion": True,
    },
    "Norm + linear": {"fused_norm_linear": True},
}
ALL = {name: value for options in FEATURES.values() for name, value in options.items()} | {"split_param_sync": True}
WITHOUT_COMPRESSION = {name: value for name, value in ALL.items() if not name.startswith("compress_")}

# Many narrow experts, of which a token takes several, as in today's MoE models: 48M parameters and 3,072 tokens.
_FULL = Run(
    model=Model(
        layers=6, hidden=512, heads=8, ffn=256, experts=16, vocabulary=8192, sequence=512, config={"moe_router_topk": 4}
    ),
    microbatches=1,
    microbatch_size=6,
    optimizer_config={"lr": 3e-4, "clip_grad": 1.0},
)
_TINY = replace(_FULL, model=Model(layers=1, experts=4), microbatch_size=2)

# Under the same routing, bf16 roundings in other places move the gradient by about 1%.
_GRADIENTS_AGREE = 0.05
# Adam's first update is the sign of the gradient, which those roundings flip only where it matters least.
_PROGRESS_AGREES = 0.1


def run_of(bench: Bench, options: Mapping[str, Any]) -> Run:
    return replace(_TINY if bench.tiny else _FULL, options=options)


def join_world_of_one(bench: Bench) -> None:
    if not dist.is_initialized():
        for library in ("GLOO", "NCCL"):
            os.environ.setdefault(f"{library}_SOCKET_IFNAME", "lo")
        backend = bench.subject.settings.device.collective_backend
        dist.init_process_group(backend, store=HashStore(), rank=0, world_size=1)


def stepping(job: Job) -> Work:
    """Forward, backward and update, each time on the next batch."""
    batches = count(1)
    return Work(lambda: job.train(next(batches)))


def warm_jobs(bench: Bench, options_by_name: Mapping[str, Mapping[str, Any]]) -> tuple[dict[str, Work], Readings]:
    """A step for stock and for each of the others, and its peak memory.

    Two steps show that they train alike, and the third is for memory. After those, compression takes its statistics
    only on every hundredth.
    """
    join_world_of_one(bench)
    works, peaks, reference = {}, {}, io.BytesIO()
    for name, options in {STOCK: {}, **options_by_name}.items():
        with tensor_memory(bench.device) as peak_of:
            job = Job(bench.subject, run_of(bench, options))
            parameters = job.parameter_map.size
            if name == STOCK:
                # As bytes, so that stock's tensor memory does not include it.
                torch.save(_first_steps(job, None), reference)
            else:
                reference.seek(0)
                _check(name, job, torch.load(reference, weights_only=False))
            # The harness's own map of the parameters is no part of a job.
            del job.parameter_map
            works[name] = stepping(job)
            peaks[name] = peak_of(works[name].run)
    tokens = job.run.microbatches * job.run.microbatch_size * job.run.model.sequence
    bench.note(f"{parameters:,} parameters and {tokens:,} tokens.")
    return works, once(PEAK, peaks)


@dataclass(frozen=True)
class _FirstSteps:
    """Two steps on one batch."""

    routing: Routing
    gradients: Tensor
    fall_in_loss: Tensor


def _first_steps(job: Job, leader: Routing | None) -> _FirstSteps:
    routing = Routing(leader)
    with routing.following(job):
        losses = job.forward_backward(0)
    gradients = job.gradients()
    job.step()
    return _FirstSteps(routing, gradients, losses - job.train(0))


def _check(name: str, job: Job, stock: _FirstSteps) -> None:
    ours = _first_steps(job, stock.routing)
    assert_agrees(f"{name}: the gradient", ours.gradients, stock.gradients, _GRADIENTS_AGREE)
    assert_agrees(f"{name}: the fall in loss", ours.fall_in_loss, stock.fall_in_loss, _PROGRESS_AGREES)
