"""Imported by the fork server: all that is slow to load, but nothing of `mindspeed_npu`."""

from importlib import import_module

from numba.core.registry import cpu_target

for module in (
    "torch",
    "torch._dynamo",
    "megatron.core.models.gpt.gpt_layer_specs",
    "megatron.core.optimizer",
    "conformance.plugin.session",
    "conformance.differentiate",
    "conformance.meters",
    "conformance.report.recorder",
):
    import_module(module)

# Otherwise every process does this before it loads its first cached kernel.
cpu_target.target_context.refresh()
