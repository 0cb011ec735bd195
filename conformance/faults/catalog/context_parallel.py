"""Faults of context parallel."""

from conformance.faults.fault import Fault, Faults

fault = Faults("attention", "context_parallel")

FAULTS: tuple[Fault, ...] = ()
