import argparse
import re
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mindspeed_npu
from mindspeed_npu.megatron import active, switch
from mindspeed_npu.megatron.command_line import options_on_command_line
from mindspeed_npu.megatron.features import Options
from mindspeed_npu.megatron.flags.compression import CompressionFlags

GROUPED = {"moe_grouped_gemm": True}


@settings(derandomize=True, database=None, deadline=None, max_examples=50)
@given(st.lists(st.tuples(st.integers(1, 12), st.integers(0, 3)), min_size=1, max_size=4))
def test_a_layer_list_selects_exactly_what_it_lists(items):
    spec = ",".join(f"{first}-{first + more}" if more else str(first) for first, more in items)
    listed = {first + step for first, more in items for step in range(more + 1)}
    options = Options(compress_activation=spec)
    assert {layer for layer in range(1, 20) if options.compresses_layer(layer)} == listed
    assert not list(CompressionFlags.model_problems(options, SimpleNamespace(num_layers=max(listed))))
    (problem,) = CompressionFlags.model_problems(options, SimpleNamespace(num_layers=max(listed) - 1))
    assert re.search("compress_activation.*num_layers", problem)


@pytest.mark.parametrize(("spec", "layers"), [("0", [1, 2, 3]), ("", []), (" 1 , 3 - 99999999999999", [1, 3])])
def test_special_layer_lists(spec, layers):
    assert [layer for layer in (1, 2, 3) if Options(compress_activation=spec).compresses_layer(layer)] == layers


@pytest.mark.parametrize(
    ("options", "named"),
    [
        *(
            ({"compress_activation": spec}, ["--compress-activation"])
            for spec in ("3-1", "0,1", "0-2", "1-0", "1,,2", "1,", "-1", "1-", "1-2-3", "a", "1.5", True, [1])
        ),
        ({"reuse_fp32_params": True}, ["reuse_fp32_params", "did you mean reuse_fp32_param?"]),
        ({"--moe-grouped-gemm": True}, ["did you mean moe_grouped_gemm?"]),
        ({"zzz": True}, ["zzz", "compress_optimizer"]),
        ({"reuse_fp32_param": "false"}, ["reuse_fp32_param"]),
        ({"hccl_slice_size": 0}, ["hccl_slice_size"]),
        ({"hccl_slice_size": True}, ["hccl_slice_size"]),
        ({"recompute_norm": True, "recompute_norm_num_layers": -1}, ["--recompute-norm-num-layers"]),
        ({"recompute_norm_num_layers": 0}, ["--recompute-norm-num-layers", "(--recompute-norm)"]),
        ({"gemm_gradient_accumulation_fusion": True}, ["--gemm-gradient-accumulation-fusion", "--moe-grouped-gemm"]),
        ({**GROUPED, "moe_bmm_mc2": True, "moe_tp_extend_ep": True}, ["--moe-bmm-mc2", "--moe-tp-extend-ep"]),
        ({"fp8_format": "e5m2"}, ["--fp8-format", "hybrid"]),
        ({"fp8_format": "hif8", "fp8_recipe": "mxfp8"}, ["--fp8-format", "--fp8-recipe"]),
        ({"device": "tpu"}, ["device"]),
    ],
)
def test_bad_options_are_named_and_change_nothing(options, named):
    before = active.options(), switch._device
    with pytest.raises(ValueError, match=named[0]) as refusal:
        mindspeed_npu.enable(**options)
    assert all(name in str(refusal.value) for name in named)
    assert (active.options(), switch._device) == before


def test_implied_flags_are_set():
    assert set(Options(fused_adamw=True).given()) == {"fused_adamw", "reuse_fp32_param", "split_param_sync"}


def test_every_feature_is_off_by_default():
    arguments = mindspeed_npu.add_arguments(argparse.ArgumentParser()).parse_args([])
    assert Options.from_names(vars(arguments)).given() == {}


def test_flags_that_the_parser_has_keep_their_definition():
    parser = argparse.ArgumentParser()
    parser.add_argument_group("moe").add_argument("--moe-grouped-gemm", action="store_true")
    parser.add_argument("--fp8-format", dest="fp8", choices=["e4m3", "hybrid"])
    for _ in range(2):
        assert mindspeed_npu.add_arguments(parser) is parser
    arguments = parser.parse_args(["--moe-grouped-gemm", "--fp8-format", "hif8", "--compress-activation", "1-3,5"])
    assert (arguments.moe_grouped_gemm, arguments.fp8, arguments.compress_activation) == (True, "hif8", "1-3,5")
    assert "--reuse-fp32-param" in parser.format_help()


def test_our_flags_are_picked_out_of_a_whole_command_line():
    line = "--lr 1e-4 -h --recompute --compress-activation=2 data.txt --no-use-gmm-fp8 --hccl-slice-size 7 --reuse"
    given = Options.from_names(options_on_command_line(line.split())).given()
    assert given == {"compress_activation": "2", "use_gmm_fp8": False, "hccl_slice_size": 7}
