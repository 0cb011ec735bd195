"""The contracts, a folder for each area. docs/writing-contracts.md says how to add one."""
