"""Wraps torch_npu's kernels in torch's dispatcher, and finds the model that gives each its values."""
