"""Records what a layer hands to its 8-bit matmuls, and judges each result on those very operands.

A legal rounding upstream changes some of the codes, so a layer cannot be judged from its inputs. The reference
quantizes what the layer really multiplied instead, which must give the same codes and scales.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from torch import Tensor

import mindspeed_ref.fp8 as reference
from conformance.bounds import Bounded
from conformance.bounds.fp8 import quantized_product
from conformance.compare import assert_within
from mindspeed_npu.fp8 import Recipe
from mindspeed_npu.fp8.factories import Fp8Factory
from mindspeed_npu.matmuls import remembered

Amaxes = Mapping[str, list[float]]

_ROLES = {"forward": ("input", "weight"), "dgrad": ("grad", "weight"), "wgrad": ("input", "grad")}


@dataclass
class Matmul:
    """On the host. `earlier` is what `main_grad` held, where the result was added to it."""

    operands: tuple[Tensor, Tensor]
    result: Tensor
    bias: Tensor | None = None
    earlier: Tensor | None = None


@dataclass
class Call:
    counts: Tensor | None
    matmuls: dict[str, Matmul] = field(default_factory=dict)
    # For each role: how many training calls had met it before this one, and its own amax.
    met: dict[str, tuple[int, float]] = field(default_factory=dict)


@dataclass
class Recording:
    """All that one factory did. It can be sent between ranks."""

    recipe: reference.Recipe
    quantizes_wgrad: bool
    calls: list[Call] = field(default_factory=list)
    amaxes: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))

    def judge(self, name: str, peers: Sequence[Amaxes] = ()) -> None:
        """`peers` are the amaxes of all ranks that must share their delayed scales with this one."""
        for number, call in enumerate(self.calls, 1):
            scales = {
                role: reference.delayed_scale(self.recipe, role, _shared(role, peers or [self.amaxes])[:before], own)
                for role, (before, own) in call.met.items()
                if self.recipe.recipe == "delayed" and (call.counts is None or role != "weight")
            }
            for kind, matmul in call.matmuls.items():
                _judge(f"{name}, call {number}: {kind}", kind, matmul, self.recipe, call.counts, scales)


def twin(recipe: Recipe) -> reference.Recipe:
    return reference.Recipe(**asdict(recipe))


def record(factory: Fp8Factory, earlier: Recording | None = None) -> Recording:
    """Returns a `Recording` that grows with each call of `factory`. It goes on from that of an `earlier` factory."""
    recording = earlier or Recording(twin(factory.recipe), quantizes_wgrad=factory._start_wgrad is None)

    def watch(module: Any, arguments: tuple[Tensor, ...], matmuls: Any) -> _Watched:
        # A rerun has the scales of its first run, and adds nothing to the history.
        recording.calls.append(Call(_copy(arguments[0]) if arguments else None, met=remembered(dict)))
        return _Watched(matmuls, recording, module.training)

    factory.register_forward_hook(watch)
    return recording


class _Watched:
    def __init__(self, matmuls: Any, recording: Recording, training: bool) -> None:
        self.quantized = matmuls.quantized
        self._matmuls, self._recording, self._call, self._training = matmuls, recording, recording.calls[-1], training

    def forward(self, x: Tensor, weight: Tensor, *bias: Tensor | None) -> Tensor:
        return self._note("forward", x, weight, self._matmuls.forward(x, weight, *bias), *bias)

    def dgrad(self, grad: Tensor, weight: Tensor) -> Tensor:
        return self._note("dgrad", grad, weight, self._matmuls.dgrad(grad, weight))

    def wgrad(self, x: Tensor, grad: Tensor) -> Tensor:
        return self._note("wgrad", x, grad, self._matmuls.wgrad(x, grad))

    def accumulate_wgrad(self, x: Tensor, grad: Tensor, main_grad: Tensor) -> None:
        earlier = _copy(main_grad)
        self._matmuls.accumulate_wgrad(x, grad, main_grad)
        self._note("wgrad", x, grad, main_grad, None, earlier)

    def _note(
        self, kind: str, a: Tensor, b: Tensor, result: Tensor, bias: Tensor | None = None, earlier: Tensor | None = None
    ) -> Tensor:
        if kind == "wgrad" and not self._recording.quantizes_wgrad:
            return result
        matmul = Matmul((_copy(a), _copy(b)), _copy(result), None if bias is None else _copy(bias), earlier)
        self._call.matmuls[kind] = matmul
        for role, operand in zip(_ROLES[kind], matmul.operands, strict=True):
            if role not in self._call.met:
                amaxes, own = self._recording.amaxes[role], operand.abs().max().item() if operand.numel() else 0.0
                self._call.met[role] = len(amaxes), own
                amaxes += [own] if self._training else []
        return result


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)


def _shared(role: str, peers: Sequence[Amaxes]) -> list[float]:
    by_call = zip(*(amaxes[role] for amaxes in peers), strict=True)
    return [max(filter(math.isfinite, (0.0, *by_rank))) for by_rank in by_call]


def _judge(
    name: str, kind: str, matmul: Matmul, recipe: reference.Recipe, counts: Tensor | None, scales: Mapping[str, Tensor]
) -> None:
    a, b = matmul.operands
    formula: object
    rows: int | Tensor
    if counts is None:
        formula, rows = reference.QuantizedDense(recipe, scales), len(a)
    else:
        formula, rows = reference.QuantizedGrouped(recipe, counts, scales), counts[:, None, None]
    bound = quantized_product(getattr(formula, kind), a, b, rows if kind == "wgrad" else a.shape[1])
    dtype = a.dtype if matmul.earlier is None else matmul.earlier.dtype
    if matmul.earlier is not None:
        bound += Bounded.exact(matmul.earlier)
    if matmul.bias is not None:
        bound = bound.rounded(dtype) + Bounded.exact(matmul.bias)
    bound = bound.rounded(dtype)
    assert_within(name, matmul.result, bound.value, bound, dtype)
