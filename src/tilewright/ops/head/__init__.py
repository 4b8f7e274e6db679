"""`linear_cross_entropy`: a language model's head and its loss, as one operator."""
