"""Which scheme each operand gets, and the scale that delayed scaling picks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mindspeed_ref.fp8.formats import LARGEST
from mindspeed_ref.fp8.quantizer import Scheme


@dataclass(frozen=True)
class Recipe:
    """The `--fp8-*` flags, under their own names."""

    format: str
    recipe: str = "delayed"
    margin: int = 0
    interval: int = 1
    amax_history_len: int = 1
    amax_compute_algo: str = "most_recent"

    def __post_init__(self) -> None:
        _check(self)

    def scheme(self, role: str, axis: int) -> Scheme:
        """For the "input", "weight" or "grad" of a matmul that sums over its `axis`, which is -1 or -2."""
        if self.format == "hif8":
            return Scheme("hif8", target=224.0 if role == "grad" else 15.0)
        format = "e5m2" if self.format == "hybrid" and role == "grad" else "e4m3"
        if self.recipe in ("delayed", "tensorwise"):
            return Scheme(format)
        if self.recipe == "blockwise":
            size, square = 128, role == "weight" or (role, axis) == ("input", -2)
        else:
            size, square = 32, role == "weight" and self.recipe == "mxfp8-32x32"
        tile = (size, size) if square else (1, size) if axis == -1 else (size, 1)
        return Scheme(format, tile, microscaled=self.recipe != "blockwise")


def delayed_scale(recipe: Recipe, role: str, earlier: Sequence[float], own: float) -> Tensor:
    """The scale for a tensor whose amax is `own`, after training calls whose amaxes, over all ranks, were `earlier`."""
    history = [amax for amax in earlier[:: recipe.interval] if 0 < amax < math.inf][-recipe.amax_history_len :]
    if not history or not math.isfinite(own):
        amax = own
    else:
        amax = max(history) if recipe.amax_compute_algo == "max" else history[-1]
    return torch.tensor(amax, dtype=torch.float32) / math.ldexp(LARGEST[recipe.scheme(role, -1).format], -recipe.margin)


def _check(recipe: Recipe) -> None:
    for name, choices in (
        ("format", ("e4m3", "hybrid", "hif8")),
        ("recipe", ("delayed", "tensorwise", "blockwise", "mxfp8", "mxfp8-32x32")),
        ("amax_compute_algo", ("most_recent", "max")),
    ):
        if getattr(recipe, name) not in choices:
            raise ValueError(f"fp8_{name} must be one of {choices}, not {getattr(recipe, name)!r}")
    for name, least, most in (("margin", 0, 64), ("interval", 1, math.inf), ("amax_history_len", 1, math.inf)):
        value = getattr(recipe, name)
        if type(value) is not int or not least <= value <= most:
            raise ValueError(f"fp8_{name} must be an integer from {least} to {most}, not {value!r}")
    if recipe.format == "hif8" and recipe.recipe != "tensorwise":
        raise ValueError(f"fp8_format 'hif8' needs fp8_recipe 'tensorwise', not {recipe.recipe!r}")
