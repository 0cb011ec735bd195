"""What the flags of context parallelism do."""
