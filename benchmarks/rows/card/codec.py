"""The codec on bf16 activations, against a copy on the device."""

import torch
from torch import Tensor

from benchmarks.bench import Bench, Target, Work, once, times_as_fast
from benchmarks.results import OURS, SIZE
from benchmarks.rows.card import qwen
from benchmarks.rows.codec import COPY, saved_by
from conformance.compare import assert_identical
from mindspeed_npu import compress, decompress

_ROUNDS, _BURST = 15, 8


def measure(bench: Bench) -> None:
    model, tokens = qwen.model_and_tokens(bench, layers=1)
    # The smaller ones are the rotary tables.
    least = tokens.numel() * model.get_parameter("layers.0.self_attn.k_proj.weight").shape[0]
    saved = [t for t in saved_by(model, tokens) if t.dtype == torch.bfloat16 and len(t) >= least]
    values = _sample(saved, 2**15 if bench.tiny else 2**26)
    code = compress(values)
    assert_identical("what ours decoded", decompress(code), values.cpu())

    def encode() -> int:
        # Asking for the sizes makes the codes give up their spare room, which is part of the work.
        return sum(code.device_nbytes for code in [compress(values) for _ in range(_BURST)])

    def decode() -> list[Tensor]:
        return [decompress(code) for _ in range(_BURST)]

    copy = Work(lambda: [values.clone() for _ in range(_BURST)])
    for name, run in (("Encode", encode), ("Decode", decode)):
        case = f"{name} {_BURST} x {values.nbytes / 2**20:g} MiB"
        readings = bench.race({OURS: Work(run), COPY: copy}, _ROUNDS)
        bench.record(case, readings, [COPY], times_as_fast(0.5))
    bench.note_rate("The copy reads and writes", readings, COPY, 2 * _BURST * values.nbytes / 1e9, "GB/s")
    sizes = {OURS: sum(compress(tensor).device_nbytes for tensor in saved), COPY: sum(t.nbytes for t in saved)}
    bench.record(f"{len(saved)} activations, encoded", once(SIZE, sizes), [COPY], Target(0.72))
    bench.note("The values are what a layer of Qwen3-1.7B with random weights saves in bf16.")


def _sample(tensors: list[Tensor], count: int) -> Tensor:
    """`count` values, an equal share from each tensor."""
    share = -(-count // len(tensors))
    return torch.cat([tensor.repeat(-(-share // len(tensor)))[:share] for tensor in tensors])[:count].clone()
