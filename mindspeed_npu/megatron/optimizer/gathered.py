"""Megatron's gathered checkpoint: per buffer, flat fp32 masters and moments without the padding between buckets."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from mindspeed_npu.master_weights.checks import require_saved
from mindspeed_npu.megatron.protocols.optimizers import Buffer, DistOptimizer

KEYS = ("param", "exp_avg", "exp_avg_sq")


class Channel(NamedTuple):
    """Carries shards between hosts, holding at most `slice_size` elements a rank on `device`."""

    group: dist.ProcessGroup
    device: torch.device
    slice_size: int

    def gather(self, shard: Tensor, bucket: Tensor | None) -> None:
        """Fills `bucket`, on the ranks that pass one. HCCL has no gather, so every rank receives."""
        for start, size in self._slices(len(shard)):
            received = torch.empty(self.group.size() * size, dtype=torch.float32, device=self.device)
            dist.all_gather_into_tensor(received, shard[start : start + size].to(self.device), group=self.group)
            if bucket is not None:
                for target, row in zip(self._rows(bucket, len(shard), start, size), received.split(size), strict=True):
                    target.copy_(row[: len(target)])
                del row
            del received

    def scatter(self, bucket: Tensor | None, shard: Tensor) -> None:
        """Fills `shard` from the `bucket` of the group's first rank."""
        for start, size in self._slices(len(shard)):
            sent, received = None, torch.empty(size, dtype=torch.float32, device=self.device)
            if bucket is not None:
                rows = self._rows(bucket, len(shard), start, size)
                sent = [torch.nn.functional.pad(row, (0, size - len(row))).to(self.device) for row in rows]
            dist.scatter(received, sent, src=dist.get_global_rank(self.group, 0), group=self.group)
            shard[start : start + size].copy_(received)
            del sent, received

    def _slices(self, count: int) -> list[tuple[int, int]]:
        return [(start, min(self.slice_size, count - start)) for start in range(0, count, self.slice_size)]

    def _rows(self, bucket: Tensor, shard_size: int, start: int, size: int) -> list[Tensor]:
        """Each rank's part of a slice. The bucket lacks its padding, so the last ones may be short or empty."""
        return [bucket[rank * shard_size + start :][:size] for rank in range(self.group.size())]


def _buckets(optimizer: DistOptimizer) -> Iterator[tuple[int, slice, int, dict[Tensor, slice]]]:
    """Per bucket: its buffer's index, its place in the checkpoint, a shard's size, and this rank's parts of a shard."""
    for index, buffer in enumerate(optimizer.buffers):
        start = 0
        for bucket, ranges in zip(buffer.buckets, optimizer.gbuf_ranges[index][_dtypes(buffer)], strict=True):
            parts = {p: slice(r["gbuf_local"].start, r["gbuf_local"].end) for p, r in ranges["param_map"].items()}
            shard_size = len(bucket.grad_data) // buffer.data_parallel_group.size()
            yield index, slice(start, start + bucket.numel_unpadded), shard_size, parts
            start += bucket.numel_unpadded


def _dtypes(buffer: Buffer) -> tuple[torch.dtype, torch.dtype]:
    return buffer.param_dtype, buffer.grad_dtype


def _zero_shards(size: int) -> dict[str, Tensor]:
    return {key: torch.zeros(size, dtype=torch.float32, device="cpu") for key in KEYS}


def gather(optimizer: DistOptimizer, state: dict[Any, Any] | None, channel: Channel) -> None:
    """Fills Megatron's empty gathered `state`, on the ranks that have one."""
    for index, place, shard_size, parts in _buckets(optimizer):
        shards = _zero_shards(shard_size)
        for param, part in parts.items():
            tensors = optimizer._get_main_param_and_optimizer_states(param)
            for key in KEYS:
                shards[key][part] = tensors[key]
        for key in KEYS:
            whole = None if state is None else state[index][_dtypes(optimizer.buffers[index])][key][place]
            channel.gather(shards[key], whole)


def scatter(optimizer: DistOptimizer, tensors: list[dict[str, Tensor]] | None, channel: Channel) -> None:
    """Sets every rank's state from the first rank's `checked_tensors`."""
    for index, place, shard_size, parts in _buckets(optimizer):
        shards = _zero_shards(shard_size)
        for key in KEYS:
            channel.scatter(None if tensors is None else tensors[index][key][place], shards[key])
        for param, part in parts.items():
            optimizer._set_main_param_and_optimizer_states(param, {key: shards[key][part] for key in KEYS})


def checked_tensors(state: dict[Any, Any], buffers: list[Buffer], legacy: bool) -> list[dict[str, Tensor]]:
    """Each buffer's masters and moments, on the host. The `legacy` format has a list of buckets in place of each."""
    if (count := sum(isinstance(key, int) for key in state)) != len(buffers):
        raise ValueError(f"the checkpoint has {count} buffers, and this optimizer has {len(buffers)}")
    checked = []
    for index, buffer in enumerate(buffers):
        dtypes = torch.float32 if legacy else _dtypes(buffer)
        if dtypes not in state[index]:
            raise ValueError(f"buffer {index} was saved for {list(state[index])}, and is now for {dtypes}")
        saved, size = state[index][dtypes], buffer.numel_unpadded
        if not legacy and saved.get("numel_unpadded") != size:
            raise ValueError(f"buffer {index} has numel_unpadded {saved.get('numel_unpadded')}, expected {size}")
        tensors = {key: torch.cat(saved[key]) if legacy else saved.get(key) for key in KEYS}
        for key, tensor in tensors.items():
            require_saved(f"{key} of buffer {index}", tensor, (size,))
        checked.append({key: tensor.detach().cpu() for key, tensor in tensors.items()})
    return checked
