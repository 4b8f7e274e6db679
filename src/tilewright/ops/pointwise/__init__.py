"""The functions of single elements."""
