"""`enable` and `disable`. They change the process, so they run in a rank or in a process of their own."""

import logging
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from megatron.core.transformer.module import float16_to_fp32
from megatron.core.transformer.transformer_layer import TransformerLayer

import mindspeed_npu
from conformance.training import Job, Layout, Model, Run, enable
from mindspeed_npu.megatron import active, switch
from mindspeed_npu.megatron.experts import GroupedExperts
from mindspeed_npu.megatron.flags import idle
from mindspeed_npu.megatron.patches import table
from mindspeed_npu.megatron.patching import wrap

ROOT = Path(__file__).parents[2]


def patched_state():
    owners = [module for name, module in sys.modules.items() if name.startswith(("megatron.core", "torch.cuda"))]
    owners += {value for module in owners for value in vars(module).values() if issubclass(type(value), type)}
    owners += [torch, torch.Tensor, torch.nn.Module, dist]
    state = {(id(owner), name): id(value) for owner in owners for name, value in vars(owner).items()}
    filters = logging.getLogger("megatron.core.tensor_parallel.random").filters
    return {**state, "filters": len(filters), "stance": torch._dynamo.eval_frame._stance.stance}


def undo_everything(subject):
    enable(subject)
    mindspeed_npu.disable()
    before = patched_state()
    enable(subject, reuse_fp32_param=True)
    enable(subject, split_param_sync=True)
    assert active.options().given() == {"split_param_sync": True}
    assert patched_state() != before
    for _ in range(2):
        mindspeed_npu.disable()
        assert patched_state() == before


@pytest.mark.ranks(1)
def test_disable_undoes_every_patch_of_any_number_of_calls(ranks):
    ranks.run(undo_everything)


def lack_a_seam(subject):
    mindspeed_npu.disable()
    stock = TransformerLayer.__init__
    missing = wrap("megatron.core.parallel_state", "renamed_upstream", lambda function: function, "")
    with mock.patch.object(table, "_REPAIRS", [*table._REPAIRS, missing]), pytest.raises(ImportError, match="renamed"):
        enable(subject)
    assert TransformerLayer.__init__ is stock


@pytest.mark.ranks(1)
def test_a_missing_seam_is_an_error_and_leaves_nothing_patched(ranks):
    ranks.run(lack_a_seam)


def test_with_real_cuda_torch_is_left_alone():
    rows = table.patches_for("cuda")
    assert all(patch.reason for patch in rows)
    assert all(patch.target.startswith(("megatron.", "mindspeed_npu.")) for patch in rows)


def call_as_on_cuda(subject):
    enable(subject)
    made = [
        torch.zeros(2, device="cuda"),
        torch.randn_like(torch.ones(2), device=torch.device("cuda")),
        torch.empty(2, device=torch.cuda.current_device()),
        torch.ones(2).cuda(non_blocking=True),
        torch.ones(2).cuda(torch.cuda.current_device()),
        torch.ones(2).to("cuda", torch.bfloat16),
        torch.nn.Linear(2, 2).cuda().weight,
        torch.nn.Linear(2, 2).to(device="cuda").weight,
    ]
    assert [tensor.device for tensor in made] == [subject.device] * len(made)
    assert made[0].type() == "torch.cuda.FloatTensor"
    assert made[0].type() != "torch.cuda.HalfTensor"
    assert torch.ones(2).half().type(torch.ones(2).type()).dtype == torch.float32
    assert float16_to_fp32(made[0].bfloat16()).dtype == torch.float32
    with torch.device("meta"):
        assert torch.zeros(2).is_meta

    side = torch.cuda.Stream(device="cuda")
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        doubled = made[3] * 2
    side.record_event().synchronize()
    assert doubled.tolist() == [2, 2]
    assert dist.get_backend(dist.new_group(backend="nccl")) == subject.settings.device.collective_backend


@pytest.mark.ranks(1)
def test_cuda_calls_reach_the_device(ranks):
    ranks.run(call_as_on_cuda)


def build_with_flags(subject):
    with pytest.raises(ValueError, match=r"--compress-activation.*'1,3'"):
        Job(subject, Run(options={"compress_activation": "1,3"}))
    job = Job(subject, Run(Layout(), Model(experts=2, dispatcher="alltoall_seq"), {"moe_grouped_gemm": True}))
    layer = job.models[0].decoder.layers[0].mlp
    assert isinstance(layer.experts, GroupedExperts)
    assert type(layer.token_dispatcher).__name__ == "MoEAlltoAllTokenDispatcher"
    job = Job(subject, Run(options={"disable_gloo_group": True}))
    assert job.optimizer.chained_optimizers[0].data_parallel_group_gloo is None


@pytest.mark.ranks(1)
def test_flags_reach_what_is_built(ranks):
    ranks.run(build_with_flags)


ADAPTOR_FIRST = """
import sys, mindspeed_npu, mindspeed_npu.megatron
assert not {"megatron", "numba"} & set(sys.modules)
import mindspeed_npu.megatron_adaptor
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.torch_norm import WrappedTorchNorm
config = TransformerConfig(num_layers=1, hidden_size=8, num_attention_heads=1, normalization="RMSNorm")
print(type(WrappedTorchNorm(config, 8)).__name__)
"""


@pytest.mark.depth("default")
def test_the_adaptor_import_enables_the_command_line_and_says_so():
    command = [sys.executable, "-c", ADAPTOR_FIRST, "--lr", "1", "--use-fused-rmsnorm", "--npu-deterministic"]
    done = subprocess.run(
        command, cwd=ROOT, env={**os.environ, "RANK": "0"}, capture_output=True, text=True, timeout=300
    )
    assert done.stdout.split() == ["FusedRMSNorm"], done.stderr
    assert "active: use_fused_rmsnorm" in done.stderr
    assert "Exception ignored" not in done.stderr


def announce(subject):
    with mock.patch.object(logging.getLogger("mindspeed_npu"), "log") as info:
        enable(subject, compress_activation="1-2", reuse_fp32_param=True)
    enable(subject)
    return [call.args[1].partition("active: ")[2] for call in info.mock_calls]


@pytest.mark.ranks(2)
def test_only_rank_0_logs_what_is_active(ranks):
    assert ranks.run(announce) == [["compress_activation=1-2, reuse_fp32_param, split_param_sync"], []]


@pytest.mark.parametrize(("variables", "lines"), [({}, 1), ({"RANK": "0"}, 1), ({"RANK": "1"}, 0)])
def test_before_there_are_groups_or_loggers_the_launchers_rank_0_prints_it(capsys, variables, lines):
    with (
        mock.patch.dict(os.environ, variables, clear=True),
        mock.patch.object(switch._logger, "hasHandlers", return_value=False),
    ):
        idle.announce("a line")
    assert capsys.readouterr() == ("", "a line\n" * lines)


@pytest.mark.parametrize(("installed", "device", "warnings"), [(True, "cpu", 1), (False, "cpu", 0), (True, "cuda", 0)])
def test_an_npu_that_torch_has_not_loaded_is_pointed_out(monkeypatch, installed, device, warnings):
    monkeypatch.setattr(switch, "find_spec", {"torch_npu": installed}.get)
    monkeypatch.setattr(switch, "choose_device", {"auto": device}.get)
    monkeypatch.delitem(sys.modules, "torch_npu", raising=False)
    with mock.patch.object(logging.getLogger("mindspeed_npu"), "warning") as warning:
        switch._warn_of_hidden_npu()
    assert warning.call_count == warnings
