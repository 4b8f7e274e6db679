"""Specialise, compile, cache, launch."""
