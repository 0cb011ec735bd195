"""Ranks pair up their reports on replicas by series and number, so each chunk and kind needs a series of its own."""

from types import SimpleNamespace
from unittest import mock

from mindspeed_npu import observers
from mindspeed_npu.megatron import observed


def test_each_chunk_and_kind_counts_its_own_steps():
    group = mock.Mock(size=lambda: 2)
    buffers = [SimpleNamespace(data_parallel_group=group)]
    chunks = [SimpleNamespace(buffers=buffers, expert_parallel_buffers=buffers, tp_group=group) for _ in range(2)]
    with mock.patch.object(observers, "announce") as announce:
        for chunk in 2 * chunks:
            observed._announcing_replicas(lambda chunk: None)(chunk)
    reports = [(call.args[1]["series"], call.args[1]["number"]) for call in announce.call_args_list]
    first, second = dict(reports[:6]), dict(reports[6:])
    assert len(first) == 6
    assert second == {series: number + 1 for series, number in first.items()}
