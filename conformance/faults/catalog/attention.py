"""Faults of attention."""

from conformance.faults.fault import Fault, Faults

fault = Faults("attention", "attention")

FAULTS: tuple[Fault, ...] = ()
