"""`matmul`, `linear` and `grouped_matmul`, on plain and quantized arrays."""
