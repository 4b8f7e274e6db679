"""What a grouped matmul needs: its arguments, and its kernels with their tile scheduler."""
