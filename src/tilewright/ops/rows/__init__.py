"""The functions of rows: reductions, softmax, norms and losses."""
