"""Specialize, compile, cache, launch."""
