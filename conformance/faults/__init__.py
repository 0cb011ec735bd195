"""Scores the gate: plants known faults in `mindspeed_npu`, and sees which of the ordinary contracts catches each."""
