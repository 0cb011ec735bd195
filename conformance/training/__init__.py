"""Small GPTs on real Megatron, built inside a rank and compared with stock a step at a time."""

from conformance.training.comparison import compare_with_stock
from conformance.training.description import Layout, Model, Run
from conformance.training.groups import use_layout
from conformance.training.job import Job, enable
from conformance.training.models import transformer_config

__all__ = ["Job", "Layout", "Model", "Run", "compare_with_stock", "enable", "transformer_config", "use_layout"]
