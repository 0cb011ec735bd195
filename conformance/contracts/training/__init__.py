"""Whole models, trained against stock Megatron."""
