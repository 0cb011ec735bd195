"""The contracts, a folder for each area. docs/internals/writing-contracts.md says how to add one."""
