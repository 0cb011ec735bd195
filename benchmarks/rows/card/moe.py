"""The MoE block of Qwen3-30B-A3B, from unsorted tokens and their routing to the combined result.

Shapes: T tokens, each with K of the E experts; H hidden width, F inner width.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.bench import Bench, Target, Work, assert_agrees, once, only, times_as_fast
from benchmarks.memory import held_by
from benchmarks.results import OURS, SAVED
from mindspeed_npu import moe_block

EAGER, COMPILED, DENSE = "grouped_mm, eager glue", "grouped_mm, compiled glue", "dense matmuls of as many FLOPs"
# T, K, E, H, F
_FULL, _TINY = (4096, 8, 128, 2048, 768), (32, 2, 4, 32, 16)
# Each side rounds to bf16 some ten times, in its own places.
_RESULTS_AGREE = 0.03
_ROUNDS, _BURST = 15, 5

Glue = Callable[[Tensor, Tensor], Tensor]


def measure(bench: Bench) -> None:
    count, top_k, experts, hidden, inner = shape = _TINY if bench.tiny else _FULL
    tokens, grad = bench.random(count, hidden), bench.random(count, hidden)
    w1 = bench.random(experts, hidden, 2 * inner, scale=hidden**-0.5)
    w2 = bench.random(experts, inner, hidden, scale=inner**-0.5)
    scores, routing = torch.randn(count, experts).topk(top_k)
    routing, probs = routing.to(bench.device), scores.softmax(1).bfloat16().to(bench.device)
    leaves = [tensor.requires_grad_() for tensor in (tokens, w1, w2, probs)]

    glue: list[Glue] = [_permute, _activate, _combine]
    blocks: dict[str, Callable[..., Tensor]] = {OURS: moe_block, EAGER: partial(_with_glue, glue)}
    if bench.device.type != "npu":
        # Tiny rows only show that the glue can be traced.
        backend = "eager" if bench.tiny else "inductor"
        compiled = [torch.compile(part, fullgraph=True, dynamic=False, backend=backend) for part in glue]
        blocks[COMPILED] = partial(_with_glue, compiled)
    if not _has_grouped_mm(bench.device):
        bench.note("This torch has no F.grouped_mm for the device, so a loop over the experts stands in for it.")

    def forward(name: str) -> Tensor:
        return blocks[name](tokens, w1, w2, routing, probs)

    def both_ways(name: str) -> Sequence[Tensor]:
        output = forward(name)
        return output, *torch.autograd.grad(output, leaves, grad)

    names = ("the output", "the tokens' gradient", "w1's", "w2's", "that of the probabilities")
    for peer in list(blocks)[1:]:
        for what, theirs, ours in zip(names, both_ways(peer), both_ways(OURS), strict=True):
            assert_agrees(f"{peer}: {what}", theirs, ours, _RESULTS_AGREE)
    works = {name: Work(partial(both_ways, name)) for name in blocks} | {DENSE: _dense(bench, count * top_k, w1, w2)}
    readings = bench.race(works, _ROUNDS, burst=_BURST)
    bench.record(f"{shape}", only(readings, OURS, EAGER, DENSE), [EAGER], times_as_fast(1.3))
    if COMPILED in blocks:
        bench.record("The same beside compiled glue", only(readings, OURS, COMPILED), [COMPILED], times_as_fast(1.0))
    saved = {name: held_by(partial(forward, name), bench.device) for name in blocks}
    bench.record(f"{shape}", once(SAVED, saved), [EAGER], Target(0.5))
    bench.note("The case is (tokens, top-k, experts, H, F), forward and backward.")
    bench.note_rate("The dense matmuls do", readings, DENSE, 18 * count * top_k * hidden * inner / 1e12, "TFLOP/s")


def _with_glue(glue: Sequence[Glue], tokens: Tensor, w1: Tensor, w2: Tensor, routing: Tensor, probs: Tensor) -> Tensor:
    """As Megatron does it, the probabilities weigh the activation, so that no expert's output is saved."""
    permute, activate, combine = glue
    chosen, order = routing.flatten().sort()
    ends = torch.searchsorted(chosen, torch.arange(len(w1), device=chosen.device), right=True, out_int32=True)
    rows = permute(tokens, order // routing.shape[1])
    inner = activate(_grouped_mm(rows, w1, ends), probs.flatten().index_select(0, order))
    return combine(_grouped_mm(inner, w2, ends), order.argsort().view(routing.shape))


def _permute(tokens: Tensor, sources: Tensor) -> Tensor:
    return tokens.index_select(0, sources)


def _activate(hidden: Tensor, probs: Tensor) -> Tensor:
    gate, up = hidden.chunk(2, dim=1)
    return functional.silu(gate) * up * probs[:, None]


def _combine(outputs: Tensor, places: Tensor) -> Tensor:
    return outputs.index_select(0, places.flatten()).view(*places.shape, -1).sum(1)


def _has_grouped_mm(device: torch.device) -> bool:
    return hasattr(functional, "grouped_mm") and device.type != "npu"


def _grouped_mm(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    if _has_grouped_mm(rows.device):
        return functional.grouped_mm(rows, weights, offs=ends)
    groups = rows.tensor_split(ends[:-1].tolist())
    return torch.cat([group @ weight for group, weight in zip(groups, weights.unbind(), strict=True)])


def _dense(bench: Bench, rows: int, w1: Tensor, w2: Tensor) -> Work:
    """The ceiling: all rows through one expert, with both gradients of each matmul."""
    operands = [(bench.random(rows, w.shape[1]), w.detach()[0], bench.random(rows, w.shape[2])) for w in (w1, w2)]
    return Work(lambda: [(x @ weight, grad @ weight.T, x.T @ grad) for x, weight, grad in operands])
