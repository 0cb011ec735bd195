"""FP8 training: each matmul against the reference's, and the whole against stock on operands that it rounds."""

from collections.abc import Callable, Iterator
from functools import partial, wraps
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.tensor_parallel import layers
from torch import Tensor

import mindspeed_ref.fp8 as reference
from conformance import locate
from conformance.run.subject import Subject
from conformance.training.comparison import without_features
from conformance.training.description import Run
from conformance.training.formulas.fp8_matmuls import Recording, record, twin
from conformance.training.groups import from_every_rank
from conformance.training.job import Job
from mindspeed_npu.fp8.factories import Fp8Factory, Fp8GroupedFactory
from mindspeed_npu.megatron.patching import instead
from mindspeed_npu.megatron.protocols import Function


def with_its_baseline(subject: Subject, run: Run) -> tuple[Job, Job]:
    """The job of `run`, and stock's, which rounds to 8 bits where the job does."""
    job, stock = Job(subject, run), Job(subject, without_features(run))
    round_operands(stock, job)
    return job, stock


def factories_of(job: Job) -> dict[str, Fp8Factory]:
    """By a name that is the same on all ranks that run the layer."""
    return {name: module for name, module in _modules(job) if isinstance(module, Fp8Factory)}


def round_operands(stock: Job, job: Job) -> None:
    """Rounds the inputs, weights and output gradients of those linear layers of `stock` that `job` quantizes."""
    for place, factory in factories_of(job).items():
        owner, _, slot = place.rpartition(".")
        for name, module in _modules(stock):
            is_its_expert = name.startswith(f"{owner}.") and name.endswith(slot.replace("start", ".linear"))
            if is_its_expert if isinstance(factory, Fp8GroupedFactory) else name == owner:
                module.forward = partial(_rounded_forward, module.forward, twin(factory.recipe))


class Matmuls:
    """Records a job's 8-bit matmuls, through a resume too."""

    def __init__(self) -> None:
        self.recordings: dict[str, Recording] = {}
        self._peers: list[int] = []

    def follow(self, job: Job) -> None:
        for name, factory in factories_of(job).items():
            self.recordings[name] = record(factory, self.recordings.get(name))
        job.activate()
        self._peers = list(range(dist.get_world_size()))
        if job.config.tp_only_amax_red:
            self._peers = dist.get_process_group_ranks(parallel_state.get_tensor_and_context_parallel_group())

    def judge(self) -> None:
        """Those since the last call. Collective, but raises only on the ranks that are wrong."""
        everyones = from_every_rank({name: seen.amaxes for name, seen in self.recordings.items()})
        for name, recording in self.recordings.items():
            recording.judge(name, [everyones[rank][name] for rank in self._peers if name in everyones[rank]])
            recording.calls.clear()


def _modules(job: Job) -> Iterator[tuple[str, torch.nn.Module]]:
    return ((named.name, named.module) for named in locate.modules(job.models))


def _rounded_forward(forward: Function, recipe: reference.Recipe, *args: object) -> Any:
    def rounded(linear: Any) -> Any:
        # Megatron keeps a mark on the function, and finds it by the function's name.
        return wraps(linear)(partial(_rounded_linear, linear, reference.QuantizedDense(recipe)))

    names = ("linear_with_grad_accumulation_and_async_allreduce", "linear_with_frozen_weight")
    with instead(layers, **{name: rounded(getattr(layers, name)) for name in names}):
        return forward(*args)


def _rounded_linear(
    linear: Callable[..., Tensor], rounding: reference.QuantizedDense, input: Tensor, weight: Tensor, **keywords: object
) -> Tensor:
    def rounded(role: str, x: Tensor) -> Tensor:
        return rounding.rounded(x.cpu().flatten(0, -2), role, -1).view(x.shape).to(x)

    input = _Round.apply(input, partial(rounded, "input"))  # type: ignore[no-untyped-call]
    weight = _Round.apply(weight, partial(rounded, "weight"))  # type: ignore[no-untyped-call]
    # The rounded weight has no main_grad.
    output = linear(input=input, weight=weight, **{**keywords, "gradient_accumulation_fusion": False})
    if output.requires_grad:
        output.register_hook(partial(rounded, "grad"))
    return output


class _Round(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rounded: Callable[[Tensor], Tensor]) -> Tensor:
        return rounded(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None
