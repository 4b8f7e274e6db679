"""The array functions' gradients and their operators in PyTorch's graphs, both made from one `Rule` each."""
