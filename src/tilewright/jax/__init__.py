"""Makes every array function a primitive of JAX's, for `jit`, `grad`, `vmap` and `shard_map`.

It loads at the first call on JAX's arrays, and `calls.py` is the way in. It has no public names.
"""

import tilewright.arrays.frameworks.jax  # noqa: F401  (registers `Quantized` as a pytree)
