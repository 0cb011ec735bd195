"""Equal results cannot show that a saving stayed off. These contracts ask what is kept, and which kernels ran."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend

import mindspeed_ref
from conformance import emulator
from conformance.compare import assert_saving
from conformance.contract import contract
from conformance.contracts.attention.cases import KINDS, Call
from conformance.contracts.attention.test_pointwise import Gating, Rotation
from conformance.meters import NewStorages
from mindspeed_npu.backends import KernelUse, kernel_usage


def leaves(subject, inputs):
    return {name: subject.place(tensor).requires_grad_(name != "angles") for name, tensor in inputs.items()}


def kept_bytes(subject, operator, inputs):
    """What a call leaves alive, its result included."""
    inputs = leaves(subject, inputs)
    operator(**inputs)
    with NewStorages(subject.device) as storages:
        _output = operator(**inputs)
    return storages.live_bytes()


@contract("attention", "attend")
def test_attention_keeps_less_than_the_formula(subject):
    case = replace(KINDS["packed"], queries=256, width=16)
    baseline, measured = (kept_bytes(subject, case.bind(side), case.inputs()) for side in (mindspeed_ref, subject.impl))
    assert_saving(subject, "attention", "attention's bytes at 256 tokens", baseline=baseline, measured=measured)


@contract("attention", "swiglu")
def test_swiglu_keeps_less_than_the_formula(subject):
    inputs, _ = Gating((64,), 64).tensors()
    baseline, measured = (kept_bytes(subject, side.swiglu, inputs) for side in (mindspeed_ref, subject.impl))
    assert_saving(subject, "attention", "SwiGLU's bytes", baseline=baseline, measured=measured)


def saved_bytes(subject, operator, inputs):
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        operator(**inputs)
    return sum(storage.nbytes() for storage in storages.values())


@contract("attention")
@pytest.mark.parametrize("dropout", [0.0, 0.1])
@pytest.mark.parametrize("kind", ["causal", "window", "packed", "packed-window", "latent"])
def test_nothing_is_kept_for_a_pair_of_tokens(subject, kind, dropout):
    cases = [replace(KINDS[kind], queries=queries) for queries in (32, 64, 96)]
    a, b, c = (saved_bytes(subject, c.bind(subject.impl, dropout=dropout), leaves(subject, c.inputs())) for c in cases)
    assert b - a == c - b > 0


@contract("attention")
def test_no_view_keeps_the_whole_projection_and_a_rotation_keeps_only_its_angles(subject):
    projected = subject.place(torch.ones(64, 1, 2, 3 * 8 + 999)).requires_grad_()
    inputs = dict(zip(("query", "key", "value"), projected.split(8, dim=-1), strict=False))
    apart = {name: each.clone() for name, each in inputs.items()}
    assert saved_bytes(subject, subject.impl.attend, inputs) == saved_bytes(subject, subject.impl.attend, apart)
    inputs = leaves(subject, Rotation().tensors()[0])
    assert saved_bytes(subject, subject.impl.rotate, inputs) == inputs["angles"].nbytes


@contract("attention", devices=["cpu", "cuda"])
@pytest.mark.parametrize(("kind", "reruns"), [("causal", 0), ("latent", 0), ("packed-window", 1)])
def test_one_call_of_torchs_fused_kernel_serves_all_documents_and_heads(subject, kind, reruns):
    case = KINDS[kind]
    q, k = (subject.place(case.inputs()[name]).permute(1, 2, 0, 3) for name in ("query", "key"))
    # A kernel without grouped heads, as torch 2.7's on the CPU, gets repeated keys. Those are made again, not kept.
    if case.heads_per_group > 1 and torch._fused_sdp_choice(q, k, k, enable_gqa=True) == SDPBackend.MATH.value:
        reruns = 1
    fused = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
    spy = mock.patch.object(F, "scaled_dot_product_attention", wraps=F.scaled_dot_product_attention)
    with spy as attend, torch.nn.attention.sdpa_kernel(fused):
        case.run(subject)
    masks = [call.args[3] for call in attend.call_args_list]
    assert [mask is None or mask.shape[1] for mask in masks] == [1] * (1 + reruns)


@contract("attention", devices=["cpu", "cuda"])
@pytest.mark.parametrize(
    ("terms", "shapes"),
    [
        ({"window": (9, 0)}, [(4096, 4096), (4, 13)]),
        ({"documents": (torch.arange(4100) // 1000)[None]}, [(4096, 4096), (4, 100)]),
    ],
    ids=["window", "documents"],
)
def test_a_long_sequence_gets_no_mask_of_its_whole_length(subject, terms, shapes):
    x = subject.place(torch.ones(4100, 1, 1, 8))
    with mock.patch.object(F, "scaled_dot_product_attention", side_effect=lambda query, *_, **__: query) as attend:
        subject.impl.attend(x, x, x, **terms)
    assert [call.args[3].shape[2:] for call in attend.call_args_list] == shapes


def measured_step(subject, operator, inputs, upstream):
    inputs, upstream = leaves(subject, inputs), subject.place(upstream)
    # The first call makes the compressed mask.
    operator(**inputs)
    with emulator.measure() as measured:
        operator(**inputs).backward(upstream)
    assert (measured.host_syncs, measured.cpu_fallbacks) == (0, 0)
    return measured.operators


@contract("attention", devices=["emulated"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_vendors_attention_runs_once_without_a_dense_mask_and_the_host_never_waits(subject, kind):
    import torch_npu

    case = KINDS[kind]
    with mock.patch.object(torch_npu, "npu_fusion_attention", wraps=torch_npu.npu_fusion_attention) as attend:
        ran = measured_step(subject, case.bind(subject.impl, subject.device), case.inputs(), case.upstream())
    assert (ran["npu_fusion_attention"], ran["npu_fusion_attention_grad"]) == (1, 1)
    if case.mask is None:
        first, second = (call.kwargs.get("atten_mask") for call in attend.call_args_list)
        assert first is second
        assert attend.call_args.args[4] == ("TND" if case.starts else "SBH")


@contract("attention", devices=["emulated"])
def test_the_vendors_pointwise_operators_run(subject):
    for case in (Rotation(), Rotation(interleaved=True, scale=1.37)):
        assert measured_step(subject, case.bind(subject.impl), *case.tensors())["npu_rotary_mul"] == 2
    ran = measured_step(subject, subject.impl.swiglu, *Gating().tensors())
    assert (ran["npu_swiglu"], ran["npu_swiglu_backward"]) == (1, 1)


@contract("attention", devices=["npu"])
def test_beyond_the_vendors_limits_the_portable_kernel_runs_and_says_why(subject):
    case, before = Call(value_width=12), kernel_usage()
    case.judge(case.run(subject))
    reason = "npu_fusion_attention needs values no wider than keys"
    assert set(kernel_usage() - before) == {KernelUse("attention.attend", "portable", reason)}
