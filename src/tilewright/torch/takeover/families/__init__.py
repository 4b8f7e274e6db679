"""How each family of operators checks a call, lays out its results and plans its launch."""
