"""What the flags of the architecture do."""
