"""The gate: contracts that hold an implementation to `mindspeed_ref`, and the machinery that runs them.

Importing this package loads nothing else, because the emulated NPU has to be in place before torch is imported.
"""
