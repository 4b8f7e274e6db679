"""Tensor maps: the descriptors that the Tensor Memory Accelerator copies by."""
