"""Correct implementations that compute in other ways. Each is a module for `--impl`, and the gate must pass it."""
