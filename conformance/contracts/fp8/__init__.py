"""8-bit floats: the formats, the quantizer, the matmuls, and both layers on them."""
