"""Which devices take the Triton kernels, and the trial that comes first. None of this needs Triton."""

import os
import sys
import types

import pytest
import torch

from mindspeed_npu.backends import Kernel, KernelUse, dispatch, kernel_usage, portable_only
from mindspeed_npu.backends.masters import portable
from mindspeed_npu.backends.masters.trial import first_disagreement
from mindspeed_npu.backends.triton_switch import uses_triton


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a package named triton first on the path. Importing it would fail."""

    def with_compilers(*compilers, setting=""):
        for folder in ("", *compilers):
            (tmp_path / "triton/backends" / folder).mkdir(parents=True)
        (tmp_path / "triton/__init__.py").write_text("raise ImportError")
        monkeypatch.delitem(sys.modules, "triton", raising=False)
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setenv("MINDSPEED_TRITON", setting)
        monkeypatch.setenv("TRITON_INTERPRET", "1")

    return with_compilers


@pytest.mark.parametrize(
    ("compilers", "setting", "devices"),
    [
        ((), "", []),
        (("nvidia", "amd"), "", ["cuda"]),
        (("ascend",), "", ["npu"]),
        (("ascend", "nvidia"), "1", ["npu", "cuda"]),
        (("ascend", "nvidia"), "0", []),
        (("ascend",), "interpret", ["cpu"]),
    ],
)
def test_a_card_takes_the_triton_that_was_built_for_it(install, compilers, setting, devices):
    install(*compilers, setting=setting)
    assert [device for device in ("cpu", "npu", "cuda", "meta") if uses_triton(device)] == devices


@pytest.mark.parametrize(
    ("compilers", "setting", "message"),
    [(("nvidia",), "1", "install triton-ascend"), ((), "interpret", "installed"), ((), "off", "must be 0, 1")],
)
def test_a_setting_that_cannot_be_followed_is_an_error(install, compilers, setting, message):
    install(*compilers, setting=setting)
    with pytest.raises((RuntimeError, ValueError), match=message):
        uses_triton("npu")


@pytest.mark.parametrize(("device", "compiler"), [("cuda", "nvidia"), ("npu", "ascend")])
def test_a_card_is_dispatched_to_triton_and_that_is_recorded(install, monkeypatch, device, compiler):
    def which(tensor):
        return "portable"

    install(compiler)
    which.__module__ = f"made_up.{device}.portable"
    monkeypatch.setitem(sys.modules, f"made_up.{device}.triton", types.SimpleNamespace(which=lambda _: "triton"))
    monkeypatch.setattr(dispatch, "find_spec", sys.modules.get)
    monkeypatch.setattr(dispatch, "import_module", sys.modules.get)
    on_card, before = types.SimpleNamespace(device=types.SimpleNamespace(type=device)), kernel_usage()
    assert Kernel(which)(on_card) == "triton"
    assert kernel_usage() - before == {KernelUse(f"{device}.which", "triton"): 1}
    with portable_only():
        assert Kernel(which)(on_card) == "portable"


@pytest.mark.emulator
def test_the_emulated_npu_declines_triton():
    assert os.environ["MINDSPEED_TRITON"] == "0"


def split_without_the_last_word(master, weight, low, carries):
    portable.split(master, weight, low, carries)
    carries[-1] = 0


def merge_without_the_check(weight, low, carries, master):
    portable.merge(weight, low, carries, master)
    master.view(torch.int16)[::2] = low


def adamw_in_half_precision(weight, low, carries, grad, *others):
    portable.adamw(weight, low, carries, grad.half(), *others)


@pytest.mark.parametrize(
    ("broken", "wrong"),
    [
        ({}, None),
        ({"split": split_without_the_last_word}, "the split"),
        ({"merge": merge_without_the_check}, "the merge"),
        ({"adamw": adamw_in_half_precision}, "the AdamW step"),
    ],
)
def test_the_trial_names_the_kernel_that_is_wrong(broken, wrong):
    kernels = {"split": portable.split, "merge": portable.merge, "adamw": portable.adamw, **broken}
    state = torch.get_rng_state()
    assert first_disagreement(**kernels, device=torch.device("cpu"), tile=2048) == wrong
    assert torch.equal(torch.get_rng_state(), state)
