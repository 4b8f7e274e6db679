"""How the command line describes a convolution."""

from tilewright.base.errors import ArgumentError
from tilewright.catalog.problems import DTYPE, Option, Problem, Template, register_template
from tilewright.kernels.conv.arguments import ConvArguments, settings_of, window_of
from tilewright.kernels.gemm.epilogue import gating_of
from tilewright.kernels.gemm.problems import EPILOGUE_OPTIONS, epilogue_keywords

_OPTIONS = {
    "dtype": DTYPE,
    "shape": Option("SIZES", "the input's sizes", "32,128,56,56"),
    "layout": Option("LETTERS", "n (row-major) or c (channels-last) for the input and for the weight", "cc"),
    **EPILOGUE_OPTIONS,
    "groups": Option("COUNT", "the number of groups", "1"),
    "filters": Option("SIZES", "the number of filters, and then their taps", "128,3"),
    "stride": Option("SIZES", "one stride, or one for each axis", "1"),
    "padding": Option("SIZES", "one padding, or one for each axis", "0"),
    "dilation": Option("SIZES", "one dilation, or one for each axis", "1"),
}


def _conv(problem: Problem) -> ConvArguments:
    shape, dtype = problem.sizes("shape"), problem.dtype
    if not 1 <= (axes := len(shape) - 2) <= 3:
        raise ArgumentError(f"--shape has {len(shape)} sizes; it must be images, channels and one to three more")
    layout, groups = problem.layout("cc", "cn", "nc", "nn"), problem.number("groups")
    filters, *taps = problem.sizes("filters")
    if not taps:
        given = problem.words["filters"]
        raise ArgumentError(f"--filters is {given!r}; it must be their number and their taps, such as 128,3")
    stride, padding, dilation = problem.sizes("stride"), problem.sizes("padding", least=0), problem.sizes("dilation")
    for name, sizes in (("filters", taps), ("stride", stride), ("padding", padding), ("dilation", dilation)):
        if len(sizes) not in (1, axes):
            raise ArgumentError(f"--{name} has {len(sizes)} sizes for the axes, and --shape has {axes} such axes")
    if shape[1] % groups:
        raise ArgumentError(f"--groups is {groups}, which does not divide the {shape[1]} channels")
    x = problem.array(shape, dtype, layout[0])
    weight = problem.array((filters, shape[1] // groups, *taps * (axes // len(taps))), dtype, layout[1])
    window = window_of(settings_of(stride, padding, dilation, groups), shape, weight.shape)
    keywords = epilogue_keywords(problem, problem.array((filters,), dtype))
    out_shape = window.result_shape(shape, filters, gating_of(keywords["activation"]))
    out = problem.array(out_shape, problem.out_dtype or dtype, "c" if "c" in layout else "n")
    return ConvArguments(x, weight, out, stride=stride, padding=padding, dilation=dilation, groups=groups, **keywords)


register_template(Template(ConvArguments, _conv, _OPTIONS))
