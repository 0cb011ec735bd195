"""A short trial of a device's kernels against the portable ones on the host, before they are trusted with weights."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from mindspeed_npu.backends.masters import many, portable
from mindspeed_npu.backends.masters.many import Update
from mindspeed_npu.backends.masters.portable import CARRIES_PER_WORD, AdamWStep

Run = Callable[..., None]

# Around each point where rounding changes, for zeros, subnormals, even and odd weights, infinities and NaNs.
_LOW_HALVES = (0x0000, 0x0001, 0x7FFF, 0x8000, 0x8001, 0xFFFF)
_HIGH_HALVES = (0x0000, 0x007F, 0x3F80, 0x3F81, 0x7F7F, 0x7F80, 0x7FC0, 0x7FFF)
STEP = AdamWStep(number=3, lr=0.125, beta1=0.75, beta2=0.875, eps=0.25, weight_decay=0.5)
# The step's terms are all positive, so nothing cancels. This is several times what its roundings could add up to.
_RELATIVE_ERROR = 2**-18


def first_disagreement(split: Run, merge: Run, adamw: Run, device: torch.device, tile: int) -> str | None:
    """The first result that the kernels get wrong, on two whole tiles and a part of a word. Draws no random number."""
    halves = [(high - sign) * 2**16 + low for sign in (0, 0x8000) for high in _HIGH_HALVES for low in _LOW_HALVES]
    index = torch.arange(2 * tile + 5, device="cpu")
    awkward = torch.tensor(halves, dtype=torch.int32, device="cpu")[index % len(halves)].view(torch.float32)
    parts = _parts(portable.split, awkward)
    if not all(map(same_bits, _parts(split, awkward.to(device)), parts)):
        return "the split"
    for weight in (parts[0], parts[0].flip(0)):
        merged = _master(merge, *(part.to(device) for part in (weight, *parts[1:])))
        if not same_bits(merged, _master(portable.merge, weight, *parts[1:])):
            return "the merge"

    values = 1 + index.float() / len(index)
    close = partial(torch.allclose, rtol=_RELATIVE_ERROR, atol=0)
    for grad in (-values, -values.bfloat16()):
        before = (*_parts(portable.split, values), grad, -values.flip(0), values.roll(7))
        if not all(map(close, _stepped(adamw, before, device), _stepped(portable.adamw, before, index.device))):
            return "the AdamW step"
    return None


def first_of_many(adamw_many: Callable[[Update], None], device: torch.device, chunk: int) -> str | None:
    """As `first_disagreement`, for runs that are aligned and not, and longer and shorter than a chunk."""
    factors = torch.tensor([0.25, 1.5, 0.5, 0], dtype=torch.float32, device="cpu")
    cases = {"clipping": (0.5, None), "unscaling": (1.0, factors), "skipping": (1.0, torch.ones_like(factors))}
    for name, (scale, given) in cases.items():
        results = []
        for kernel, place in ((adamw_many, device), (partial(many.adamw_many, adamw=portable.adamw), factors.device)):
            runs = [run_of(count, place) for count in (chunk + 16, 21, 48, 1)]
            kernel(Update(runs, STEP, scale, None if given is None else given.to(place)))
            on_host = [[tensor.cpu() for tensor in run] for run in runs]
            results.append(torch.cat([t for run in on_host for t in (_master(portable.merge, *run[:3]), *run[3:])]))
        if not torch.allclose(results[0], results[1], rtol=_RELATIVE_ERROR, atol=0):
            return f"{name} in a step of many tensors"
    return None


def run_of(count: int, device: torch.device) -> many.Run:
    values = 1 + torch.arange(1, count + 1, dtype=torch.float32, device="cpu") / (count + 7)
    tensors = (*_parts(portable.split, values), -values, -values.flip(0), values.roll(7))
    return many.Run(*(tensor.to(device, copy=True) for tensor in tensors))


def _parts(split: Run, master: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    weight, low = torch.empty_like(master, dtype=torch.bfloat16), torch.empty_like(master, dtype=torch.int16)
    carries = low.new_empty(-(-len(master) // CARRIES_PER_WORD))
    split(master, weight, low, carries)
    return weight, low, carries


def _master(merge: Run, weight: Tensor, low: Tensor, carries: Tensor) -> Tensor:
    master = torch.empty_like(weight, dtype=torch.float32)
    merge(weight, low, carries, master)
    return master


def _stepped(adamw: Run, before: tuple[Tensor, ...], device: torch.device) -> list[Tensor]:
    """The master and both moments, on the host."""
    tensors = [tensor.to(device, copy=True) for tensor in before]
    adamw(*tensors, STEP)
    weight, low, carries, _, exp_avg, exp_avg_sq = (tensor.cpu() for tensor in tensors)
    return [_master(portable.merge, weight, low, carries), exp_avg, exp_avg_sq]


def same_bits(actual: Tensor, expected: Tensor) -> bool:
    return torch.equal(actual.cpu().view(torch.int16), expected.view(torch.int16))
