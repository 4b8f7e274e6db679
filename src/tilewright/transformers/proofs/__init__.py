"""Finds out what a module computes, and notices when that may have changed."""
