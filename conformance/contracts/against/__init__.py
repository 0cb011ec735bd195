"""Probes of a MindSpeed, which run only under `--against`."""
