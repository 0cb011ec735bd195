"""Checks of a live run, the cases that they save, and their replay. docs/verifying/watch.md is the manual."""
