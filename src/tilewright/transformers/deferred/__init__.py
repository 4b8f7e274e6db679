"""Masks and logits that are computed only if code other than a fused block reads them."""
