"""One update of the bf16 matrices and gains of sixteen layers of Qwen3-1.7B, from fp32 gradients."""

import torch
from torch import Tensor

from benchmarks.bench import Bench, Target, Work, assert_agrees, only, times_as_fast
from benchmarks.results import OURS
from benchmarks.rows.adamw import PEER, UPDATES_AGREE
from mindspeed_npu import MasterAdamW

COMPRESSED, COPY = "ours, compressed moments", "a copy of as many bytes"
_LAYER = [(2048, 2048), (1024, 2048), (6144, 2048), (2048, 6144), (2048,), (2048,)]
# Of a parameter, the split master and two moments are read and written, and the gradient is read.
_BYTES_MOVED = 2 * (4.125 + 8) + 4
_ROUNDS, _BURST = 15, 3


def measure(bench: Bench) -> None:
    shapes = [tuple(size // 32 for size in shape) for shape in _LAYER] if bench.tiny else 16 * _LAYER
    weights = [bench.random(*shape, scale=0.02) for shape in shapes]
    starts, masters = [weight.clone() for weight in weights], [weight.float() for weight in weights]
    for master in masters:
        master.grad = bench.random(*master.shape, scale=0.01, dtype=torch.float32)
    theirs = torch.optim.AdamW(masters, fused=True)

    def step_and_copy() -> None:
        theirs.step()
        torch._foreach_copy_(weights, masters)

    params = {name: [_parameter(*pair) for pair in zip(starts, masters, strict=True)] for name in (OURS, COMPRESSED)}
    optimizers = {name: MasterAdamW(own, compress_state=name == COMPRESSED) for name, own in params.items()}
    works = {name: Work(optimizer.step) for name, optimizer in optimizers.items()} | {PEER: Work(step_and_copy)}
    for work in 2 * list(works.values()):
        work.run()
    for name, optimizer in optimizers.items():
        for param, start, master in zip(params[name], starts, masters, strict=True):
            assert_agrees(f"{name}: the update", optimizer.master(param) - start, master - start, UPDATES_AGREE)
    del starts

    count = sum(map(torch.numel, weights))
    # In four turns over the same buffers, which are far larger than any cache.
    source, target = (weights[0].new_empty(int(count * _BYTES_MOVED / 16)) for _ in range(2))
    copy = Work(lambda: [target.copy_(source) for _ in range(4)])
    readings = bench.race(works | {COPY: copy}, _ROUNDS, burst=_BURST)
    bench.record(f"{len(shapes)} tensors", only(readings, OURS, PEER, COPY), [PEER], times_as_fast(1.15))
    bench.record("With compressed moments", only(readings, COMPRESSED, PEER), [PEER], Target(1.5), ours=COMPRESSED)
    bench.note(f"{count:,} parameters.")
    bench.note_rate("The copy reads and writes", readings, COPY, 8 * source.nbytes / 1e9, "GB/s")


def _parameter(start: Tensor, master: Tensor) -> Tensor:
    param = torch.nn.Parameter(start.clone())
    vars(param)["main_grad"] = master.grad
    return param
