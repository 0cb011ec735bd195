"""Every value that a flag takes, the nearest that it does not, and every rule between two flags.

`Options` and the 8-bit `Recipe` each check their own copy of these, so both are held to one list.
"""

import argparse
from dataclasses import fields
from itertools import combinations

import pytest

import mindspeed_npu
from mindspeed_npu.fp8 import Recipe
from mindspeed_npu.megatron.options import Options

CHOICES = {
    "fp8_format": ("e4m3", "hybrid", "hif8"),
    "fp8_recipe": ("delayed", "tensorwise", "blockwise", "mxfp8", "mxfp8-32x32"),
    "fp8_amax_compute_algo": ("most_recent", "max"),
}
LEAST = {
    "hccl_slice_size": 1,
    "recompute_activation_function_num_layers": 0,
    "recompute_norm_num_layers": 0,
    "fp8_margin": 0,
    "fp8_interval": 1,
    "fp8_amax_history_len": 1,
}
SWITCHES = [option.name for option in fields(Options) if isinstance(option.default, bool)]
TAKEN = {**CHOICES, **{name: (least, least + 1) for name, least in LEAST.items()}}
TAKEN |= {"compress_activation": ("", "2"), "prof_file": ("file",), **dict.fromkeys(SWITCHES, (False, True))}
REFUSED = {name: ("", choices[0].upper(), 1) for name, choices in CHOICES.items()}
REFUSED |= {name: (least - 1, 1.0, True, "1") for name, least in LEAST.items()}
REFUSED |= {"compress_activation": (None, 2), "prof_file": (2,), **dict.fromkeys(SWITCHES, (None, 1, "true"))}

PATHS = ("moe_alltoall_overlap_comm", "moe_allgather_overlap_comm", "moe_bmm_mc2", "moe_tp_extend_ep")
NEEDS = {
    "recompute_activation_function_num_layers": "recompute_activation_function",
    "recompute_norm_num_layers": "recompute_norm",
    **dict.fromkeys(("gemm_gradient_accumulation_fusion", *PATHS), "moe_grouped_gemm"),
}
EXCLUDED = {*map(frozenset, combinations(PATHS[:3], 2)), frozenset(("moe_bmm_mc2", "moe_tp_extend_ep"))}
IMPLIED = {
    "fused_adamw": {"reuse_fp32_param", "split_param_sync"},
    "reuse_fp32_param": {"split_param_sync"},
    "use_ascend_mc2": {"fused_norm_linear"},
}


def flag(name):
    return f"--{name.replace('_', '-')}"


def options_with(**values):
    return Options(**{NEEDS[name]: True for name in values if name in NEEDS} | values)


def recipe_with(**values):
    return Recipe(**{"format": "e4m3", "recipe": "tensorwise"} | {name[4:]: value for name, value in values.items()})


@pytest.mark.parametrize("name", TAKEN)
def test_a_flag_takes_its_values_and_names_itself_when_it_refuses_one(name):
    for value in TAKEN[name]:
        assert getattr(options_with(**{name: value}), name) == value
    for value in REFUSED[name]:
        with pytest.raises(ValueError, match=f"^{name} \\({flag(name)}\\) must be"):
            options_with(**{name: value})


@pytest.mark.parametrize("name", [name for name in TAKEN if name.startswith("fp8_")])
def test_a_recipe_takes_what_its_flag_takes(name):
    for value in TAKEN[name]:
        assert getattr(recipe_with(**{name: value}), name.removeprefix("fp8_")) == value
    for value in REFUSED[name]:
        with pytest.raises(ValueError, match=f"^{name} must be"):
            recipe_with(**{name: value})


def test_the_defaults_and_the_largest_margin():
    assert Recipe("e4m3") == Recipe("e4m3", "delayed", 0, 1, 1, "most_recent")
    assert Options().hccl_slice_size == 10_485_760
    assert [name for name in SWITCHES if getattr(Options(), name)] == ["use_gmm_fp8"]
    assert recipe_with(fp8_margin=64).margin == 64
    with pytest.raises(ValueError, match="fp8_margin"):
        recipe_with(fp8_margin=65)


@pytest.mark.parametrize("build", [options_with, recipe_with])
def test_hifloat8_takes_one_recipe(build):
    build(fp8_format="hif8", fp8_recipe="tensorwise")
    for recipe in set(CHOICES["fp8_recipe"]) - {"tensorwise"}:
        with pytest.raises(ValueError, match=r"fp8_format.*fp8_recipe"):
            build(fp8_format="hif8", fp8_recipe=recipe)


@pytest.mark.parametrize("name", NEEDS)
def test_a_flag_is_refused_without_the_one_that_it_needs(name):
    with pytest.raises(ValueError, match=f"{flag(name)}.* needs .*{flag(NEEDS[name])}"):
        Options(**{name: TAKEN[name][-1]})


def test_two_switches_combine_unless_they_exclude_each_other():
    for pair in combinations([name for name in SWITCHES if name != "use_gmm_fp8"], 2):
        if frozenset(pair) in EXCLUDED:
            with pytest.raises(ValueError, match="".join(f"(?=.*{flag(name)})" for name in pair)):
                options_with(**dict.fromkeys(pair, True))
            continue
        expected = {*pair, *(NEEDS.get(name, name) for name in pair)}.union(*(IMPLIED.get(name, ()) for name in pair))
        assert options_with(**dict.fromkeys(pair, True)).given() == dict.fromkeys(expected, True)


@pytest.mark.parametrize("name", [name for name in LEAST if name.endswith("num_layers")])
def test_a_count_of_layers_may_reach_the_models(name):
    options_with(**{name: 3}).check_layer_count(3)
    with pytest.raises(ValueError, match=f"{flag(name)}.* 3, .*num_layers"):
        options_with(**{name: 3}).check_layer_count(2)


@pytest.mark.parametrize("name", [name for name in TAKEN if name not in SWITCHES])
def test_the_parser_takes_the_same_values(name):
    parser = mindspeed_npu.add_arguments(argparse.ArgumentParser(exit_on_error=False))
    for value in TAKEN[name]:
        assert getattr(parser.parse_args([flag(name), str(value)]), name) == value
