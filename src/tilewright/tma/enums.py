"""The choices that a tensor map offers. Members are named as in cuda.core, and each equals its string.

Each enum lists its members in the order of their values in cuda.h.
"""

import enum


class TensorMapDataType(enum.StrEnum):
    """How the copy treats an element. The FTZ types flush subnormals, and the TF32 types round a load."""

    UINT8 = "uint8"
    UINT16 = "uint16"
    UINT32 = "uint32"
    INT32 = "int32"
    UINT64 = "uint64"
    INT64 = "int64"
    FLOAT16 = "float16"
    FLOAT32 = "float32"
    FLOAT64 = "float64"
    BFLOAT16 = "bfloat16"
    FLOAT32_FTZ = "float32_ftz"
    TFLOAT32 = "tfloat32"
    TFLOAT32_FTZ = "tfloat32_ftz"


class TensorMapInterleave(enum.StrEnum):
    """The bytes in a slice of channels, for layouts such as NC/8HWC8."""

    NONE = "none"
    INTERLEAVE_16B = "16B"
    INTERLEAVE_32B = "32B"


class TensorMapSwizzle(enum.StrEnum):
    """The span within which 16-byte chunks are permuted in shared memory."""

    NONE = "none"
    SWIZZLE_32B = "32B"
    SWIZZLE_64B = "64B"
    SWIZZLE_128B = "128B"


class TensorMapL2Promotion(enum.StrEnum):
    """The size of the requests that fill the L2 cache."""

    NONE = "none"
    L2_64B = "64B"
    L2_128B = "128B"
    L2_256B = "256B"


class TensorMapOOBFill(enum.StrEnum):
    """What a load gives for elements outside the array."""

    NONE = "zero"
    NAN_REQUEST_ZERO_FMA = "nan"


class TensorMapIm2ColWideMode(enum.StrEnum):
    """Whether a wide copy moves `pixels_per_column` pixels, or 128."""

    W = "W"
    W128 = "W128"
