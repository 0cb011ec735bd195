"""What the gate needs of the operating system. Nothing here imports torch."""
