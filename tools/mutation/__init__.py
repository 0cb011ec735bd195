"""Mutation testing of `mindspeed_npu`, with mutmut's operators. docs/mutation.md has the method."""
