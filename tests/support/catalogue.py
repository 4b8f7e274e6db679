"""What the tests know of the catalogue."""

import tilewright as tw

_SQUARE = tw.ArraySpec((256, 256), "bfloat16")

# Every product that a Hopper GPU has, by name.
GPU_PRODUCTS = sorted(x.metadata.name for x in tw.find_kernels(tw.GemmArguments(_SQUARE, _SQUARE, _SQUARE), cc=90))
