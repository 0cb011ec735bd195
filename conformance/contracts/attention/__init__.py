"""Contracts of attention, rotary positions and the fused SwiGLU."""
