"""Which devices take the Triton kernels. None of this needs Triton."""

import os
import sys
import types

import pytest

from mindspeed_npu.backends import Kernel, KernelUse, dispatch, kernel_usage, portable_only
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


def test_no_setting_is_the_empty_one_and_the_interpreter_must_be_asked_for(install, monkeypatch):
    install("ascend", setting="interpret")
    monkeypatch.delenv("TRITON_INTERPRET")
    with pytest.raises(RuntimeError, match="TRITON_INTERPRET=1"):
        uses_triton("cpu")
    monkeypatch.setenv("MINDSPEED_TRITON", "1")
    with pytest.raises(RuntimeError, match=r"install triton$"):
        uses_triton("cuda")
    monkeypatch.delenv("MINDSPEED_TRITON")
    assert uses_triton("npu")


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
