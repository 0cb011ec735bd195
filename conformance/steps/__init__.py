"""When a training step ends, learnt with no help from the script."""

from conformance.steps.counter import Listener, Steps, Update

__all__ = ["Listener", "Steps", "Update"]
