"""The three ways to write a kernel for the catalogue: in the language, in CUDA C++ and in Triton."""
