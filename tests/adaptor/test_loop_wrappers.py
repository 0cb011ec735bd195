"""What each wrapper of Megatron's training loop changes, and that it passes all else on. No loop is needed."""

import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from mindspeed_npu.megatron.script import loop


@pytest.mark.parametrize("device", ["cpu", "npu", "cuda"])
def test_validation_sees_an_ampere_card_with_ordered_launches_unless_there_is_a_real_one(device, monkeypatch):
    def validate_args(*args, **kwargs):
        return args, kwargs, torch.cuda.get_device_capability(), os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS")

    monkeypatch.delenv("CUDA_DEVICE_MAX_CONNECTIONS", raising=False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: "real")
    monkeypatch.setattr(loop.defaults, "adapt_arguments", adapt := mock.Mock())
    seen = loop.validating(validate_args, device)("args", "defaults", more=1)
    assert seen == (("args", "defaults"), {"more": 1}, *(("real", None) if device == "cuda" else ((8, 0), "1")))
    assert adapt.mock_calls == [mock.call("args")]
    assert loop.naming_architecture(None)() == 8


def test_only_a_loader_without_a_generator_gets_one_with_the_runs_seed():
    build = loop.seeding_apart(lambda data, generator: data and DataLoader(data, generator=generator))
    assert build([1], generator=None).generator.initial_seed() == torch.initial_seed()
    assert build([1], generator=(own := torch.Generator())).generator is own
    assert build(None, generator=None) is None


@pytest.mark.parametrize("has_makefile", [True, False])
def test_only_a_checkout_builds_the_dataset_helpers(tmp_path, has_makefile):
    (tmp_path / ("Makefile" if has_makefile else "helpers.so")).touch()
    with (
        mock.patch("megatron.core.datasets.utils.__file__", str(tmp_path / "utils.py")),
        mock.patch("megatron.core.datasets.utils.compile_helpers") as build,
    ):
        loop.compiling_dataset_helpers(None)()
    assert build.call_count == has_makefile


def test_the_signal_handlers_device_is_stocks_except_over_hccl():
    with mock.patch.object(dist, "get_backend", return_value="gloo"):
        assert loop.naming_npu(lambda *args, **kwargs: (args, kwargs))(1, b=2) == ((1,), {"b": 2})


@pytest.mark.parametrize(
    "change", [{"dtype": torch.float32}, {"is_cpu": True}, {"async_op": True}, {"op": dist.ReduceOp.PRODUCT}], ids=str
)
def test_any_other_reduction_than_of_doubles_on_a_card_is_left_to_torch(change):
    call = SimpleNamespace(
        **{"dtype": torch.float64, "is_cpu": False, "op": dist.ReduceOp.MAX, "async_op": False} | change
    )
    original = mock.Mock()
    assert loop.reducing_doubles(original)(call, call.op, "group", call.async_op) is original.return_value
    original.assert_called_once_with(call, call.op, "group", call.async_op)
