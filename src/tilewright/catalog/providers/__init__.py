"""The three ways to write a kernel for the catalog: in the language, in CUDA C++ and in Triton."""
