"""Contracts of the layers' places in the pipeline."""
