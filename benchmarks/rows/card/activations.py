"""Forward and backward through eight layers of Qwen3-1.7B, with and without `compress_activations`."""

from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor

from benchmarks.bench import Bench, Target, Work, assert_agrees, once
from benchmarks.memory import held_by, tensor_memory
from benchmarks.results import OURS, PEAK, SAVED
from benchmarks.rows.card import qwen
from mindspeed_npu import compress_activations

STOCK = "stock"
# Compression changes no bit, but attention's backward adds in any order on CUDA.
_GRADIENTS_AGREE = 0.02
_ROUNDS = 7


def measure(bench: Bench) -> None:
    model, tokens = qwen.model_and_tokens(bench, layers=1 if bench.tiny else 8)
    first = model.get_parameter("layers.0.self_attn.v_proj.weight")
    upstream = bench.random(*tokens.shape, first.shape[1])

    def forward(name: str) -> Tensor:
        with compress_activations() if name == OURS else nullcontext():
            hidden: Tensor = model(tokens).last_hidden_state
        return hidden

    def step(name: str) -> Tensor:
        weights = [first, *(param for param in model.parameters() if param is not first)]
        return torch.autograd.grad(forward(name), weights, upstream)[0]

    # The first step takes the statistics and learns the order of backward.
    for _ in range(2):
        assert_agrees("the first layer's gradient", step(OURS), step(STOCK), _GRADIENTS_AGREE)
    works = {name: Work(partial(step, name)) for name in (OURS, STOCK)}
    case = f"{tokens.numel():,} tokens"
    bench.record(case, bench.race(works, _ROUNDS, warm=True), [STOCK], Target(1.15))
    with tensor_memory(bench.device) as peak_of:
        peaks = {name: peak_of(work.run) for name, work in works.items()}
    saved = {name: held_by(partial(forward, name), bench.device) for name in works}
    bench.record(case, once(SAVED, saved), [STOCK], Target(0.7))
    bench.record(case, once(PEAK, peaks), [STOCK])
