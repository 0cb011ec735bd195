"""Holds to the reference what a job shares with its baseline, where comparing the two shows nothing."""
