"""Ours at ten times each size, against ten times what it takes at the usual size. A ratio of 1 is linear growth."""

import ctypes
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import psutil
import torch
import torch.distributed as dist

from benchmarks import gpt
from benchmarks.bench import Bench, Work, once
from benchmarks.memory import tensor_memory
from benchmarks.ranks import on_ranks
from benchmarks.results import PEAK, BenchmarkError
from benchmarks.rows import adamw, codec, experts, norm_linear
from conformance.meters import collect_garbage
from conformance.ranks import subgroup
from conformance.training import Job
from mindspeed_npu import compress, decompress, sync_params

# Takes the multiple of the usual size, and builds all that the work needs.
Builder = Callable[[int], Callable[[], object]]

FACTOR = 10
_LARGE, _LINEAR = "ten times the size", "linear"
_HOST_BYTES = 20 * 2**30
_ROUNDS = 5


def measure(bench: Bench) -> None:
    available = psutil.virtual_memory().available
    if not (bench.tiny or bench.subject.settings.device.is_hardware) and available < _HOST_BYTES:
        raise BenchmarkError(f"growth needs {_HOST_BYTES >> 30} GiB of memory, and {available >> 30} are available")
    # First, while this process holds little.
    on_ranks(bench, 4, _measure_sync)
    _compare(bench, "Codec, both ways", partial(_round_trip, bench, codec.saved_activations(bench)))
    _compare(bench, "MasterAdamW", partial(_update, bench))
    for shape in experts.TINY if bench.tiny else experts.SPEEDUPS:
        _compare(bench, f"grouped_mlp {tuple(shape)}", partial(_experts, bench, shape))
    _compare(bench, "norm_linear", partial(_norm_linear, bench))
    _compare(bench, "Whole step, all features", partial(_step, bench), rounds=2)
    bench.note(
        "The baseline is ten times our own figure at the usual size. What grows is the length of each bucket and "
        "tensor, the experts and tokens together, the rows, and the layers. The weight of norm_linear and the "
        "embeddings stay, which puts those ratios below 1."
    )


def _compare(bench: Bench, case: str, build: Builder, rounds: int = _ROUNDS, ranks: bool = False) -> None:
    # Freed pages are kept, and those of the case before may not suit this one.
    collect_garbage()
    ctypes.CDLL(None).malloc_trim(0)
    works, peaks = {}, {}
    for name, multiple in ((_LINEAR, 1), (_LARGE, FACTOR)):
        with tensor_memory(bench.device) as peak_of:
            works[name] = Work(build(multiple))
            works[name].run()
            peaks[name] = peak_of(works[name].run)
    if ranks:
        # gloo's threads allocate in changing order, so the heap goes on growing for several rounds.
        bench.race(works, 2 * rounds, warm=True, ranks=True)
    readings = bench.race(works, rounds, warm=True, ranks=ranks) | once(PEAK, peaks)
    for samples in readings.values():
        samples[_LINEAR] = [FACTOR * sample for sample in samples[_LINEAR]]
    bench.record(case, readings, [_LINEAR], ours=_LARGE)


def _round_trip(bench: Bench, saved: list[torch.Tensor], multiple: int) -> Callable[[], object]:
    tensors = [tensor.repeat(multiple).to(bench.device) for tensor in saved]

    def run() -> None:
        for code in [compress(tensor) for tensor in tensors]:
            decompress(code)

    return run


def _update(bench: Bench, multiple: int) -> Callable[[], object]:
    _, optimizer = adamw.ours(bench, multiple * 2 ** adamw.exponent_of_size(bench))
    return optimizer.step


def _experts(bench: Bench, shape: experts.Shape, multiple: int) -> Callable[[], object]:
    larger = shape._replace(experts=multiple * shape.experts, tokens=multiple * shape.tokens)
    return experts.ours(experts.case_of(bench, larger, "uniform"))


def _norm_linear(bench: Bench, multiple: int) -> Callable[[], object]:
    rows, width, outputs = norm_linear.shape_of(bench)
    return partial(norm_linear.ours, norm_linear.case_of(bench, (multiple * rows, width, outputs), "RMSNorm"))


def _step(bench: Bench, multiple: int) -> Callable[[], object]:
    gpt.join_world_of_one(bench)
    run = gpt.run_of(bench, gpt.ALL)
    job = Job(bench.subject, replace(run, model=replace(run.model, layers=multiple * run.model.layers)))
    del job.parameter_map
    return gpt.stepping(job).run


def _measure_sync(bench: Bench) -> None:
    expert_group = subgroup(2, stride=2)

    def build(multiple: int) -> Callable[[], object]:
        # About the two buckets that a rank holds of the whole-step model at EP 2.
        unit = multiple * (2**8 if bench.tiny else 2**20)
        dense, expert = ([torch.zeros(units * unit, dtype=torch.bfloat16, device=bench.device)] for units in (10, 18))
        return partial(sync_params, dense, expert, dense_group=dist.group.WORLD, expert_group=expert_group)

    _compare(bench, "sync_params", build, rounds=7, ranks=True)
