"""Conversions to and from `Quantized`."""
