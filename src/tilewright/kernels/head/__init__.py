"""The kernels that run between the matmuls of `linear_cross_entropy`."""
