"""Attention of one new token for each sequence, over a cache that is a ring."""
