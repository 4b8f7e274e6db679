"""The kernels of a mixture of experts, apart from its grouped matmuls.

Each token has a *slot* for each expert that it chose. The slots, sorted by expert, are the *rows* of those matmuls.
"""
