"""What a grouped matmul needs: its arguments, its tile scheduler and its kernels."""
