"""The array functions: check arguments, allocate the result, ask the catalog."""
