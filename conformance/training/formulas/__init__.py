"""Holds a built job to `mindspeed_ref` where stock Megatron cannot judge it: stock lacks the part, or shares it."""
