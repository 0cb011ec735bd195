"""Parameter sync, as a function and inside Megatron."""
