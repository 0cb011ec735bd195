"""What the flags of the layers' places in the pipeline do."""
