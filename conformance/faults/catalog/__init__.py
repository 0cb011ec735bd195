"""The faults, one module a feature. Most are real ones, from MindSpeed's source and history or from public reports."""

from conformance.faults.catalog import (
    attention,
    compression,
    context_parallel,
    experts,
    master_weights,
    models,
    moe_block,
    norm_linear,
    param_sync,
    pipeline,
    router,
    transformers,
    uses,
)

_MODULES = (
    compression,
    master_weights,
    experts,
    moe_block,
    norm_linear,
    param_sync,
    attention,
    context_parallel,
    models,
    router,
    pipeline,
    transformers,
    uses,
)
FAULTS = tuple(fault for module in _MODULES for fault in module.FAULTS)
