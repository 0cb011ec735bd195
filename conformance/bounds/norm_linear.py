"""How far a correct `norm_linear` may be from the exact result, for the output and every gradient.

Statistics and sums are taken in fp32, the variance about the mean. Each `rounded(dtype)` is a place where a known,
correct implementation stores 16 bits: a Llama-style norm rounds before and after the gain, Megatron's rounds one plus
a zero-centred weight, and torch's LayerNorm saves its mean and rstd in the input's dtype.
"""

from collections.abc import Mapping
from math import prod

import torch
from torch import Tensor

from conformance.bounds.arithmetic import Bounded
from conformance.tolerances import WORKING_DTYPE


def norm_linear_bounds(
    inputs: Mapping[str, Tensor | None],
    upstream: Tensor,
    *,
    norm: str,
    eps: float,
    zero_centered_gamma: bool,
    ranks: int = 1,
) -> dict[str, Bounded]:
    """Bounds "output" and each "<input>.grad" of the whole problem, whose weight is cut into `ranks` equal parts.

    Those of the norm's parameters also hold for an exact sum of the ranks' rounded, partial gradients.
    """
    given = {name: Bounded.exact(tensor) for name, tensor in inputs.items() if tensor is not None}
    dtype, shape, weight = upstream.dtype, given["x"].value.shape, given["weight"]
    x, grad = given["x"].moved(_rows), Bounded.exact(upstream).moved(_rows)

    mean = x.mean(1, keepdim=True) if norm == "layer" else None
    centered = x if mean is None else x - mean
    rstd = ((centered * centered).mean(1, keepdim=True) + eps).rsqrt()
    gain = (given["norm_weight"] + 1).rounded(dtype) if zero_centered_gamma else given["norm_weight"]
    normed = ((centered * rstd).rounded(dtype) * gain).rounded(dtype)
    if "norm_bias" in given:
        normed = (normed + given["norm_bias"]).rounded(dtype)
    output = (normed @ weight.transposed()).rounded(dtype)
    if "bias" in given:
        # The accumulator may start from the bias, which then goes through every addition.
        output = (output + given["bias"].rounded(WORKING_DTYPE, shape[-1])).rounded(dtype)

    if mean is not None:
        centered, rstd = x - mean.rounded(dtype), rstd.rounded(dtype)
    unit = (centered * rstd).rounded(dtype)
    grad_normed = summed_over_ranks(grad, weight, ranks, dtype)
    scaled = (grad_normed * gain).rounded(dtype)
    grad_x = scaled - unit * (scaled * unit).mean(1, keepdim=True)
    if mean is not None:
        grad_x = grad_x - scaled.mean(1, keepdim=True)
    grad_x = (grad_x * rstd).rounded(dtype)
    grad_x = Bounded(grad_x.value, grad_x.error.masked_fill(_raw_terms_may_overflow(scaled, x, rstd), torch.inf))

    return {
        "output": output.moved(lambda tensor: tensor.reshape(upstream.shape)),
        "x.grad": grad_x.moved(lambda tensor: tensor.reshape(shape)),
        "norm_weight.grad": _summed((grad_normed * unit).rounded(dtype), dtype, 1),
        "norm_bias.grad": _summed(grad_normed, dtype, 1),
        "weight.grad": (grad.transposed() @ normed).rounded(dtype),
        "bias.grad": grad.sum(0).rounded(dtype),
    }


def _raw_terms_may_overflow(scaled: Bounded, x: Bounded, rstd: Bounded) -> Tensor:
    """Autograd and torch's norms go through the raw rows, which can overflow fp32 where the normalized ones do not.

    They add up to four terms, each a row's sum of `scaled` times at most two factors of x and three of rstd.
    """
    size = torch.nn.functional.pad(x.magnitude, (0, 1), value=1).amax(1, keepdim=True)
    largest = scaled.magnitude.sum(1, keepdim=True) * size**2 * rstd.magnitude.clamp(min=1) ** 3
    return 4 * largest > torch.finfo(WORKING_DTYPE).max


def summed_over_ranks(left: Bounded, right: Bounded, ranks: int, dtype: torch.dtype) -> Bounded:
    """`left @ right` with the contracted axis cut among `ranks`, whose products a collective adds up in `dtype`."""
    width = len(right.value) // ranks
    parts = [slice(rank * width, (rank + 1) * width) for rank in range(ranks)]
    # A product is rounded once itself, and once in each addition that it goes through.
    return _summed(Bounded.stack([left[:, part] @ right[part] for part in parts]), dtype, ranks)


def _summed(terms: Bounded, dtype: torch.dtype, roundings: int) -> Bounded:
    """The sum over axis 0, where each term is in at most `roundings` partial sums that are stored in `dtype`."""
    total = terms.rounded(dtype, roundings).sum(0)
    may_overflow = terms.rounded(dtype, roundings).magnitude.sum(0) > torch.finfo(dtype).max
    return Bounded(total.value, total.error.masked_fill(may_overflow, torch.inf))


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(prod(tensor.shape[:-1]), tensor.shape[-1])
