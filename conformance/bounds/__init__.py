"""Error bounds: each operator's formula, written once more in an arithmetic that carries the legal error along."""

from conformance.bounds.arithmetic import Bounded

__all__ = ["Bounded"]
