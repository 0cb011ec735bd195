"""The emulated device's state: its memory, the uses of that memory, the race checker and the counters."""
