"""One run of the gate: its device, settings and subject, and what a contract reports while it runs."""
