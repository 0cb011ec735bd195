"""One update of bf16 weights with fp32 masters, from fp32 gradients."""

import torch
from torch import Tensor

from benchmarks.bench import Bench, Work, assert_agrees, times_as_fast
from benchmarks.results import OURS
from mindspeed_npu import MasterAdamW

PEER = "fused AdamW + copy"
# An update of 1e-3 is added to a master near 0.02 in fp32, and so keeps about five digits.
UPDATES_AGREE = 1e-4
_ROUNDS = 31


def measure(bench: Bench) -> None:
    exponent = exponent_of_size(bench)
    param, optimizer = ours(bench, 2**exponent)
    weight, start = param.detach().clone(), param.detach().float()
    master = start.clone()
    master.grad = vars(param)["main_grad"].clone()
    theirs = torch.optim.AdamW([master], fused=True)

    def step_and_copy() -> None:
        theirs.step()
        weight.copy_(master)

    works = {OURS: Work(optimizer.step), PEER: Work(step_and_copy)}
    for work in 2 * list(works.values()):
        work.run()
    assert_agrees("the update", optimizer.master(param) - start, master - start, UPDATES_AGREE)
    assert_agrees("the weight", param, weight, torch.finfo(weight.dtype).eps / 8)
    bench.record(f"2^{exponent} parameters", bench.race(works, _ROUNDS), [PEER], times_as_fast(1.2))


def exponent_of_size(bench: Bench) -> int:
    return 14 if bench.tiny else 25


def ours(bench: Bench, count: int) -> tuple[Tensor, MasterAdamW]:
    param = torch.nn.Parameter(bench.random(count, scale=0.02))
    vars(param)["main_grad"] = bench.random(count, scale=0.01, dtype=torch.float32)
    return param, MasterAdamW([param])
