"""Contracts of the lossless codec and of activation compression."""
