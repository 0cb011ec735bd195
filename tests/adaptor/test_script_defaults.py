"""What the script's patches decide, with and without each library that Megatron's defaults ask for."""

import argparse
import importlib
import os
import sys
from contextlib import ExitStack, contextmanager
from types import ModuleType, SimpleNamespace
from unittest import mock

import pytest
import torch
from megatron.core.models.gpt import gpt_layer_specs

import mindspeed_npu
from mindspeed_npu.megatron import script
from mindspeed_npu.megatron.command_line import flags_in, options_on_command_line
from mindspeed_npu.megatron.patches import determinism
from mindspeed_npu.megatron.patching import wrap_in_loop
from mindspeed_npu.megatron.script import defaults, loop, mindspeed
from mindspeed_npu.megatron.script.imports import around_imports

SPEC_KEYWORDS = ("num_experts", "moe_grouped_gemm", "qk_layernorm", "multi_latent_attention", "fp8")


@pytest.mark.parametrize("has_apex", [False, True])
@pytest.mark.parametrize("has_engine", [False, True])
def test_a_fusion_stays_on_only_if_its_library_is_there(monkeypatch, has_engine, has_apex):
    monkeypatch.setattr(gpt_layer_specs, "HAVE_TE", has_engine)
    monkeypatch.setattr(defaults, "find_spec", {"scaled_masked_softmax_cuda": has_apex}.get)
    fusions = dict.fromkeys(("apply_rope_fusion", "masked_softmax_fusion", "moe_permute_fusion"), True)
    args = SimpleNamespace(transformer_impl="transformer_engine", moe_token_dispatcher_type="flex", **fusions)
    args.tp_comm_overlap, args.cross_entropy_fusion_impl = True, "te"
    config = SimpleNamespace(**fusions)
    defaults.adapt_arguments(args)
    defaults.building_config(lambda config: None)(config)
    assert [getattr(args, name) for name in fusions] == [has_engine, has_apex, has_engine]
    assert [getattr(config, name) for name in fusions] == [has_engine, has_apex, True]
    assert (args.transformer_impl == "local") != has_engine
    assert args.moe_token_dispatcher_type == "flex"
    assert (args.tp_comm_overlap, args.cross_entropy_fusion_impl) == (has_engine, "te" if has_engine else "native")


def test_the_local_spec_gets_what_both_specs_take_and_refuses_to_drop_the_rest(monkeypatch):
    monkeypatch.setattr(gpt_layer_specs, "get_gpt_layer_local_spec", dict)
    make, by_name = defaults.making_local_spec(None), {"moe_use_legacy_grouped_gemm": True, "qk_l2_norm": True}
    expected = dict(zip(SPEC_KEYWORDS, range(1, 6), strict=True)) | by_name
    assert make(1, 2, 3, 4, 5, False, use_kitchen=False, backend="sdpa", **by_name) == expected
    for args, kwargs in (((1, 2, 3, 4, 5, True), {}), ((), {"use_kitchen": True})):
        with pytest.raises(ValueError, match="without TransformerEngine"):
            make(*args, **kwargs)


LOOP = {
    "arguments": ("parse_args", "validate_args"),
    "initialize": ("_compile_dependencies", "initialize_megatron"),
    "utils": ("get_device_arch_version",),
    "training": ("build_pretraining_data_loader",),
    "dist_signal_handler": ("get_device",),
}
ON_ANY_DEVICE = {"parse_args", "validate_args", "_compile_dependencies"}
WITHOUT_CUDA = {*ON_ANY_DEVICE, "initialize_megatron", "get_device_arch_version"}


@pytest.mark.parametrize(
    ("device", "expected"),
    [
        ("cuda", ON_ANY_DEVICE),
        ("cpu", {*WITHOUT_CUDA, "build_pretraining_data_loader"}),
        ("npu", {*WITHOUT_CUDA, "get_device", "all_reduce"}),
    ],
)
def test_a_device_patches_its_part_of_the_loop_wherever_the_loop_or_the_script_has_imported_it(device, expected):
    stock = {name: lambda: None for names in LOOP.values() for name in names}
    modules = {f"megatron.training.{home}": {name: stock[name] for name in names} for home, names in LOOP.items()}
    modules["megatron.training"] = {}
    modules |= dict.fromkeys(("__main__", "megatron.training.other", "a_library"), stock)
    modules["megatron.training.namesakes"] = dict.fromkeys(stock, print)
    made = {name: ModuleType(name) for name in modules}
    for name, module in made.items():
        vars(module).update(modules[name])
    made["torch.distributed"], modules["torch.distributed"] = torch.distributed, dict(vars(torch.distributed))

    def of_a_feature():
        return wrap_in_loop("arguments", "parse_args", lambda stock: lambda: "second", "a second row")

    with (
        mock.patch.dict(sys.modules, made),
        mock.patch.object(script, "hooks", return_value=[of_a_feature]),
        ExitStack() as applied,
    ):
        for patch in script._loop_patches(device, None):
            applied.enter_context(patch.change())
        assert made["__main__"].parse_args() == made["megatron.training.other"].parse_args() == "second"
        changed = {
            (owner, name)
            for owner in made
            for name, old in modules[owner].items()
            if vars(made[owner])[name] is not old
        }
    reached = [owner for owner in made if owner not in ("a_library", "megatron.training.namesakes")]
    assert changed == {(owner, name) for owner in reached for name in expected & modules[owner].keys()}


def test_the_parser_gets_its_other_arguments(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["--swap-attention"])

    def parse_args(provider, *args, **kwargs):
        return provider(argparse.ArgumentParser()).get_default("hccl_slice_size"), args, kwargs

    assert loop.parsing_our_flags(parse_args, None)(None, 1, more=2) == (10 * 2**20, (1,), {"more": 2})


def test_a_surrounded_import_is_an_ordinary_one_in_all_else(tmp_path, monkeypatch):
    (tmp_path / "surrounded").mkdir()
    (tmp_path / "surrounded/inner.py").write_text("value = 1")
    monkeypatch.syspath_prepend(tmp_path)
    events, finders = [], list(sys.meta_path)

    @contextmanager
    def around(name):
        events.append((name, hasattr(sys.modules[name], "value")))
        yield
        events.append((name, sys.modules[name].value))

    with mock.patch.dict(sys.modules), around_imports(lambda name: name.startswith("surrounded"), around):
        assert sys.meta_path[1:] == finders
        assert importlib.util.find_spec("surrounded.inner").loader.get_source("surrounded.inner") == "value = 1"
        module = importlib.import_module("surrounded.inner")
    assert events == [("surrounded.inner", False), ("surrounded.inner", 1)]
    assert type(module.__loader__) is type(module.__spec__.loader) is importlib.machinery.SourceFileLoader
    assert sys.meta_path == finders


@pytest.mark.parametrize(
    "name", ["mindspeed.megatron_adaptor_v2", "mindspeed_llm.megatron_adaptor", "mindspeed_mm.a.b.megatron_adaptor"]
)
def test_each_of_mindspeeds_adaptors_is_refused_by_name_unless_its_import_was_blocked(name):
    with mock.patch.dict(sys.modules, {name: None, "mindspeed_npu.megatron_adaptor": sys}):
        mindspeed.refuse_loaded()
    with mock.patch.dict(sys.modules, {name: sys}), pytest.raises(RuntimeError, match=name):
        mindspeed.refuse_loaded()


@pytest.mark.parametrize(
    ("device", "before", "during"),
    [
        ("cpu", {}, {}),
        ("npu", {"HCCL_DETERMINISTIC": "false"}, {"HCCL_DETERMINISTIC": "true", "CLOSE_MATMUL_K_SHIFT": "1"}),
        ("npu", {"HCCL_DETERMINISTIC": "strict"}, {"HCCL_DETERMINISTIC": "strict", "CLOSE_MATMUL_K_SHIFT": "1"}),
        ("cuda", {"NCCL_ALGO": "Tree"}, {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", "NCCL_ALGO": "Ring"}),
        ("cuda", {"CUBLAS_WORKSPACE_CONFIG": ":16:8"}, {"CUBLAS_WORKSPACE_CONFIG": ":16:8", "NCCL_ALGO": "Ring"}),
    ],
)
def test_determinism_sets_each_librarys_variables_and_puts_all_back(device, before, during):
    def modes():
        return torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()

    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with mock.patch.dict(os.environ, before, clear=True):
            with determinism.deterministic(device):
                assert (dict(os.environ), modes()) == (during, (True, False))
            assert (dict(os.environ), modes()) == (before, (True, True))
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_flag_of_the_parsers_own_gains_choices_only_if_it_had_some():
    parser = argparse.ArgumentParser()
    given = {
        "--fp8-recipe": None,
        "--fp8-format": ["own", "e4m3"],
        "--fp8-margin": [1],
        "--moe-token-dispatcher-type": None,
    }
    actions = [parser.add_argument(flag, choices=choices) for flag, choices in given.items()]
    parser.set_defaults(hccl_slice_size=5)
    mindspeed_npu.add_arguments(parser)
    assert [action.choices for action in actions] == [None, ["own", "e4m3", "hybrid", "hif8"], [1], None]
    assert parser.parse_args([]).hccl_slice_size == 5
    assert "mindspeed_npu:" in parser.format_help().splitlines()
    assert tuple(parser._option_string_actions["--fp8-amax-compute-algo"].choices) == ("most_recent", "max")
    assert all(action.help for action in parser._actions if action not in actions)


def test_a_command_line_is_read_for_whole_long_flags_alone():
    assert flags_in(["--a=b=c", "-d", "e", "--f"]) == {"--a": ["b=c", "-d", "e"], "--f": []}
    assert not options_on_command_line(["--help", "--reuse-fp32"])["reuse_fp32_param"]
