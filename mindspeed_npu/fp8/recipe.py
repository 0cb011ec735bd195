"""Which format and which tiles each operand of each matmul gets."""

from dataclasses import dataclass
from typing import Literal

from mindspeed_npu.backends.fp8 import Scheme

Role = Literal["input", "weight", "grad"]

# Of inputs and weights, and of gradients. HiFloat8 aims below its largest value, where its mantissa is wider.
_SCHEMES = {
    "e4m3": (Scheme("e4m3"), Scheme("e4m3")),
    "hybrid": (Scheme("e4m3"), Scheme("e5m2")),
    "hif8": (Scheme("hif8", target=15.0), Scheme("hif8", target=224.0)),
}
# A tile's length along the summed axis, and the operands whose tiles are square. An input is summed over its rows,
# axis -2, only in the weight gradient.
_TILES: dict[str, tuple[int | None, set[tuple[Role, int]]]] = {
    "delayed": (None, set()),
    "tensorwise": (None, set()),
    "blockwise": (128, {("weight", -1), ("weight", -2), ("input", -2)}),
    "mxfp8": (32, set()),
    "mxfp8-32x32": (32, {("weight", -1), ("weight", -2)}),
}
# Far beyond the 32 binades of the widest format, yet no overflow in fp32.
_LARGEST_MARGIN = 64


@dataclass(frozen=True)
class Recipe:
    """The `--fp8-*` flags, under their own names. The last four concern delayed scaling alone."""

    format: str
    recipe: str = "delayed"
    margin: int = 0
    interval: int = 1
    amax_history_len: int = 1
    amax_compute_algo: str = "most_recent"

    def __post_init__(self) -> None:
        _check_choice("fp8_format", self.format, tuple(_SCHEMES))
        _check_choice("fp8_recipe", self.recipe, tuple(_TILES))
        _check_choice("fp8_amax_compute_algo", self.amax_compute_algo, ("most_recent", "max"))
        _check_count("fp8_margin", self.margin, 0)
        _check_count("fp8_interval", self.interval, 1)
        _check_count("fp8_amax_history_len", self.amax_history_len, 1)
        if self.margin > _LARGEST_MARGIN:
            raise ValueError(f"fp8_margin must be at most {_LARGEST_MARGIN}, not {self.margin}")
        if self.format == "hif8" and self.recipe != "tensorwise":
            raise ValueError(f"fp8_format 'hif8' needs fp8_recipe 'tensorwise', not {self.recipe!r}")

    def scheme(self, role: Role, axis: int) -> Scheme:
        """For an operand of a matmul that sums over its `axis`, which is -1 or -2."""
        scheme = _SCHEMES[self.format][role == "grad"]
        length, square = _TILES[self.recipe]
        if length is None:
            return scheme
        breadth = length if (role, axis) in square else 1
        tile = (breadth, length) if axis == -1 else (length, breadth)
        return scheme._replace(tile=tile, microscaled=self.recipe.startswith("mxfp8"))


def _check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def _check_count(name: str, value: object, least: int) -> None:
    if type(value) is not int or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}")
