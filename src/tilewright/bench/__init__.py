"""Checks and times Tilewright beside its peers."""
