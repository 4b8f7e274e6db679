"""The loop that `generate` takes in an optimized model."""
