"""When a training step ends, learnt with no help from the script."""

from conformance.steps.counter import Listener, Steps, Update, is_training

__all__ = ["Listener", "Steps", "Update", "is_training"]
