"""The flags of lossless compression."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from mindspeed_npu.megatron.flags import Effect, FlagGroup, beyond_last_layer, spell, value
from mindspeed_npu.megatron.protocols.config import Config

_ITEM = re.compile(r"\s*([0-9]+)\s*(?:-\s*([0-9]+)\s*)?")


@dataclass(frozen=True, kw_only=True)
class CompressionFlags(FlagGroup):
    compress_activation: str = value(
        str, "compress what these layers save, such as 1-3,5; 0 means all layers", Effect.SAME_BITS, ""
    )

    def compresses_layer(self, layer_number: int) -> bool:
        """Whether `compress_activation` selects this layer. Numbers are global and start at 1."""
        ranges = parse_layer_ranges(self.compress_activation)
        return ranges is None or any(layer_number in layers for layers in ranges)

    def check(self) -> None:
        parse_layer_ranges(self.compress_activation)

    def model_problems(self, config: Config) -> Iterator[str]:
        last = max((layers[-1] for layers in parse_layer_ranges(self.compress_activation) or ()), default=0)
        yield from beyond_last_layer(self, "compress_activation", last, config)
        if self.compress_activation.strip() and getattr(config, "overlap_moe_expert_parallel_comm", False):
            yield (
                f"{spell('compress_activation')} cannot work with {spell('overlap_moe_expert_parallel_comm')}, "
                "whose schedule runs a layer's parts without the layer"
            )


def parse_layer_ranges(spec: str) -> list[range] | None:
    """Returns the global layer numbers, from 1, that `spec` lists: none for "", and None, meaning all, for "0"."""
    if spec.strip() == "0":
        return None
    return [_parse_item(item, spec) for item in spec.split(",")] if spec.strip() else []


def _parse_item(item: str, spec: str) -> range:
    match = _ITEM.fullmatch(item)
    if not match:
        problem = f"{item!r} is neither a layer number nor a range; write a list like 1-3,5"
    else:
        first, last = int(match[1]), int(match[2] or match[1])
        if 1 <= first <= last:
            return range(first, last + 1)
        problem = "layers count from 1, and 0 alone means all" if first == 0 else f"{item!r} is reversed"
    raise ValueError(f"compress_activation (--compress-activation) is {spec!r}: {problem}")
