"""Each kind of module that `optimize_` replaces: how it is recognized, and how its calls run."""
