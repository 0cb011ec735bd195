"""Finds the first step, rank, module and tensor at which something is wrong, in any model. It imports no Megatron.

Reports need no torch, which must not be imported before an emulated NPU is in place, so the rest loads on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from conformance.locate.difference import Difference
from conformance.locate.order import Order, Suspect
from conformance.locate.points import ALL, INPUT, INPUT_GRADIENT, OUTPUT, OUTPUT_GRADIENT, Phase, Point

if TYPE_CHECKING:
    from conformance.locate.layouts.layout import Layout
    from conformance.locate.layouts.placement import Piece, Placement
    from conformance.locate.names import Model, Named, NamedParameter, modules, parameters
    from conformance.locate.stock import StockNames
    from conformance.locate.taps import Glance, Glances, Tap, Taps

_ON_FIRST_USE = {
    "layouts.layout": ("Layout",),
    "layouts.placement": ("Piece", "Placement"),
    "names": ("Model", "Named", "NamedParameter", "modules", "parameters"),
    "stock": ("StockNames",),
    "taps": ("Glance", "Glances", "Tap", "Taps"),
}

__all__ = [
    "ALL",
    "INPUT",
    "INPUT_GRADIENT",
    "OUTPUT",
    "OUTPUT_GRADIENT",
    "Difference",
    "Glance",
    "Glances",
    "Layout",
    "Model",
    "Named",
    "NamedParameter",
    "Order",
    "Phase",
    "Piece",
    "Placement",
    "Point",
    "StockNames",
    "Suspect",
    "Tap",
    "Taps",
    "modules",
    "parameters",
]


def __getattr__(name: str) -> object:
    for module, names in _ON_FIRST_USE.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
