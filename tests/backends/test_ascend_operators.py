"""Both sides of every limit in the table of vendor operators. The figures here are the vendor's documented ones.

A limit that is too wide corrupts results on a card, and one that is too narrow silently loses the fast kernel. Only
shapes count, so tensors without memory reach sizes that the emulator cannot.
"""

import sys
from types import SimpleNamespace

import pytest
import torch

from mindspeed_npu.backends import ascend_operators
from mindspeed_npu.backends.ascend_operators import OPERATORS, chip_of, objection

CARDS = {"a2": "Ascend910B3", "a3": "Ascend910_9391", "950": "Ascend950PR_9599"}
HALVES = {torch.float16, torch.bfloat16}
FLOATS = HALVES | {torch.float32}
ANY = FLOATS | {torch.float64, torch.uint8}
# A call within the limits of all operators.
USUAL = {"a": (4096, 256), "b": (8, 256, 64), "ranks": 8, "groups": 8, "top_k": 2, "tokens": 4096}
BY_HEAD = {"a": (3, 4, 5, 6), "b": (3, 1, 4, 6), "angle_samples": 1}


def axes(*counts):
    return [{"a": (2,) * count} for count in counts]


def each(name, *values):
    return [{name: value} for value in values]


# What to change in the usual call: the changes that are still taken, and those that are not.
EMPTY = ([], each("a", (0, 256)))
ONE_DTYPE = ([], each("other_dtype", torch.float16))
NORM = (axes(2, 8), axes(1, 9))
ELEMENTWISE = (axes(1, 8), axes(0, 9))
GROUPED = (
    [*each("groups", 1, 1024), *each("a", (1, 1), (2, 65535), (65536, 2), (65535,)), {"b": (2, 65536, 2)}],
    [*each("groups", 1025), *each("a", (0, 2), (2, 65536), (65536,)), *each("b", (8, 0, 2), (2, 2, 65536))],
)
TRANSPOSED = (
    [{"a": (2, 65535), "transposed": True}, {"a": (65536, 2), "transposed": True}],
    [{"a": (2, 65536), "transposed": True}, {"a": (3, 2, 65536), "transposed": True}],
)
HANS = (each("a", (32768,), (32832,), (1024, 32)), each("a", (32704,), (32769,), (32800,)))
COLLECTIVE = (
    [*each("ranks", 2, 4, 8), *each("a", (1, 256), (3, 65534))],
    [*each("ranks", 1, 3, 6, 64), *each("a", (300, 255), (300, 65535))],
)
EXCHANGE = (
    [
        *({"ranks": ranks, "groups": 256 // ranks} for ranks in (8, 16, 32, 64, 128)),
        *each("b", (8, 65535, 2), (8, 2, 65535)),
        *each("a", (1, 1 << 20), (52_428_799, 1)),
        *each("top_k", 2, 8),
    ],
    [
        *({"ranks": ranks, "groups": 1} for ranks in (4, 24, 256)),
        {"groups": 33},
        {"ranks": 16, "groups": 17},
        *each("b", (8, 65536, 2), (8, 2, 65536)),
        *each("a", (0, 256), (1, (1 << 20) - 1), (52_428_800, 1)),
        *each("top_k", 1, 9),
    ],
)
ATTENTION = (
    each("a", (1 << 20, 1, 256, 768)),
    each("a", (1, 1, 257, 6), (1, 1, 1, 769), (1, 1, 1, 5), (0, 1, 1, 6), ((1 << 20) + 1, 1, 1, 6)),
)
MANY_TOKENS = each("a", (1 << 19, 3, 1, 6))
ROTARY = (
    each("a", (2000, 999, 1, 895), (1, 1, 999, 1)),
    each("a", (1, 1, 1, 896), (1, 1000, 1, 1), (1, 1, 1000, 1), (0, 1, 1, 1)),
)
MANY_HEADS = [{"a": (1, 40, 25, 2)}, {"angle_samples": 2}]
ROUTING_MAP = ([{"top_k": 511}, {"tokens": 8_388_607}], [{"top_k": 512}, {"tokens": 16_777_215, "top_k": 1}])
ROUTING = [f"npu_moe_token_{way}_with_routing_map{end}" for way in ("permute", "unpermute") for end in ("", "_grad")]
ALL, OLDER = "a2 a3 950", "a2 a3"
# Operators, then their chips, their dtypes and their other limits.
DOCUMENTED = {
    ("npu_rms_norm", "npu_rms_norm_backward"): (ALL, FLOATS, [NORM]),
    ("npu_swiglu", "npu_swiglu_backward", "npu_apply_adam_w"): (ALL, FLOATS, [EMPTY, ELEMENTWISE]),
    ("npu_fusion_attention",): (ALL, FLOATS, [ONE_DTYPE, ATTENTION, (MANY_TOKENS, [])]),
    ("npu_fusion_attention (packed)",): (ALL, FLOATS, [ONE_DTYPE, ATTENTION, ([], MANY_TOKENS)]),
    ("npu_rotary_mul",): (ALL, FLOATS, [ROTARY, (MANY_HEADS, [])]),
    ("npu_rotary_mul (interleaved)",): (ALL, FLOATS, [ROTARY, (each("a", (1, 37, 27, 2)), MANY_HEADS)]),
    ("npu_grouped_matmul",): (ALL, FLOATS, [ONE_DTYPE, GROUPED, TRANSPOSED]),
    ("npu_grouped_matmul_add_",): (ALL, HALVES, [ONE_DTYPE, GROUPED]),
    tuple(ROUTING): (OLDER, FLOATS, [ROUTING_MAP]),
    ("npu_hans_encode", "npu_hans_decode"): (OLDER, FLOATS, [HANS]),
    ("empty_with_swapped_memory",): (OLDER, ANY, []),
    ("npu_all_gather_base_mm", "npu_mm_reduce_scatter_base"): (ALL, HALVES, [EMPTY, ONE_DTYPE, COLLECTIVE]),
    ("npu_alltoallv_gmm", "npu_gmm_alltoallv"): ("a3", HALVES, [ONE_DTYPE, EXCHANGE]),
    ("npu_quantize", "npu_dynamic_quant", "npu_dynamic_block_quant"): ("950", HALVES, [EMPTY]),
    ("npu_dynamic_mx_quant", "npu_grouped_dynamic_mx_quant"): ("950", HALVES, [EMPTY]),
    ("npu_quant_matmul", "npu_add_quant_matmul_"): ("950", ANY, [EMPTY]),
    ("npu_add_quant_gmm_", "npu_grouped_matmul (8-bit)"): ("950", ANY, [GROUPED]),
}
ROWS = {name: row for names, row in DOCUMENTED.items() for name in names}


@pytest.fixture
def on_card(monkeypatch):
    """Stands in for torch_npu, on a card of the given name."""

    def install(card, lacking=None):
        operators = {name.split()[0]: None for name in OPERATORS if name.split()[0] != lacking}
        npu = SimpleNamespace(get_device_name=lambda device: {"meta": card}[device.type])
        monkeypatch.setitem(sys.modules, "torch_npu", SimpleNamespace(npu=npu, **operators))

    monkeypatch.setattr(ascend_operators, "chip_of", chip_of.__wrapped__)
    return install


def ask(name, dtype=torch.bfloat16, other_dtype=None, transposed=False, **changes):
    sizes = USUAL | (BY_HEAD if "attention" in name or "rotary" in name else {}) | changes
    a = torch.empty(sizes.pop("a"), dtype=dtype, device="meta")
    b = torch.empty(sizes.pop("b"), dtype=other_dtype or dtype, device="meta")
    return objection(name, a.mT if transposed else a, b, **sizes)


@pytest.mark.parametrize("name", OPERATORS)
def test_an_operator_takes_what_is_documented_and_nothing_else(on_card, name):
    chips, dtypes, limits = ROWS[name]
    for chip, card in CARDS.items():
        on_card(card)
        if chip not in chips.split():
            assert chip in ask(name)
            continue
        assert {dtype for dtype in ANY if ask(name, dtype) is None} == dtypes
        for taken, refused in limits:
            assert [changes for changes in taken if ask(name, **changes) is not None] == []
            assert [changes for changes in refused if name not in (ask(name, **changes) or "")] == []
        on_card(card, lacking=name.split()[0])
        assert "lacks" in ask(name)


@pytest.mark.parametrize("ranks", [16, 32])
def test_only_the_later_chips_fuse_a_collective_over_more_than_8_ranks(on_card, ranks):
    for chip, card in CARDS.items():
        on_card(card)
        assert (ask("npu_all_gather_base_mm", ranks=ranks) is None) == (chip != "a2")


def test_a_refused_dtype_is_named(on_card):
    on_card(CARDS["a2"])
    assert "float64" in ask("npu_swiglu", other_dtype=torch.float64)


@pytest.mark.parametrize(
    ("card", "chip"), [*((card, chip) for chip, card in CARDS.items()), ("Ascend910_9589", "950"), 2 * ("Ascend310P3",)]
)
def test_a_card_is_known_by_the_start_of_its_name(on_card, card, chip):
    on_card(card)
    assert chip_of.__wrapped__(torch.device("meta")) == chip
