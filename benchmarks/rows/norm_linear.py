"""A norm and the linear layer after it, in bf16, against the linear layer alone."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.bench import Bench, Target, Work, assert_agrees
from benchmarks.results import OURS
from mindspeed_npu import norm_linear

BARE, EAGER, COMPILED = "bare F.linear", "norm + linear", "compiled"
_EPS = 1e-5
# Each side rounds to bf16 some three times, in its own places.
_RESULTS_AGREE = 0.02
# torch's LayerNorm on the CPU sums the gradients of its parameters in bf16, which over 4,096 rows loses 7%.
_BF16_SUMS_AGREE = 0.2
_ROUNDS = 25


@dataclass(frozen=True)
class Case:
    x: Tensor
    scale: Tensor
    # None for RMSNorm.
    shift: Tensor | None
    weight: Tensor
    grad: Tensor


def measure(bench: Bench) -> None:
    shape = rows, width, outputs = shape_of(bench)
    for norm in ("RMSNorm", "LayerNorm"):
        works = contenders(bench, case_of(bench, shape, norm))
        bench.record(f"{rows} x {width} to {outputs}, {norm}", bench.race(works, _ROUNDS), [BARE], Target(1.05))


def contenders(bench: Bench, case: Case) -> dict[str, Work]:
    passes = {name: partial(_with_gradients, case, function) for name, function in _functions(bench, case).items()}
    _check(case, passes)
    return {name: Work(run) for name, run in passes.items()} | {BARE: Work(partial(_bare, case))}


def shape_of(bench: Bench) -> tuple[int, int, int]:
    return (64, 32, 96) if bench.tiny else (4096, 1024, 3072)


def case_of(bench: Bench, shape: tuple[int, int, int], norm: str) -> Case:
    rows, width, outputs = shape
    return Case(
        bench.random(rows, width).requires_grad_(),
        (1 + bench.random(width, scale=0.1)).requires_grad_(),
        bench.random(width, scale=0.1).requires_grad_() if norm == "LayerNorm" else None,
        bench.random(outputs, width, scale=width**-0.5).requires_grad_(),
        bench.random(rows, outputs),
    )


def ours(case: Case) -> Sequence[Tensor]:
    return _with_gradients(case, _fused)


def _check(case: Case, passes: Mapping[str, Callable[[], Sequence[Tensor]]]) -> None:
    wide: dict[str, Any] = {
        name: t if t is None else t.detach().float().requires_grad_() for name, t in vars(case).items()
    }
    expected = _with_gradients(Case(**wide), _pair)
    for name, run in passes.items():
        for index, (result, exact) in enumerate(zip(run(), expected, strict=True)):
            within = _BF16_SUMS_AGREE if name == EAGER and exact.dim() == 1 else _RESULTS_AGREE
            assert_agrees(f"{name}: {f'gradient {index}' if index else 'the output'}", result, exact, within)


def _functions(bench: Bench, case: Case) -> dict[str, Callable[..., Tensor]]:
    functions: dict[str, Callable[..., Tensor]] = {OURS: _fused, EAGER: _pair}
    if bench.tiny or bench.subject.emulated:
        return functions
    from torch._dynamo.exc import TorchDynamoException

    compiled = torch.compile(_pair, fullgraph=True, dynamic=False)
    try:
        _with_gradients(case, compiled)
    except TorchDynamoException as error:
        bench.note(f"torch.compile does not work here, so that peer is missing: {str(error).splitlines()[0]}")
        return functions
    return functions | {COMPILED: compiled}


def _fused(x: Tensor, scale: Tensor, shift: Tensor | None, weight: Tensor) -> Tensor:
    return norm_linear(x, scale, shift, weight, norm="rms" if shift is None else "layer", eps=_EPS)


def _pair(x: Tensor, scale: Tensor, shift: Tensor | None, weight: Tensor) -> Tensor:
    if shift is None:
        return functional.linear(functional.rms_norm(x, scale.shape, scale, _EPS), weight)
    return functional.linear(functional.layer_norm(x, scale.shape, scale, shift, _EPS), weight)


def _bare(case: Case) -> Sequence[Tensor]:
    output = functional.linear(case.x, case.weight)
    return output, *torch.autograd.grad(output, (case.x, case.weight), case.grad)


def _with_gradients(case: Case, function: Callable[..., Tensor]) -> Sequence[Tensor]:
    inputs = (case.x, case.scale, case.shift, case.weight)
    output = function(*inputs)
    return output, *torch.autograd.grad(output, [tensor for tensor in inputs if tensor is not None], case.grad)
