"""Megatron's core attention, with and without `--use-flash-attn`, against its own formula on a dense mask."""

from dataclasses import dataclass, field, replace
from inspect import unwrap
from itertools import accumulate

import pytest
import torch
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel.random import get_cuda_rng_tracker, model_parallel_cuda_manual_seed
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.enums import AttnMaskType

from conformance.compare import allowed_training_error, assert_identical, assert_share, rms
from conformance.contract import contract
from conformance.contracts.attention.cases import KINDS, PACKED, Call, numbered
from conformance.differentiate import differentiate
from conformance.training import Layout, Model, Run, enable, transformer_config, use_layout
from mindspeed_npu.backends import kernel_usage


@dataclass(frozen=True)
class Case:
    # What the layer must compute.
    call: Call = field(default_factory=Call)
    config: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)
    # What it is given as `attention_mask`: "dense", "future", "padding", "documents" or nothing; or else "thd".
    given: str | None = None
    kind: str = "causal"
    layer: int = 3
    dropout: float = 0.0


def build(subject, case, flash, layout=Layout(), stock=DotProductAttention):  # noqa: B008
    call = case.call
    enable(subject, use_flash_attn=flash, **case.options)
    try:
        use_layout(layout)
        model_parallel_cuda_manual_seed(0)
        model = Model(4, call.heads * call.width, call.heads, dtype=call.dtype, dropout=case.dropout)
        config = transformer_config(Run(layout, replace(model, config={"num_query_groups": call.groups})))
        vars(config).update(case.config)
        widths = {"k_channels": call.width, "v_channels": call.value_width} if call.value_width else {}
        return stock(config, case.layer, AttnMaskType[case.kind], "self", softmax_scale=call.scale, **widths)
    finally:
        enable(subject)


def packing(subject, lengths, **changes):
    ends = subject.place(torch.tensor([0, *accumulate(lengths)], dtype=torch.int32))
    return PackedSeqParams(**{"qkv_format": "thd", "cu_seqlens_q": ends, "cu_seqlens_kv": ends, **changes})


def run(subject, case, flash):
    call, core = case.call, build(subject, case, flash)
    masks = {
        "dense": lambda: subject.place(~replace(call, window=None).visible()[:, :1]),
        "future": lambda: subject.place(torch.ones(1, 1, call.keys, call.keys, dtype=torch.bool).triu(1)),
        "padding": lambda: subject.place(torch.zeros(call.samples, 1, 1, call.keys, dtype=torch.bool)),
        "documents": lambda: numbered(call.starts, call.queries),
    }

    def operator(**inputs):
        if case.given != "thd":
            return core(*inputs.values(), case.given and masks[case.given]())
        padded = packing(subject, [9, 0, 1, 11]).cu_seqlens_q
        lengths = packing(subject, [7, 0, 1, 10], cu_seqlens_q_padded=padded, cu_seqlens_kv_padded=padded)
        return core(*(each[:, 0] for each in inputs.values()), None, packed_seq_params=lengths)[:, None]

    return differentiate(operator, call.inputs(), call.upstream().flatten(2), subject.device)


def run_stock(subject, case, dtype):
    """Megatron's own forward, without our patch. It takes one width only, so the values are padded."""
    call, scaling = case.call, {name: on for name, on in case.config.items() if "window" not in name}
    plain = replace(case, call=replace(call, dtype=dtype, value_width=None), config=scaling, options={})
    core, mask = build(subject, plain, False), subject.place(~call.visible())

    def operator(query, key, value):
        padded = torch.nn.functional.pad(value, (0, call.width - value.shape[3]))
        output = unwrap(DotProductAttention.forward)(core, query, key, padded, mask)
        return output.unflatten(2, (call.heads, -1))[..., : value.shape[3]].flatten(2)

    inputs = {name: tensor.to(dtype) for name, tensor in call.inputs().items()}
    return differentiate(operator, inputs, call.upstream().flatten(2).to(dtype), subject.device)


def against_stock(subject, case):
    stock, exact = (run_stock(subject, case, dtype) for dtype in (torch.bfloat16, torch.float32))
    before = kernel_usage()
    plain, flash = (run(subject, case, flash) for flash in (False, True))
    for name, truth in exact.items():
        allowed = allowed_training_error(stock[name].float(), truth, torch.bfloat16)
        for path, results in (("without", plain), ("with", flash)):
            assert_share(f"{name} {path} flash: RMS error against stock in fp32", rms(results[name] - truth), allowed)
    return {use.backend: count for use, count in (kernel_usage() - before).items()}


THD = Call(samples=1, starts=((9, 10),))
BEHIND = Call(window=(4, 0))
CASES = {
    "causal": Case(),
    "causal-by-mask": Case(given="future", kind="padding"),
    "layer-scaling": Case(config={"apply_query_key_layer_scaling": True, "attention_softmax_in_fp32": True}),
    "no-mask": Case(Call(causal=False), kind="no_mask"),
    "cross": Case(KINDS["both-ways"], given="padding", kind="padding"),
    "cached-keys": Case(Call(1, earlier=20)),
    "own-mask": Case(PACKED, given="dense"),
    "documents": Case(PACKED, given="documents"),
    "thd": Case(THD, given="thd"),
    "latent": Case(KINDS["latent"]),
    "latent-documents": Case(KINDS["packed-latent"], given="documents"),
    "window": Case(BEHIND, {"window_size": (4, 0)}, given="future"),
    "window-around": Case(Call(9, earlier=5, causal=False, window=(3, 2)), {"window_size": (3, 2)}),
    "window-without-end": Case(config={"window_size": (-1, 0)}),
    "window-skipped": Case(config={"window_size": (4, 0), "window_attn_skip_freq": 3}),
    "window-listed": Case(BEHIND, {"window_size": (4, 0), "window_attn_skip_freq": [0, 0, 1, 0]}),
    "window-own-mask": Case(replace(PACKED, window=(4, 0)), {"window_size": (4, 0)}, given="dense"),
    "window-thd": Case(replace(THD, window=(4, 0)), {"window_size": (4, 0)}, given="thd"),
    "sliding": Case(BEHIND, options={"sliding_window": 4}),
    "sliding-documents": Case(replace(PACKED, window=(4, 0)), options={"sliding_window": 4}, given="documents"),
    "interleaved-odd": Case(BEHIND, options={"interleave_sliding_window": 5, "sliding_window": 9}),
    "interleaved-even": Case(options={"interleave_sliding_window": 5}, layer=2),
}


@contract("attention", ranks=1)
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_it_computes_what_stock_does_on_a_dense_mask(subject, ranks, case):
    assert ranks.run(against_stock, case) == [{"ascend" if subject.device.type == "npu" else "portable": 1}]


@contract("attention", ranks=1, devices=["cpu"])
def test_on_the_cpu_it_drops_what_stock_drops(ranks):
    ranks.run(against_stock, Case(dropout=0.3))


def drop_out(subject, layout):
    case = Case(Call(16, width=16, causal=False), kind="no_mask", dropout=0.25)
    core = build(subject, case, True, layout)
    query, key, _ = (subject.place(torch.zeros_like(each)) for each in case.call.inputs().values())
    # Equal scores and one-hot values: the output is the mask itself.
    value = subject.place(torch.eye(16).bfloat16()[:, None, None].expand(key.shape).contiguous())
    shared_state, tracked_states = torch.cuda.get_rng_state(), get_cuda_rng_tracker().get_states()
    output = core(query, key, value, None)
    assert not torch.equal(core(query, key, value, None), output)
    assert torch.equal(torch.cuda.get_rng_state(), shared_state)
    get_cuda_rng_tracker().set_states(tracked_states)
    assert_identical("the output from the same state", core(query, key, value, None), output)
    assert core.eval()(query, key, value, None).all()
    return output.cpu()


@contract("attention", ranks=2)
def test_dropout_draws_from_the_tensor_parallel_generator(ranks):
    first, second = ranks.run(drop_out, Layout(tp=2, sequence_parallel=False))
    assert not torch.equal(first, second)


def be_refused(subject):
    query, key, value = map(subject.place, Call().inputs().values())
    flat = [each[:, 0] for each in (query, key, value)]
    whole, own_mask = packing(subject, [21]), subject.place(~PACKED.visible()[1:, :1])
    bad_packings = {
        "format thd": [replace(whole, qkv_format="sbhd")],
        "rise from 0 to 21": [
            *(packing(subject, lengths) for lengths in ([20], [22, -1])),
            packing(subject, [10, 11], cu_seqlens_kv=whole.cu_seqlens_q),
            replace(whole, **dict.fromkeys(("cu_seqlens_q", "cu_seqlens_kv"), whole.cu_seqlens_q.clamp(min=1))),
        ],
    }
    for flash in (False, True):
        core = build(subject, Case(), flash)
        for cause, packings in bad_packings.items():
            for bad in packings:
                with pytest.raises(ValueError, match=cause):
                    core(*flat, None, packed_seq_params=bad)
        for mask in (own_mask, numbered([()], 21)):
            with pytest.raises(ValueError, match="plain causal attention_mask or none"):
                core(*flat, mask, packed_seq_params=whole)
        with pytest.raises(ValueError, match=r"documents must be \[2, 21\]"):
            core(query, key, value, numbered(PACKED.starts, 20))
    with pytest.raises(ValueError, match="takes no attention_bias"):
        core(query, key, value, None, attention_bias=query)
    with pytest.raises(ValueError, match="attention_mask must be bool"):
        core(query, key, value, own_mask.float())
    with pytest.raises(ValueError, match="attention_mask for 3 queries"):
        core(query[:3], key, value, None)


@contract("attention", ranks=1)
def test_what_it_cannot_honour_is_refused(ranks):
    ranks.run(be_refused)


def subclass(subject):
    class Doubling(DotProductAttention):
        def forward(self, *args):
            return 2 * super().forward(*args)

    plain, doubling = (build(subject, Case(), True, stock=stock) for stock in (DotProductAttention, Doubling))
    inputs = list(map(subject.place, Call().inputs().values()))
    assert_identical("output", doubling(*inputs, None), 2 * plain(*inputs, None))


@contract("attention", ranks=1)
def test_a_scripts_subclass_keeps_its_forward(ranks):
    ranks.run(subclass)
