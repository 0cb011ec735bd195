"""Faults of router."""

from conformance.faults.fault import Fault, Faults

fault = Faults("models", "router")

FAULTS: tuple[Fault, ...] = ()
