"""The built-in models, written from the vendor's documented contracts and from nothing in `mindspeed_npu`.

Arithmetic is done in fp32 and rounded once, when the result is stored. Importing a module registers its models.
"""

from conformance.emulator.models import (
    adamw,
    aten,
    attention,
    dropout,
    fused_collectives,
    grouped,
    hans,
    permute,
    pointwise,
    quant_matmul,
    quantize,
    routing_map,
)

__all__ = [
    "adamw",
    "aten",
    "attention",
    "dropout",
    "fused_collectives",
    "grouped",
    "hans",
    "permute",
    "pointwise",
    "quant_matmul",
    "quantize",
    "routing_map",
]
