"""PyTorch's operators taken over, and gradients and compilation for the array functions."""
