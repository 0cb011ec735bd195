"""Reads optimizer state that MindSpeed, TransformerEngine or stock Megatron stored by position.

Nothing in such a file says in which order its parameters lie, how they were padded, or whether its masters are
MindSpeed's split memory. So each known way is tried against the model's weights, which Megatron loads first.
"""
