"""What `enable()` changes in Megatron and torch. `table` gathers every row, those of the features included."""
