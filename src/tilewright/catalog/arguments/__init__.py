"""An arguments class for each operation. Building one checks the values, and puts them as kernels take them."""
