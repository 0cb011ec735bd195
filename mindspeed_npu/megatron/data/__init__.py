"""What the flags of datasets and tokenizers do."""
