"""The numbers that are written out in `driver` and `tma`, beside those that cuda-bindings takes from cuda.h."""

import ast
import inspect
from pathlib import Path

import pytest
from cuda.bindings import driver as cuda

from tilewright import driver, tma
from tilewright.driver import errors, function, memory, pointers, stream


def values(enum, prefix, *names):
    return [int(getattr(enum, prefix + name)) for name in names]


@pytest.mark.parametrize(
    ("ours", "theirs", "prefix"),
    [
        (tma.TensorMapDataType, cuda.CUtensorMapDataType, "DATA_TYPE"),
        (tma.TensorMapInterleave, cuda.CUtensorMapInterleave, "INTERLEAVE"),
        (tma.TensorMapSwizzle, cuda.CUtensorMapSwizzle, "SWIZZLE"),
        (tma.TensorMapL2Promotion, cuda.CUtensorMapL2promotion, "L2_PROMOTION"),
        (tma.TensorMapOOBFill, cuda.CUtensorMapFloatOOBfill, "FLOAT_OOB_FILL"),
        (tma.TensorMapIm2ColWideMode, cuda.CUtensorMapIm2ColWideMode, "IM2COL_WIDE_MODE"),
    ],
)
def test_a_tensor_maps_choice_has_its_code_as_its_position(ours, theirs, prefix):
    names = [member.name.removeprefix(f"{prefix}_") for member in ours]
    assert values(theirs, f"CU_TENSOR_MAP_{prefix}_", *names) == list(range(len(ours)))


def test_result_codes():
    def codes(*names):
        return values(cuda.CUresult, "CUDA_ERROR_", *names)

    ours = [errors.INVALID_VALUE, errors.OUT_OF_MEMORY, errors.NOT_FOUND, errors.NOT_READY, errors.NOT_INITIALIZED]
    assert ours == codes("INVALID_VALUE", "OUT_OF_MEMORY", "NOT_FOUND", "NOT_READY", "NOT_INITIALIZED")
    faults = codes("CONTAINED", "ILLEGAL_ADDRESS", "LAUNCH_TIMEOUT", "ASSERT", "HARDWARE_STACK_ERROR", "INVALID_PC")
    faults += codes("ILLEGAL_INSTRUCTION", "MISALIGNED_ADDRESS", "INVALID_ADDRESS_SPACE", "LAUNCH_FAILED")
    assert {*faults, *codes("TENSOR_MEMORY_LEAK")} == errors._FAULTS
    advised = codes("NOT_INITIALIZED", "NO_BINARY_FOR_GPU", "UNSUPPORTED_PTX_VERSION", "LAUNCH_OUT_OF_RESOURCES")
    assert [*advised, *codes("STREAM_CAPTURE_UNSUPPORTED", "STREAM_CAPTURE_INVALIDATED")] == list(errors._ADVICE)


def test_flags():
    asked = values(cuda.CUpointer_attribute, "CU_POINTER_ATTRIBUTE_", "MEMORY_TYPE", "IS_MANAGED", "DEVICE_ORDINAL")
    assert list(pointers._ATTRIBUTES) == [*asked, cuda.CUpointer_attribute.CU_POINTER_ATTRIBUTE_CONTEXT]
    policies = values(
        cuda.CUclusterSchedulingPolicy, "CU_CLUSTER_SCHEDULING_POLICY_", *map(str.upper, function._POLICIES)
    )
    assert policies == [0, 1, 2]
    for ours, theirs in (
        (pointers._HOST_MEMORY, cuda.CUmemorytype.CU_MEMORYTYPE_HOST),
        (memory._PORTABLE_AND_MAPPED, cuda.CU_MEMHOSTALLOC_PORTABLE | cuda.CU_MEMHOSTALLOC_DEVICEMAP),
        (memory._ATTACH_GLOBAL, cuda.CUmemAttach_flags.CU_MEM_ATTACH_GLOBAL),
        (stream._NON_BLOCKING, cuda.CUstream_flags.CU_STREAM_NON_BLOCKING),
        (stream._DISABLE_TIMING, cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING),
        (stream.LEGACY_DEFAULT, cuda.CU_STREAM_LEGACY),
    ):
        assert ours == int(theirs)


def test_every_function_that_is_called_by_name_exists():
    texts = [
        node.value
        for package in (driver, tma)
        for path in Path(inspect.getfile(package)).parent.glob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    ]
    names = {x for x in texts if x.isidentifier() and x[:2] == "cu" and x[2].isupper()}
    assert len(names) > 40
    assert [name for name in names if not hasattr(cuda, name)] == []
