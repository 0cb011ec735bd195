"""Contracts of the experts."""
