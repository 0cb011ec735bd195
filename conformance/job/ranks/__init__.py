"""What runs inside the ranks. Only they import these modules, which load Megatron."""
