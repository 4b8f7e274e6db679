"""The parts that tensor-core kernels are built from. They know nothing of any one kernel's operands or schedule.

`loaders` bring operand tiles from global memory to `stages` in shared memory, under the barriers of a `pipeline`.
The instructions in `mma` multiply them, and `stores` write the results out.
"""
