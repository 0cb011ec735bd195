"""The rows for an accelerator, at the sizes of real models. Their targets of time are set for a CUDA card."""
