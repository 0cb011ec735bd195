"""Faults of pipeline."""

from conformance.faults.fault import Fault, Faults

fault = Faults("models", "pipeline")

FAULTS: tuple[Fault, ...] = ()
