"""Contracts of norm + linear, and of recompute."""
