"""How the emulator gets into a process: an import hook, and what that hook runs when torch_npu is imported."""
