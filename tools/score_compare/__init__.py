"""Scores `mindspeed-verify compare` on faults from public reports, on small errors, and on legal changes."""
