"""The loops over K, with their synchronization."""
