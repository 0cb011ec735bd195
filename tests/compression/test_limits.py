"""Both sides of each threshold that decides what is compressed, and when. No value depends on any of them."""

import struct
import threading
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from conformance.contracts.compression.files import sealed
from mindspeed_npu import Compressed, compress, compress_activations
from mindspeed_npu.backends import codec
from mindspeed_npu.compression import activations, holders, side_work
from mindspeed_npu.compression.call_sites import CallSite, Region
from mindspeed_npu.compression.saved import SavedStorage, Tally
from mindspeed_npu.compression.store import store
from mindspeed_npu.master_weights import moments


class Saving(torch.autograd.Function):
    """Saves what `make` returns, which nothing else then holds."""

    @staticmethod
    def forward(ctx, anchor, make):
        ctx.save_for_backward(*make())
        return anchor.clone()


def save(make):
    return Saving.apply(torch.ones(1, requires_grad=True), make)


@pytest.mark.parametrize(
    ("make", "shrinks"),
    [
        (lambda: torch.zeros(256), True),
        (lambda: torch.zeros(511, dtype=torch.bfloat16), False),
        (lambda: torch.zeros(1024, dtype=torch.bool), True),
        (lambda: torch.zeros(1025, dtype=torch.bool), False),
        (lambda: torch.zeros(1024, dtype=torch.float64), False),
        (lambda: torch.from_numpy(torch.zeros(1024).numpy()), False),
    ],
)
def test_a_storage_shrinks_from_a_kibibyte_of_whole_values_on_if_torch_owns_it(make, shrinks):
    with compress_activations() as stats:
        _graph = save(lambda: [make()])
    assert (stats.raw_bytes, stats.stored_bytes < stats.raw_bytes) == (make().nbytes, shrinks)
    assert repr(stats) == f"ActivationStats(raw_bytes={stats.raw_bytes}, stored_bytes={stats.stored_bytes})"


def test_a_storage_that_is_saved_under_two_dtypes_stays_as_it_is():
    with compress_activations() as stats:
        graph = save(lambda: [values := torch.zeros(1024), values.view(torch.bfloat16)])
    assert stats.stored_bytes == stats.raw_bytes == 4096
    assert [each.dtype for each in graph.grad_fn.saved_tensors] == [torch.float32, torch.bfloat16]


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(2).as_subclass(type("Subclass", (torch.Tensor,), {})),
        lambda: torch.ones(2).to_sparse(),
        lambda: torch.ones(2, device="meta"),
        lambda: torch.ones(2)._neg_view(),
        lambda: torch.ones(2, dtype=torch.complex64).conj(),
        lambda: torch._efficientzerotensor(2),
        lambda: torch.ones(2, requires_grad=True),
        lambda: torch.nn.Parameter(torch.ones(2), requires_grad=False)[:1],
    ],
)
def test_each_oddity_alone_keeps_a_tensor_from_counting_as_an_activation(make):
    assert activations._is_activation(torch.ones(2)[:1])
    assert not activations._is_activation(make())


@pytest.mark.parametrize(
    ("count", "largest", "is_negligible"),
    [(32767, 2**30, True), (32768, 2**30, False), (64, 4097, True), (64, 4096, False)],
)
def test_a_small_storage_is_passed_over_beside_one_more_than_16_times_its_size(count, largest, is_negligible):
    storage = SavedStorage(torch.empty(count), CallSite())
    assert storage._is_negligible(Tally(largest_storage=largest)) == is_negligible


@pytest.mark.parametrize(("saves_between", "is_taken"), [(14, True), (15, False)])
def test_a_save_looks_back_at_the_16_latest_storages_and_the_end_of_a_block_at_all(saves_between, is_taken):
    tally, held = Tally(), [torch.zeros(256) for _ in range(saves_between + 2)]
    with activations.compressing(Region(), tally):
        graphs = [save(lambda: held[:-1])]
        del held[0]
        graphs.append(save(lambda: held[-1:]))
        store.finish()
        assert (tally.freed_bytes > 0) == is_taken
    store.finish()
    assert tally.freed_bytes > 0


def test_the_model_waits_once_four_jobs_do():
    done, may_run = [], threading.Event()

    def job():
        assert may_run.wait(60)
        done.append(threading.current_thread().name)

    side_work.finish()
    for _ in range(4):
        side_work.start(job, torch.ones(1), [])
    assert len(side_work._backlog) == 4
    may_run.set()
    side_work.start(job, torch.ones(1), [])
    assert len(side_work._backlog) == 4
    side_work.finish()
    assert done == 5 * ["mindspeed-codec_0"]


@pytest.mark.parametrize(
    ("device", "cores", "overlaps"), [("cpu", {0}, False), ("cpu", {0, 1}, True), ("cuda", {0}, True)]
)
def test_work_runs_on_the_side_where_there_is_room_for_it(monkeypatch, device, cores, overlaps):
    monkeypatch.setattr(side_work.os, "sched_getaffinity", {0: cores}.get)
    assert side_work.can_overlap(torch.device(device)) == overlaps
    monkeypatch.delattr(side_work.os, "sched_getaffinity")
    assert side_work.can_overlap(torch.device(device))


def test_torchs_count_of_holders_is_used_where_there_is_one():
    assert holders.count_holders is vars(torch._C).get("_storage_Use_Count", holders._read_count)
    fields = torch.tensor([-1, -1, 7, -1], dtype=torch.int32)
    assert holders._read_count(fields.data_ptr()) == 7


@pytest.mark.parametrize(("number", "is_plain"), [(0, True), (2, True), (30, True), (3, False), (29, False)])
def test_only_an_untiled_format_of_the_npu_is_plain(number, is_plain):
    tensor = SimpleNamespace(device=SimpleNamespace(type="npu"), format=number)
    with mock.patch.object(torch.ops.npu, "get_npu_format", lambda tensor: tensor.format, create=True):
        assert codec.has_plain_format(tensor) == is_plain


def empty_file(shape, block_bits=9):
    return sealed(struct.pack(f"<4sHBBI{len(shape)}Q", b"MSLC", 1, 0, block_bits, len(shape), *shape))


@pytest.mark.parametrize(
    ("taken", "refused"),
    [
        ([(0, 2**63 - 1)], [(0, 2**63)]),
        ([(0, 1, *[2] * 62)], [(0, *[2] * 63)]),
        ([(0,), 9], [(0,), 8]),
        ([(0,), 24], [(0,), 25]),
    ],
)
def test_a_file_is_read_up_to_each_limit_of_the_format(taken, refused):
    assert Compressed.from_bytes(empty_file(*taken)).to_bytes() == empty_file(*taken)
    with pytest.raises(ValueError, match=r"corrupt (shape|header)"):
        Compressed.from_bytes(empty_file(*refused))


def test_an_empty_tensor_names_the_smallest_block_and_a_compressed_one_prints_no_payload():
    compressed = compress(torch.empty(0, dtype=torch.bfloat16))
    assert compressed.to_bytes() == empty_file((0,))
    assert repr(compressed) == "Compressed(shape=torch.Size([0]), dtype=torch.bfloat16, device=device(type='cpu'))"


@pytest.mark.parametrize(
    ("count", "device", "among", "expected"),
    [
        (1, "cpu", 2**40, True),
        (32768, "meta", 2**40, True),
        (32767, "meta", 2**40, False),
        (8, "meta", 8192, False),
        (8, "meta", 8191, True),
    ],
)
def test_a_card_keeps_a_small_moment_plain_if_it_is_a_1024th_of_the_state_or_less(count, device, among, expected):
    param = torch.empty(count, device=device)
    with mock.patch.object(moments.CompressedMoment, "write"):
        kept = moments.zero_moment(param, True, among), moments.stored_moment(param, param.device, True, among)
    assert [isinstance(moment, moments.CompressedMoment) for moment in kept] == [expected] * 2


def test_a_moments_table_is_fitted_on_the_schedule_and_when_a_piece_has_grown_by_half_a_percent():
    sizes, fitted_at = dict.fromkeys(range(1, 103), 10_000) | {50: 10_049, 60: 10_051}, []

    def compress_with(step, table):
        if not table._fitted:
            table._fitted[None] = fitted_at.append(step)
        return SimpleNamespace(device_nbytes=sizes[step])

    with mock.patch.object(moments, "compress_with", compress_with):
        piece = moments._Piece(1)
        for step in range(2, 103):
            piece.write(step)
    assert fitted_at == [1, 2, 3, 60, 100]


def test_a_compressed_moment_counts_its_bytes_and_starts_with_none():
    values = torch.linspace(0, 1, 100)
    assert moments.zero_moment(values, True).nbytes == 0
    assert moments.stored_moment(values, values.device, True).nbytes == compress(values).nbytes
