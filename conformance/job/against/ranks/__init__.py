"""What runs inside the ranks, MindSpeed's and stock's. Only they import these modules, which load Megatron."""
