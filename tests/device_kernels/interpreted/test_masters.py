"""What the ordinary contracts cannot see of the Triton kernels in the interpreter."""

import mmap
from unittest import mock

import pytest
import torch
from triton.runtime.interpreter import interpreter_builder

from conformance.compare import assert_identical
from mindspeed_npu import MasterAdamW, merge_master, split_master
from mindspeed_npu.backends import kernel_usage, portable_only
from mindspeed_npu.backends.masters import AdamWStep, portable
from mindspeed_npu.backends.masters import triton as backend
from mindspeed_npu.backends.triton_runtime import launching

STEP = AdamWStep(1, 0.1, 0.9, 0.99, 0.0, 0.1)


def random_masters(count):
    bits = torch.randint(-(2**31), 2**31, (count,), generator=torch.Generator().manual_seed(count))
    return bits.int().view(torch.float32)


def test_the_public_names_reach_the_triton_kernels():
    param = torch.ones(5, dtype=torch.bfloat16, requires_grad=True)
    param.grad, before = torch.ones_like(param), kernel_usage()
    merge_master(*split_master(torch.ones(5)))
    MasterAdamW([param]).step()
    served = {use.kernel: use.backend for use in kernel_usage() - before}
    assert served == dict.fromkeys(("masters.split", "masters.merge", "masters.adamw"), "triton")


@pytest.mark.parametrize("count", [1, 15, 16, 17, backend.TILE - 1, backend.TILE + 1, 7 * backend.TILE + 33])
def test_the_residual_is_that_of_the_other_backends(count):
    master = random_masters(count)
    with portable_only():
        expected = split_master(master)
    for name, actual, part in zip(("weight", "residual"), split_master(master), expected, strict=True):
        assert_identical(name, actual, part)


@pytest.mark.parametrize("count", [1, 17, backend.TILE + 15])
def test_nothing_beyond_a_tensor_is_written(count):
    sizes = (count, count, count, -(-count // 16), count, count)
    dtypes = (torch.float32, torch.bfloat16, torch.int16, torch.int16, torch.float32, torch.float32)
    padded = [torch.full((size + 2 * backend.TILE,), 7, dtype=dtype) for size, dtype in zip(sizes, dtypes, strict=True)]
    master, *parts, exp_avg, exp_avg_sq = (tensor[backend.TILE : -backend.TILE] for tensor in padded)
    backend.split(master.copy_(random_masters(count)), *parts)
    backend.adamw(*parts, torch.ones(count), exp_avg, exp_avg_sq, STEP)
    backend.merge(*parts, master)
    assert all((tensor[: backend.TILE] == 7).all() and (tensor[-backend.TILE :] == 7).all() for tensor in padded)
    # With eps at 0, the lanes after the last element hold 0 / 0.
    assert int(parts[2][-1]) & 0xFFFF < 2 ** (count % 16)


def test_offsets_beyond_32_bits(monkeypatch):
    """Runs only the last program of a launch with one for each tile. The memory before it is never touched."""
    start, tail = 2**31 + backend.CHUNK, random_masters(37)
    backend.split(*(torch.zeros(1, dtype=d) for d in (torch.float32, torch.bfloat16, torch.int16, torch.int16)))
    place, size = interpreter_builder.set_grid_idx, interpreter_builder.set_grid_dim
    monkeypatch.setattr(launching, "_INTERPRETED_PROGRAMS", 1)
    monkeypatch.setattr(interpreter_builder, "set_grid_dim", lambda *_: size(start // backend.TILE + 1, 1, 1))
    monkeypatch.setattr(interpreter_builder, "set_grid_idx", lambda *_: place(start // backend.TILE, 0, 0))

    def untouched(count, dtype):
        memory = mmap.mmap(-1, count * dtype.itemsize, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        return torch.frombuffer(memory, dtype=dtype)

    count = start + len(tail)
    master, weight, low = (untouched(count, dtype) for dtype in (torch.float32, torch.bfloat16, torch.int16))
    carries = untouched(-(-count // 16), torch.int16)
    master[start:] = tail
    backend.split(master, weight, low, carries)
    assert_identical("weight", weight[start:], tail.bfloat16(), any_nan=True)
    master[start:] = 0
    backend.merge(weight, low, carries, master)
    assert_identical("master", master[start:], tail)

    grad, exp_avg, exp_avg_sq = (untouched(count, torch.float32) for _ in range(3))
    grad[start:] = 1
    parts = (weight[start:], low[start:], carries[start // 16 :])
    expected = [tensor.clone() for tensor in (*parts, grad[start:], exp_avg[start:], exp_avg_sq[start:])]
    portable.adamw(*expected, STEP)
    monkeypatch.setattr(interpreter_builder, "set_grid_idx", lambda *_: place(start // backend.CHUNK, 0, 0))
    backend.adamw(weight, low, carries, grad, exp_avg, exp_avg_sq, STEP)
    assert_identical("updated weight", weight[start:], expected[0], any_nan=True)
    assert_identical("first moment", exp_avg[start:], expected[4])


@pytest.mark.parametrize(
    ("merge", "message"),
    [(lambda *_: None, "get the merge wrong"), (lambda *_: 1 / 0, "cannot run our master kernels")],
)
def test_a_device_that_fails_the_trial_stops_before_any_weight_changes(monkeypatch, merge, message):
    param = torch.ones(5, dtype=torch.bfloat16, requires_grad=True)
    param.grad = torch.ones_like(param)
    monkeypatch.setattr(backend, "_merge", lambda *tensors: (tensors[-1].zero_(), merge()))
    backend._device_objection.cache_clear()
    with pytest.raises(RuntimeError, match=f"{message}.*MINDSPEED_TRITON=0"):
        MasterAdamW([param], lr=0.5).step()
    assert_identical("weight", param, torch.ones_like(param))


def test_moments_that_share_a_piece_are_updated_in_its_tiles_whatever_their_bits(monkeypatch):
    """As on a card, where small tensors are joined."""
    from mindspeed_npu.backends.masters import triton_packed
    from mindspeed_npu.master_weights import batches, updates

    def together(members, *_):
        return [batches.Batch(list(members))]

    def trained(compress):
        params = [torch.ones(count, dtype=torch.bfloat16, requires_grad=True) for count in (3000, 2048, 4099)]
        optimizer = MasterAdamW(params, compress_state=compress)
        for step in range(3):
            for param in params:
                param.main_grad = torch.linspace(1, 2 + step, len(param))
                param.main_grad[::97] = random_masters(len(param) + step)[: len(param) : 97]
            optimizer.step()
        return optimizer.state_dict()["state"]

    assert triton_packed.objection(torch.device("cpu")) is None
    monkeypatch.setattr(updates, "batches", together)
    monkeypatch.setattr(triton_packed, "drafts_after", spy := mock.Mock(wraps=triton_packed.drafts_after))
    plain, compressed = trained(False), trained(True)
    assert [len(call.args[0].runs) for call in spy.mock_calls] == [3, 3]
    for index, entry in plain.items():
        for name, values in entry.items():
            assert_identical(name, compressed[index][name], values)
