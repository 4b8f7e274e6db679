"""Attention on Hopper, through TMA and wgmma."""
