"""The fused blocks of a transformer, on a model's own parameters. Each stage is one node of the autograd graph."""
