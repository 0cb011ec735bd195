"""The codec and `compress_activations` in every way of use."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch

from conformance.compare import assert_identical
from conformance.contract import contract
from conformance.contracts.compression.networks import LAYERS
from conformance.contracts.compression.samples import Sample
from conformance.strategies import FLOAT_DTYPES, Fill
from conformance.uses.calls import Call
from conformance.uses.playing import play
from conformance.uses.round_trips import RoundTrip, play_round_trips
from conformance.uses.sessions import search_sessions

CODEC = {
    "shape": [(64, 65), (65, 64), (4160,), (7,), (), (32768,)],
    "dtype": FLOAT_DTYPES,
    "kind": ["normal", "normal", "noise", "constant", "widened"],
    "layout": ["contiguous"] * 3 + ["transposed", "offset", "broadcast"],
}
BLOCKS = {
    "first": ["linear", "gelu", "saves_one_tensor_twice", "widened_norm", "transposed", "in_place"],
    "second": ["gelu", "two_views", "saves_its_output", "dropout", "mask", "broadcast", "checkpoint", "frozen"],
    "rows": [512, 512, 37],
    "dtype": FLOAT_DTYPES,
    "layout": ["contiguous"] * 3 + ["transposed", "offset"],
    # How many contexts the call opens, one inside the other or one after the other.
    "contexts": ["one", "one", "nested", "successive"],
}


@contract("compression", "compress", "decompress", portable=True)
def test_any_use_of_the_codec(subject):
    def make(seed, **options):
        return Sample(seed=seed, **options).make()

    trip = RoundTrip(make, lambda tensor: (subject.impl.compress(tensor),), subject.impl.decompress)
    search_sessions(subject, partial(play_round_trips, subject, trip, CODEC), CODEC, ["tensor"], examples=60)


def block_call(subject, seed, first, second, rows, dtype, layout, contexts):
    def head(x, weight):
        return LAYERS[first](x, weight)

    def tail(x, weight):
        return torch.nn.functional.linear(LAYERS[second](x, weight), weight)

    def compressed(x, weight):
        inner = subject.impl.compress_activations
        with subject.impl.compress_activations():
            x = head(x, weight)
            if contexts == "one":
                return tail(x, weight)
            if contexts == "nested":
                with inner():
                    return tail(x, weight)
        with inner():
            return tail(x, weight)

    fill, width = Fill(seed, layout=layout), 64
    return Call(
        compressed,
        {"x": fill.make([rows, width], dtype), "weight": fill.make([width, width], dtype, salt=1, gain=width**-0.5)},
        fill.make([rows, width], dtype, salt=2),
        weights=("weight",),
        narrowed=("x", "weight"),
        random=second == "dropout",
        plain=lambda x, weight: tail(head(x, weight), weight),
    )


@contract("compression", "compress_activations")
def test_any_use_of_compressed_activations_gives_stocks_bits(subject):
    search_sessions(subject, partial(play, subject, block_call, BLOCKS), BLOCKS, ("x", "weight"), examples=36)


@contract("compression", "compress_activations")
@pytest.mark.parametrize("refill", [lambda batch: batch, lambda batch: batch.data], ids=["versioned", "unversioned"])
def test_one_block_may_span_a_loop_that_refills_its_batch(subject, refill):
    def train(block):
        weight = subject.place(Fill(0).make([64, 64], torch.float32)).requires_grad_()
        batch = weight.new_empty(512, 64)
        with block():
            for seed in (1, 2, 3):
                refill(batch).copy_(Fill(seed).make([512, 64], torch.float32))
                (batch @ weight).square().sum().backward()
        return weight.grad

    assert_identical("gradient", train(subject.impl.compress_activations), train(nullcontext))
