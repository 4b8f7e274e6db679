"""Dtypes, strided views, and the adapters that read arrays of other libraries."""
