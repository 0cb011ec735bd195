"""`--use-flash-attn` against Megatron's own core attention. Like a contract, each test runs on any device."""

from dataclasses import dataclass, field, replace
from itertools import accumulate

import pytest
import torch
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel.random import get_cuda_rng_tracker, model_parallel_cuda_manual_seed
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.enums import AttnMaskType

from conformance.compare import allowed_training_error, assert_identical, assert_share, rms
from conformance.training import Layout, Model, Run, enable, transformer_config, use_layout
from mindspeed_npu.backends import kernel_usage
from mindspeed_npu.megatron.attention import flash as attention
from mindspeed_npu.megatron.attention import masks

HEADS, WIDTH, SAMPLES = 4, 16, 2


def future(length):
    return torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)


def documents(length):
    """As under --reset-attention-mask: the second sample holds two documents."""
    mask = future(length).repeat(SAMPLES, 1, 1, 1)
    mask[1, :, length // 3 :, : length // 3] = True
    return mask


def padding(length):
    return (torch.arange(length) >= torch.tensor([[length], [length // 2]]))[:, None, None]


@dataclass(frozen=True)
class Case:
    config: dict = field(default_factory=dict)
    mask: object = None
    kind: str = "causal"
    queries: int = 40
    keys: int = 40
    scale: float | None = None
    width: int = WIDTH
    dropout: float = 0.0


def build(subject, case, dtype=torch.bfloat16, *, flash, layout=Layout(), stock=DotProductAttention):  # noqa: B008
    enable(subject)
    use_layout(layout)
    model_parallel_cuda_manual_seed(0)
    model = Model(hidden=HEADS * case.width, heads=HEADS, dtype=dtype, dropout=case.dropout, config=case.config)
    config = transformer_config(Run(layout, model))
    module = stock(config, 3, AttnMaskType[case.kind], "self", softmax_scale=case.scale)
    if flash:
        attention.adapt(module)
    return module


def operands(subject, case, module, dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(0)
    heads, groups = module.num_attention_heads_per_partition, module.num_query_groups_per_partition
    shapes = [(case.queries, heads), (case.keys, groups), (case.keys, groups)]
    values = [torch.randn(rows, SAMPLES, n, case.width, generator=generator).bfloat16() for rows, n in shapes]
    return [subject.place(each.to(dtype)).requires_grad_() for each in values]


def results(call, inputs):
    output = call(*inputs)
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(output)
    return [each.detach().cpu().float() for each in (output, *torch.autograd.grad(output, inputs, weights))]


def judge(ours, stock, exact):
    """The rule for a training step's gradients."""
    for name, actual, peer, truth in zip(("output", "query", "key", "value"), ours, stock, exact, strict=True):
        assert actual.shape == truth.shape
        allowed = allowed_training_error(peer, truth, torch.bfloat16)
        assert_share(f"{name}: RMS error against stock in fp32", rms(actual - truth), allowed)


def against_stock(subject, case):
    mask = case.mask and subject.place(case.mask(case.keys))

    def run(dtype, flash):
        module = build(subject, case, dtype, flash=flash)
        return results(lambda *inputs: module(*inputs, mask), operands(subject, case, module, dtype))

    before = kernel_usage()
    judge(run(torch.bfloat16, True), run(torch.bfloat16, False), run(torch.float32, False))
    return [use.backend for use in kernel_usage() - before]


GROUPED = {"num_query_groups": 2}
CASES = {
    "causal": Case(),
    "grouped": Case(GROUPED, future),
    "one-group": Case({"num_query_groups": 1}, queries=257, keys=257),
    "scale": Case(scale=0.7),
    "layer-scaling": Case({"apply_query_key_layer_scaling": True, "attention_softmax_in_fp32": True}),
    "documents": Case(GROUPED, documents),
    "padding": Case(mask=padding, kind="padding"),
    "causal-by-mask": Case(mask=future, kind="padding"),
    "no-mask": Case(kind="no_mask"),
    "cross": Case(mask=padding, kind="padding", queries=7),
    "cached-keys": Case(queries=1),
    "wide-heads": Case(GROUPED, width=520, queries=8, keys=8),
}
WINDOWS = {"behind": Case({"window_size": (5, 0)}, future), "around": Case({"window_size": (3, 2)}, queries=9)}
needs_windows = pytest.mark.skipif(
    "is_layer_window_attention" not in DotProductAttention.__init__.__globals__, reason="this Megatron refuses windows"
)
EVERY_CASE = [
    *(pytest.param(case, id=name) for name, case in CASES.items()),
    *(pytest.param(case, id=f"window-{name}", marks=needs_windows) for name, case in WINDOWS.items()),
]


@pytest.mark.ranks(1)
@pytest.mark.parametrize("case", EVERY_CASE)
def test_it_computes_what_stock_does(subject, ranks, case):
    is_the_vendors = subject.device.type == "npu" and case.width <= 512
    assert ranks.run(against_stock, case) == [["ascend" if is_the_vendors else "portable"]]


@pytest.mark.ranks(1)
def test_on_the_cpu_it_drops_what_stock_drops(subject, ranks):
    if subject.device.type != "cpu":
        pytest.skip("a fused kernel draws its own mask")
    ranks.run(against_stock, Case(GROUPED, dropout=0.3))


def saved_bytes(subject, case, flash):
    module, storages = build(subject, case, flash=flash), {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    inputs, mask = operands(subject, case, module), case.mask and subject.place(case.mask(case.keys))
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        module(*inputs, mask)
    return sum(storage.nbytes() for storage in storages.values())


def square_terms(subject, case):
    """The bytes kept for each pair of a query and a key, with and without the flag, from three lengths."""
    terms = []
    for flash in (True, False):
        a, b, c = (saved_bytes(subject, replace(case, queries=n, keys=n), flash) for n in (64, 128, 192))
        terms.append((a - 2 * b + c) / (2 * 64**2))
    return terms


@pytest.mark.ranks(1)
@pytest.mark.parametrize(
    "case", [Case(), Case(GROUPED, future), Case(GROUPED, dropout=0.1), Case(width=520), Case(mask=documents)]
)
def test_it_keeps_no_scores(ranks, case):
    ((ours, stock),) = ranks.run(square_terms, case)
    assert stock >= 2 * SAMPLES * HEADS
    # A mask of the script's own is kept, once for all heads.
    assert ours <= 2 * SAMPLES if case.mask is documents else ours == 0


def drop_out(subject, layout):
    case = Case(dropout=0.25, kind="no_mask", queries=64, keys=WIDTH)
    module = build(subject, case, flash=True, layout=layout)
    query, key, _ = (torch.zeros_like(each) for each in operands(subject, case, module))
    # Equal scores and one-hot values: the output is the mask itself.
    value = subject.place(torch.eye(WIDTH).bfloat16()[:, None, None].expand(key.shape).contiguous()).requires_grad_()
    shared_state, tracked_states = torch.cuda.get_rng_state(), get_cuda_rng_tracker().get_states()
    output = module(query, key, value, None)
    second = module(query, key, value, None)
    kept = output.detach().cpu() != 0
    (gradient,) = torch.autograd.grad(output.sum(), value)
    # Backward drops the same scores.
    drawn = gradient[..., 0].cpu().float() * WIDTH * (1 - case.dropout)
    assert torch.equal(drawn.round().long(), kept.unflatten(2, (-1, WIDTH)).sum(0).permute(2, 0, 1))
    assert 0.7 < kept.float().mean() < 0.8
    assert not torch.equal(second, output)
    assert torch.equal(torch.cuda.get_rng_state(), shared_state)
    get_cuda_rng_tracker().set_states(tracked_states)
    assert_identical("the output from the same state", module(query, key, value, None), output)
    assert module.eval()(query, key, value, None).all()
    return kept


@pytest.mark.ranks(2)
def test_dropout_draws_from_the_tensor_parallel_generator(ranks):
    first, second = ranks.run(drop_out, Layout(tp=2, sequence_parallel=False))
    assert not torch.equal(first, second)


def packing(subject, lengths, **changes):
    ends = subject.place(torch.tensor([0, *accumulate(lengths)], dtype=torch.int32))
    return PackedSeqParams(**{"qkv_format": "thd", "cu_seqlens_q": ends, "cu_seqlens_kv": ends, **changes})


def pack(subject):
    case, lengths = Case(GROUPED), [17, 0, 1, 22]
    padded = packing(subject, lengths).cu_seqlens_q
    parameters = packing(subject, [15, 0, 1, 20], cu_seqlens_q_padded=padded, cu_seqlens_kv_padded=padded)

    def run(dtype, flash):
        module = build(subject, case, dtype, flash=flash)

        def apart(*inputs):
            pieces = zip(*(each[:, :1].contiguous().split(lengths) for each in inputs), strict=True)
            return torch.cat([module(*piece, None) for piece in pieces if len(piece[0])])

        def packed(*inputs):
            return module(*(each[:, 0] for each in inputs), None, packed_seq_params=parameters)

        return results(packed if flash else apart, operands(subject, case, module, dtype))

    judge(run(torch.bfloat16, True), run(torch.bfloat16, False), run(torch.float32, False))


@pytest.mark.ranks(1)
def test_packed_sequences_are_attended_apart(ranks):
    ranks.run(pack)


def reuse_a_mask(subject):
    layers, mask = [torch.nn.Identity(), torch.nn.Identity()], subject.place(future(8))

    def one_pass():
        return [masks.is_plainly_causal(mask.detach(), 8, layer) for layer in layers]

    assert one_pass() == [True, True]
    # As a broadcast does, this leaves the version as it is.
    mask.data[..., 5, 2] = True
    assert one_pass() == [False, False]
    mask.data[..., 5, 2] = False
    assert masks.is_plainly_causal(mask, 8, layers[0])
    # The next layer does not wait for the device again, unless the mask is known to have changed.
    mask.data[..., 5, 2] = True
    assert masks.is_plainly_causal(mask, 8, layers[1])
    mask[..., 5, 2] = True
    assert not masks.is_plainly_causal(mask, 8, torch.nn.Identity())


@pytest.mark.ranks(1)
def test_a_mask_is_read_once_in_each_pass(ranks):
    ranks.run(reuse_a_mask)


def be_refused(subject):
    case = Case()
    module = build(subject, case, flash=True)
    query, key, value = operands(subject, case, module)
    flat = [each[:, 0] for each in (query, key, value)]
    whole, own_mask = packing(subject, [40]), subject.place(documents(40))
    calls = {
        "attention_bias": lambda: module(query, key, value, None, attention_bias=query),
        "attention_mask of bool": lambda: module(query, key, value, own_mask.float()),
        "attention_mask for 3 queries": lambda: module(query[:3], key, value, None),
        "format thd": lambda: module(*flat, None, packed_seq_params=replace(whole, qkv_format="sbhd")),
        "plain causal mask, or none": lambda: module(*flat, own_mask, packed_seq_params=whole),
        "from 0 to 40": lambda: module(*flat, None, packed_seq_params=packing(subject, [39])),
        "rise": lambda: module(*flat, None, packed_seq_params=packing(subject, [41, -1])),
        "equal cu_seqlens": lambda: module(
            *flat, None, packed_seq_params=packing(subject, [20, 20], cu_seqlens_kv=whole.cu_seqlens_q)
        ),
    }
    for cause, call in calls.items():
        with pytest.raises(ValueError, match=f"--use-flash-attn.*{cause}"):
            call()
    module.scale_mask_softmax.window_size = (3, 0)
    with pytest.raises(ValueError, match="--window-size"):
        module(query, key, value, own_mask)


@pytest.mark.ranks(1)
def test_what_it_cannot_honour_is_refused(ranks):
    ranks.run(be_refused)


def subclass(subject):
    class Doubling(DotProductAttention):
        def forward(self, *args):
            return 2 * super().forward(*args)

    plain, doubling = (build(subject, Case(), flash=True, stock=stock) for stock in (DotProductAttention, Doubling))
    inputs = operands(subject, Case(), plain)
    assert_identical("output", doubling(*inputs, None), 2 * plain(*inputs, None))


@pytest.mark.ranks(1)
def test_a_scripts_subclass_keeps_its_forward(ranks):
    ranks.run(subclass)
