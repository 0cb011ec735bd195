"""Faults of models."""

from conformance.faults.fault import Fault, Faults

fault = Faults("models", "models")

FAULTS: tuple[Fault, ...] = ()
