"""Describes kernels by metadata, and chooses one for a set of arguments. It knows no particular kernel."""
