"""Each operator's live check and replay, in plain PyTorch: silent on correct code, and not on wrong code."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import mindspeed_npu
from conformance.compare import assert_identical
from conformance.live.case import Case
from conformance.live.replay import judge_recorded, judge_replayed
from conformance.live.verdict import NOT_FINITE
from mindspeed_npu.backends import portable_only
from tests.watch.workload import FAULTS, Experts, Net, Projection, also_emulated, batch, planted, train

MODEL = {"grouped_mlp", "grouped_mlp gradients", "norm_linear", "norm_linear gradients"}
ON_ONE_RANK = {*MODEL, "compress", "compress_activations", "split_master", "merge_master", "MasterAdamW"}


def checked(watching):
    """The rows that were checked, once it is known that none found a mismatch or failed."""
    counts = watching.counts
    assert not watching.mismatches, str(watching)
    assert not [reason for count in counts.values() for reason in count.passed_over if "failed" in reason]
    return {row for row, count in counts.items() if count.checks}


def random_states(device):
    return [torch.get_rng_state(), *([] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state()])]


@also_emulated
def test_every_operator_is_checked_and_nothing_changes(watch, subject, run_on):
    plain, states = train(3, subject.device, microbatches=2), random_states(subject.device)
    with watch(record=True, keep=1) as watching:
        watched = train(3, subject.device, microbatches=2)
    for actual, expected in zip([*watched, *random_states(subject.device)], [*plain, *states], strict=True):
        assert_identical("a weight or a random state", actual, expected)
    assert checked(watching) == ON_ONE_RANK
    assert 0 < watching.counts["grouped_mlp gradients"].worst_share_of_bound <= 1

    cases = [Case.read(path) for path in watching.files]
    assert sorted(case.operator for case in cases) == sorted(row for row in ON_ONE_RANK if " " not in row)
    reference = replace(subject, settings=replace(subject.settings, impl="mindspeed_ref"))
    for case in cases:
        assert case.origin["device"] == subject.settings.device.label
        replays = [judge_replayed(each, case) for each in (subject, reference)[: 1 if subject.emulated else 2]]
        for verdict in (judge_recorded(case), *replays):
            assert verdict.compared
            assert verdict.mismatches == []
    assert {"fc1.wgrad", "probs.grad", "x.grad"} <= {name for case in cases for name in judge_recorded(case).compared}


@also_emulated
@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_kernel_is_named_saved_and_reproduced(watch, subject, caplog, fault, run_on):
    plant, row, stage, place = FAULTS[fault]
    # The vendor's codec has no decoding kernel of ours to plant a fault in.
    with portable_only() if row.startswith("compress") and subject.emulated else nullcontext():
        with plant(), watch() as watching:
            train(1, subject.device)
        assert watching.counts[row].mismatches
        message = next(text for text in caplog.messages if f"MISMATCH in {row} at rank 0, step 1, {place}" in text)
        assert f": {stage}" in message
        (path,) = [path for path in watching.files if str(path) in message]
        case = Case.read(path)
        assert judge_recorded(case).mismatches
        assert judge_replayed(subject, case).mismatches == []
        with plant():
            assert judge_replayed(subject, case).mismatches


@pytest.mark.parametrize(
    ("dtype", "norm", "activation", "recompute"),
    [
        (torch.float16, "rms", "geglu", True),
        (torch.float32, "layer", "gelu", False),
        (torch.bfloat16, "rms", "squared_relu", True),
        (torch.float64, "rms", "swiglu", False),
    ],
)
def test_no_variant_raises_an_alarm(watch, subject, dtype, norm, activation, recompute):
    if dtype == torch.float64 and subject.device.type == "npu":
        pytest.skip("an NPU has no fp64")
    with watch(record=True, keep=1) as watching:
        train(2, subject.device, dtype=dtype, norm=norm, activation=activation, recompute=recompute)
    assert checked(watching) >= MODEL
    assert [judge_replayed(subject, Case.read(path)).mismatches for path in watching.files if "_mlp" in path.name] == [
        []
    ]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("special", [torch.nan, torch.inf, 6e4, 3e38, 1e-39])
@pytest.mark.parametrize("where", ["x", "upstream"])
def test_steps_that_overflow_raise_no_alarm(watch, subject, dtype, special, where):
    torch.manual_seed(0)
    net, x, upstream = Net().to(subject.device, dtype), batch().detach().float(), batch().detach().float()
    {"x": x, "upstream": upstream}[where][::3, ::5] = special
    optimizer = (mindspeed_npu.MasterAdamW if dtype == torch.bfloat16 else torch.optim.SGD)(net.parameters())
    with watch() as watching:
        for _ in range(2):
            net(x.to(subject.device, dtype).requires_grad_()).backward(upstream.to(subject.device, dtype))
            optimizer.step()
    assert checked(watching)
    if special in (torch.nan, torch.inf):
        assert watching.counts["norm_linear gradients"].passed_over[NOT_FINITE]


@pytest.mark.parametrize(
    ("x", "params", "narrow"),
    [
        (torch.float32, torch.float32, torch.bfloat16),
        (torch.bfloat16, torch.float32, torch.bfloat16),
        (torch.float32, torch.bfloat16, torch.bfloat16),
        (torch.bfloat16, torch.bfloat16, torch.float16),
    ],
)
def test_autocast_is_judged_and_replayed_in_its_own_dtype(watch, subject, x, params, narrow):
    torch.manual_seed(0)
    net = Net(recompute=True).to(subject.device, params)
    with watch(record=True, keep=1) as watching, torch.autocast(subject.device.type, narrow):
        net.experts(net.projection(batch(subject.device, x))).sum().backward()
    assert checked(watching) >= MODEL
    assert not any(judge_replayed(subject, Case.read(path)).mismatches for path in watching.files)


@pytest.mark.parametrize(("kernel", "row"), [("experts.activate", "grouped_mlp"), ("norm.forward", "norm_linear")])
def test_a_kernel_that_is_wrong_only_when_it_recomputes_is_caught(watch, subject, caplog, kernel, row):
    def in_backward(result, *_):
        if torch._C._current_graph_task_id() != -1:
            (result[0] if isinstance(result, tuple) else result).mul_(1.1)

    with planted(kernel, in_backward):
        with watch() as watching:
            train(1, subject.device, recompute=True)
        assert judge_replayed(subject, Case.read(watching.files[0])).mismatches
    assert watching.mismatches == watching.counts[f"{row} gradients"].mismatches == 1
    assert ": the recomputed " in caplog.text


def test_a_saved_tensor_that_is_changed_behind_autograds_back_raises_no_alarm(watch):
    """Backward sees the changed values, with compression as without."""
    with watch() as watching:
        with mindspeed_npu.compress_activations():
            hidden = batch().relu()
            hidden.data.clamp_(max=0.5)
            loss = hidden.sum()
            del hidden
        loss.backward()
    assert checked(watching) == {"compress", "compress_activations"}


@pytest.mark.parametrize("reentrant", [True, False])
def test_gradients_are_reached_under_recompute(watch, reentrant):
    layers = torch.nn.Sequential(Projection("rms"), Experts("swiglu", False)).bfloat16()
    optimizer = torch.optim.SGD(layers.parameters(), lr=0)
    with watch() as watching:
        for _ in range(4):
            checkpoint(layers, batch(), use_reentrant=reentrant).sum().backward()
            optimizer.step()
    assert checked(watching) == MODEL
    assert watching.counts["grouped_mlp gradients"].checks >= 2


def test_frozen_inputs_kept_graphs_and_inference_are_checked(watch):
    net = Net().bfloat16()
    with watch() as watching:
        with torch.inference_mode():
            net(batch())
        output = net.experts(batch().detach())
        for _ in range(2):
            output.sum().backward(retain_graph=True)
    assert checked(watching) == {"norm_linear", "grouped_mlp", "grouped_mlp gradients"}
    assert watching.counts["grouped_mlp gradients"].checks == 1


@also_emulated
def test_strided_tensors_return_from_the_codec(watch, subject, run_on):
    whole = torch.randn(40, 30, 50).bfloat16().to(subject.device)
    with watch(record=True, keep=3) as watching:
        for tensor in (whole[1::2, 3:].permute(2, 0, 1), whole[:, :1, :1].expand(40, 7, 2), whole[0, 0, 0], whole[:0]):
            mindspeed_npu.decompress(mindspeed_npu.compress(tensor))
    assert checked(watching) == {"compress"}
    assert watching.counts["compress"].checks == 3
    assert len(Case.read(watching.files[0]).tensors["values"]) < whole.numel() / 3


def test_a_sample_grows_with_the_widths_and_not_with_the_weights(watch):
    tokens, w1, w2 = torch.randn(64, 1024), torch.randn(4, 1024, 2048) / 32, torch.randn(4, 1024, 1024) / 32
    with watch(record=True) as watching:
        mindspeed_npu.grouped_mlp(tokens, w1, w2, torch.tensor([16] * 4))
    assert checked(watching) == {"grouped_mlp"}
    assert watching.files[0].stat().st_size < (w1.nbytes + w2.nbytes) / 20
