"""SwiGLU experts in bf16. Shapes: E experts, T tokens, H hidden width, F inner width."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.bench import SPEEDUP, Bench, Work, assert_agrees, times_as_fast
from benchmarks.results import OURS
from mindspeed_npu import grouped_mlp

# Returns the output, and the gradients of the tokens and of the weights.
Pass = Callable[[], Sequence[Tensor]]


class Shape(NamedTuple):
    experts: int
    tokens: int
    hidden: int
    inner: int


SPEEDUPS = {Shape(8, 2048, 512, 1024): 1.0, Shape(64, 2048, 512, 256): 1.2, Shape(128, 1024, 256, 128): 2.0}
TINY = {Shape(4, 64, 32, 16): 1.0}
ROUTINGS = ("equal", "uniform", "skewed")
# Each side rounds to bf16 some five times, in its own places.
_RESULTS_AGREE = 0.02
_ROUNDS = 15


@dataclass(frozen=True)
class Case:
    tokens: Tensor
    w1: Tensor
    w2: Tensor
    counts: Tensor
    grad: Tensor


def measure(bench: Bench) -> None:
    for shape, speedup in (TINY if bench.tiny else SPEEDUPS).items():
        for routing in ROUTINGS:
            case = case_of(bench, shape, routing)
            passes = {OURS: ours(case), "loop": _loop(case, False), "loop of linears": _loop(case, True)}
            passes |= _grouped_mm_where_it_runs(bench, case)
            expected = passes[OURS]()
            for peer in (peers := list(passes)[1:]):
                results = _stacked(passes[peer](), shape)
                for what, *pair in zip(("output", "tokens' gradient", "w1's", "w2's"), results, expected, strict=True):
                    assert_agrees(f"{peer}: the {what}", pair[0], pair[1], _RESULTS_AGREE)
            del expected, results, pair
            readings = bench.race({name: Work(run) for name, run in passes.items()}, _ROUNDS)
            target = SPEEDUP if routing == "skewed" else times_as_fast(speedup)
            bench.record(f"{tuple(shape)}, {routing}", readings, peers, target)
    bench.note("Cases are (experts, tokens, H, F) and the routing. The baseline is the fastest of the peers.")


def case_of(bench: Bench, shape: Shape, routing: str) -> Case:
    experts, tokens, hidden, inner = shape
    if routing == "equal":
        counts = torch.full((experts,), tokens // experts)
    else:
        # Skew follows Zipf's law, with the favourites anywhere among the experts.
        odds = torch.ones(experts) if routing == "uniform" else 1 / (1 + torch.randperm(experts))
        counts = torch.multinomial(odds, tokens, replacement=True).bincount(minlength=experts)
    return Case(
        bench.random(tokens, hidden).requires_grad_(),
        bench.random(experts, hidden, 2 * inner, scale=hidden**-0.5).requires_grad_(),
        bench.random(experts, inner, hidden, scale=inner**-0.5).requires_grad_(),
        counts,
        bench.random(tokens, hidden),
    )


def ours(case: Case) -> Pass:
    return lambda: _with_gradients(grouped_mlp(case.tokens, case.w1, case.w2, case.counts), case, case.w1, case.w2)


def _loop(case: Case, as_linears: bool) -> Pass:
    """Each expert has weights of its own, so no gradient is stacked. `as_linears` stores them as nn.Linear does."""

    def own(weight: Tensor) -> Tensor:
        return (weight.detach().T.contiguous().T if as_linears else weight.detach().clone()).requires_grad_()

    firsts, seconds, counts = [own(w) for w in case.w1], [own(w) for w in case.w2], case.counts.tolist()

    def run() -> Sequence[Tensor]:
        groups = zip(case.tokens.split(counts), firsts, seconds, strict=True)
        return _with_gradients(torch.cat([_swiglu(rows @ w1) @ w2 for rows, w1, w2 in groups]), case, *firsts, *seconds)

    return run


def _grouped_mm_where_it_runs(bench: Bench, case: Case) -> dict[str, Pass]:
    if not hasattr(functional, "grouped_mm") or bench.device.type == "npu":
        bench.note("This torch has no F.grouped_mm for the device, so the peers are the loops alone.")
        return {}
    ends = case.counts.cumsum(0).to(bench.device, torch.int32)

    def run() -> Sequence[Tensor]:
        inner = _swiglu(functional.grouped_mm(case.tokens, case.w1, offs=ends))
        return _with_gradients(functional.grouped_mm(inner, case.w2, offs=ends), case, case.w1, case.w2)

    return {"F.grouped_mm": run}


def _swiglu(hidden: Tensor) -> Tensor:
    gate, up = hidden.chunk(2, dim=1)
    return functional.silu(gate) * up


def _with_gradients(output: Tensor, case: Case, *weights: Tensor) -> Sequence[Tensor]:
    return output, *torch.autograd.grad(output, (case.tokens, *weights), case.grad)


def _stacked(results: Sequence[Tensor], shape: Shape) -> Sequence[Tensor]:
    output, token_grads, *grads = results
    if grads[0].dim() == 3:
        return results
    return output, token_grads, torch.stack(grads[: shape.experts]), torch.stack(grads[shape.experts :])
