"""Every operator gives what it would for contiguous arrays, and writes only its outputs' elements."""

import inspect

import pytest
import torch

import tilewright as tw

from support.matmuls import refused
from support.operators import OPERATORS
from support.placement import DENSE, LAYOUTS, Layout
from support.trials import SIZES, Trial, operators


def test_every_array_function_is_in_the_table():
    """They are the functions that `ops` defines, or that take an array to write to."""
    public = [getattr(tw, name) for name in tw.__all__]
    public += [x for name, x in vars(tw.Quantized).items() if not name.startswith("_")]
    functions = {
        x
        for x in filter(inspect.isfunction, public)
        if x.__module__.startswith("tilewright.ops.") or "out" in inspect.signature(x).parameters
    }
    functions.remove(tw.linear_cross_entropy)  # It takes no `out`, which the table's tests need, and so has its own.
    assert functions == {entry.function for entry in OPERATORS.values()}


@operators(simulator="all")
def test_dense_arrays(everywhere, name):
    Trial(name, everywhere).run()


@operators(cpu="exhaustive", simulator="typical")
def test_odd_sizes(everywhere, name):
    Trial(name, everywhere, (67, 35, 131)).run()


@operators(cpu="typical", simulator="exhaustive")
def test_one_shape_under_changing_pitches_and_offsets(everywhere, name):
    for layout in (DENSE, LAYOUTS["pitched"], LAYOUTS["odd_pitch"], LAYOUTS["offset"], DENSE):
        Trial(name, everywhere, layout=layout).run()


@operators(cpu="typical", simulator="exhaustive")
def test_all_arrays_stepped_transposed_and_reversed(everywhere, name):
    Trial(name, everywhere, layout=Layout(order=(1,), step=3, offset=1, flipped=(0, 1))).run()


@pytest.mark.parametrize("layout", LAYOUTS)
@operators(cpu="exhaustive", simulator="exhaustive", gpu="exhaustive")
def test_each_array_in_each_layout(everywhere, name, layout):
    for odd in Trial(name, everywhere).given():
        Trial(name, everywhere, layout=lambda x, odd=odd: LAYOUTS[layout] if x == odd else DENSE).run()


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), *(pytest.param((x,), marks=pytest.mark.exhaustive) for x in (0, 1))])
@operators(cpu="typical", simulator="exhaustive")
def test_zero_strides(everywhere, name, axes):
    Trial(name, everywhere, layout=Layout(repeated=axes)).run()


@operators(cpu="typical", simulator="exhaustive")
def test_offsets_beyond_32_bits(everywhere, name):
    Trial(name, everywhere, layout=Layout(far=True)).run()


@operators(cpu="exhaustive", simulator="exhaustive", gpu="exhaustive")
def test_offsets_beyond_32_bits_in_each_array(everywhere, name):
    for far in Trial(name, everywhere).given():
        Trial(name, everywhere, layout=lambda x, far=far: Layout(far=x == far)).run()


@operators()
def test_dlpack_with_a_byte_offset(everywhere, name):
    Trial(name, everywhere).run("dlpack")


@operators(lambda entry: entry.function not in (tw.zero_, tw.fill_))
def test_one_array_of_a_known_library_among_unknown_ones(everywhere, name):
    trial = Trial(name, everywhere)
    for known in ([*trial.outputs], *([x] for x in trial.inputs if "." not in x)):
        trial.clear()
        trial.call(trial.given("dlpack") | {part: trial.given()[part] for part in known})
        trial.check()


@operators(gpu=None)
def test_numpy_arrays(everywhere, name):
    Trial(name, everywhere).run("numpy")


@pytest.mark.parametrize("sizes", [(0, *SIZES[1:]), (SIZES[0], 0, SIZES[2]), (*SIZES[:2], 0), (0, 0, 0)], ids=str)
@operators(simulator="exhaustive")
def test_empty_arrays(everywhere, name, sizes):
    if name == "sample" and not sizes[2]:
        with refused(ValueError, "at least one token"):
            tw.sample(torch.empty(sizes[0], 0, device=everywhere), torch.empty(sizes[0], device=everywhere))
    elif sizes[2] or name not in ("amax", "amin", "argmax", "argmin", "cross_entropy", "cross_entropy_each"):
        Trial(name, everywhere, sizes).run()
    elif "cross_entropy" not in name:
        with refused(ValueError, "needs elements"):
            OPERATORS[name].function(torch.empty(sizes[0], 0, device=everywhere), -1)


@operators(cpu="typical", simulator="exhaustive")
def test_one_element(everywhere, name):
    Trial(name, everywhere, (1, 1, 1)).run()


@operators(cpu="exhaustive")
def test_more_batches_than_a_grid_axis_holds(everywhere, name):
    """Padding keeps the batch from merging with the rows. Grouped matmuls and convolutions take many rows instead."""
    rows = 70_000 * 16 if name.startswith(("grouped", "conv")) else 2
    layout = Layout(order=(1,), padding=1)
    Trial(name, everywhere, (rows, 2, 3), layout=layout, batch=(70_000,), dtype=torch.float32).run()
