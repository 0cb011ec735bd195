"""Reads checkpoints that MindSpeed saved under --reuse-fp32-param.

MindSpeed adds 0x8000 to a master's bits, and keeps the upper half as the weight and the lower as the residual. What
it saves as masters is the memory that held those halves:

- without data parallelism, each parameter's residuals and then its weights;
- with it, two adjacent shards of the weights. The residuals are under `shard_main_param_res`.

Nothing in such a file says how it was cut. So the weights found in it are compared with the model's, which Megatron
loads first, and a file that is read the wrong way is refused.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from mindspeed_npu.megatron.flags import spell

RESIDUALS = "shard_main_param_res"
_OPTION = spell("import_mindspeed_checkpoint")


def _halves(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.int16)


def _joined(weight: Tensor, residual: Tensor) -> Tensor:
    return (torch.stack([residual, weight], dim=1).view(torch.int32).view(-1) - 0x8000).view(torch.float32)


def _holds_weights(saved: Tensor, param: Tensor) -> bool:
    return param.dtype == torch.bfloat16 and torch.equal(_halves(saved)[param.numel() :], _halves(param))


def imported_parameters(masters: list[Tensor], params: list[Tensor], from_mindspeed: bool) -> list[Tensor]:
    """Plain masters, given what was saved for whole parameters without data parallelism."""
    pairs = list(zip(masters, params, strict=True))
    is_split = all(_holds_weights(saved, param) for saved, param in pairs)
    if not from_mindspeed:
        # Only zeros can read the same both ways.
        if is_split and any(saved.any() for saved in masters):
            raise ValueError(f"the masters are in MindSpeed's split form; reading them needs {_OPTION}")
        return masters
    if not is_split:
        raise ValueError(f"{_OPTION} is set, but the masters are not MindSpeed's split form of the model's weights")
    return [_joined(_halves(param), _halves(saved)[: param.numel()]).view(param.shape) for saved, param in pairs]


def imported_buffers(
    tensors: list[dict[str, Tensor]], state: dict[Any, Any], buffers: list[Any], from_mindspeed: bool
) -> list[dict[str, Tensor]]:
    """The plain form of a gathered checkpoint's `tensors`, whoever saved it."""
    split = [index for index, buffer in enumerate(buffers) if buffer.param_dtype == torch.bfloat16]
    if RESIDUALS in state:
        if len(state[RESIDUALS]) != len(buffers):
            raise ValueError(f"{RESIDUALS} has {len(state[RESIDUALS])} entries for {len(buffers)} buffers")
        masters = {i: _from_shards(tensors[i]["param"], state[RESIDUALS][i], buffers[i]) for i in split}
    else:
        places = [(i, param, place) for i in split for param, place in _places(buffers[i])]
        saved = [tensors[i]["param"][place] for i, _, place in places]
        plain = imported_parameters(saved, [param for _, param, _ in places], from_mindspeed)
        if not from_mindspeed:
            return tensors
        masters = {i: torch.zeros_like(tensors[i]["param"]) for i in split}
        for (i, _, place), master in zip(places, plain, strict=True):
            masters[i][place] = master.view(-1)

    plain_tensors = [{**saved, "param": masters.get(i, saved["param"])} for i, saved in enumerate(tensors)]
    restore_ties([(masters[i], plain_tensors[i]) for i in split])
    return plain_tensors


def restore_ties(states: list[tuple[Tensor, dict[str, Any]]]) -> None:
    """Corrects each imported master in place, and replaces the second moment in its state.

    Under --npu-deterministic, MindSpeed takes a unit off some ties, and negates the second moment everywhere else.
    """
    if any((state["exp_avg_sq"] < 0).any() for _, state in states):
        for master, state in states:
            master.view(torch.int32).add_(state["exp_avg_sq"].cpu() > 0)
            state["exp_avg_sq"] = state["exp_avg_sq"].abs()


def _places(buffer: Any) -> Iterator[tuple[Tensor, slice]]:
    """Where each parameter lies in a gathered tensor."""
    start = 0
    for bucket in buffer.buckets:
        for param in bucket.params_list:
            first = start + buffer.param_index_map[param][0] - bucket.offset
            yield param, slice(first, first + param.numel())
        start += bucket.numel_unpadded


def _from_shards(saved: Tensor, residuals: Any, buffer: Any) -> Tensor:
    world_size = buffer.data_parallel_group.size()
    advice = "load the model first, and import at the data-parallel size that saved it"
    if not isinstance(residuals, Tensor) or residuals.element_size() != 2:
        raise ValueError(f"{RESIDUALS} must hold one 16-bit tensor a buffer; converting it changes its bits")
    if residuals.numel() != buffer.numel or world_size == 1:
        raise ValueError(f"{RESIDUALS} does not fit {buffer.numel} elements on {world_size} ranks: {advice}")
    is_saved = torch.zeros(len(saved), dtype=torch.bool, device="cpu")
    for _, place in _places(buffer):
        is_saved[place] = True

    masters, start, by_rank = torch.empty_like(saved), 0, _halves(residuals).view(world_size, -1)
    for bucket in buffer.buckets:
        place, size = slice(start, start + bucket.numel_unpadded), len(bucket.param_data) // world_size
        weights, first = _halves(bucket.param_data), bucket.offset // world_size
        if not _shards_agree(saved[place], is_saved[place], weights.view(world_size, size)):
            raise ValueError(f"the weights saved beside {RESIDUALS} are not the model's: {advice}")
        masters[place] = _joined(weights, by_rank[:, first : first + size].flatten())[: bucket.numel_unpadded]
        start = place.stop
    return masters


def _shards_agree(saved: Tensor, is_saved: Tensor, weights: Tensor) -> bool:
    """Whether each rank's own weights are in its memory: first for rank 0, second for the others, padding aside."""
    size = weights.shape[1]
    for rank, own in enumerate(weights):
        shard, first = slice(rank * size, (rank + 1) * size), size if rank else 0
        found = _halves(saved[shard])[first : first + size]
        known = is_saved[shard].repeat_interleave(2)[first : first + size]
        if not torch.equal(found[known], own[: len(found)][known]):
            return False
    return True
