"""Attention for every dtype, layout and target: one algorithm over mma.sync or fused multiply-adds."""
