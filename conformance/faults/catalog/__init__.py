"""The faults, one module a feature. Most are real ones, from MindSpeed's source and history or from public reports."""

from conformance.faults.catalog import compression, experts, master_weights, norm_linear, param_sync

FAULTS = (*compression.FAULTS, *master_weights.FAULTS, *experts.FAULTS, *norm_linear.FAULTS, *param_sync.FAULTS)
