"""Importing this calls `enable()`, for frameworks that load a plugin by its name."""

from mindspeed_npu.transformers import enable

enable()
