"""What a matmul needs for quantized operands and results."""
