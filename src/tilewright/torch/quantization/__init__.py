"""Quantized arrays in PyTorch: their place in graphs, and linear layers that hold them."""
