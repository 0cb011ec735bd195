"""Contracts of context parallelism. Its oracle is the same computation on whole sequences."""
