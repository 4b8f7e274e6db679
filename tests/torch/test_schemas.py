"""The takeover's entries beside ATen's schemas, and our own operators under `opcheck`."""

import inspect

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves, tree_map_only

import tilewright as tw
from tilewright.ops.matmul.straight_through import quantizing_linear
from tilewright.torch.takeover import families
from tilewright.torch.takeover.entries import Form, schema_of
from tilewright.torch.takeover.families import overloads

from support.gradients import ROW_FUNCTIONS, leaves, row_case
from support.opinfo import operator_of

ENTRIES = families.entries()


def inputs_of(schema):
    return [x for x in schema.arguments if not x.is_out]


def default_of(argument):
    return argument.default_value if argument.has_default_value() else inspect.Parameter.empty


def test_every_entry_has_an_overload():
    assert [x.name for x in ENTRIES if f"aten::{x.name}" not in overloads()] == []


def test_every_form_has_its_entrys_keywords_and_defaults():
    """The dispatcher leaves out the arguments that equal their defaults, and one reader serves all the forms."""

    def calling(schema):
        return [(str(x.real_type), x.kwarg_only and x.name, default_of(x)) for x in inputs_of(schema)]

    for name, overload in overloads().items():
        ours, theirs = calling(schema_of(overload.entry.name)), calling(operator_of(name)._schema)
        assert [x[:2] for x in ours] == [x[:2] for x in theirs], name
        assert all(x == y or y[2] is inspect.Parameter.empty for x, y in zip(ours, theirs, strict=True)), name


def test_every_form_writes_and_returns_what_its_schema_says():
    for name, overload in overloads().items():
        schema = operator_of(name)._schema
        aliased = [x for x in schema.arguments if x.alias_info]
        written = {Form.FUNCTIONAL: (), Form.IN_PLACE: (schema.arguments[0].name,), Form.OUT: overload.outputs}
        assert tuple(x.name for x in aliased) == written[overload.form], name
        assert all(x.alias_info.is_write and x.kwarg_only == (overload.form is Form.OUT) for x in aliased), name
        returned = [x.alias_info and x.alias_info.before_set for x in schema.returns]
        assert returned == ([x.alias_info.before_set for x in aliased] or [None] * len(returned)), name
        assert {str(x.type) for x in schema.returns} == {"Tensor"}, name


def test_every_reader_takes_its_schemas_arguments_with_their_defaults():
    for entry in ENTRIES:
        arguments, signature = inputs_of(schema_of(entry.name)), inspect.signature(entry.read)
        for given in (arguments, [x for x in arguments if not x.has_default_value()]):
            signature.bind(*[x for x in given if not x.kwarg_only], **{x.name: x for x in given if x.kwarg_only})
        bound = signature.bind(
            *[x for x in arguments if not x.kwarg_only], **{x.name: x for x in arguments if x.kwarg_only}
        )
        for parameter, x in bound.arguments.items():
            if not isinstance(x, tuple | dict) and x.has_default_value():
                expected = None if x.default_value == [] else x.default_value  # both mean every axis
                assert signature.parameters[parameter].default == expected, (entry.name, x.name)
        if entry.plain >= 0:
            assert [str(x.type) for x in arguments if not x.has_default_value()] == ["Tensor"] * entry.plain


class Recorder(torch.fx.Interpreter):
    """Runs a graph, and keeps the arguments of each call of our operators."""

    def call_function(self, target, args, kwargs):
        if getattr(target, "namespace", None) == "tilewright":
            self.calls.append((target, args))
        return super().call_function(target, args, kwargs)


def calls_of(function, inputs):
    def step(*inputs):
        results = tree_leaves(function(*inputs))
        needed = [x for x in inputs if x.requires_grad]
        return torch.autograd.grad(results, needed, list(map(torch.ones_like, results))) if needed else results

    recorder = Recorder(make_fx(step)(*inputs))
    recorder.calls = []
    with torch.no_grad():
        recorder.run(*inputs)
    return recorder.calls


def programs(device):
    """Functions and their inputs, which between them reach every operator."""
    rows, groups = tw.QuantFormat("int8", (1, -1)), tw.QuantFormat("int4", (1, 4), zero_points=True)
    x, w, bias, experts, image = leaves(device, (4, 8), (6, 8), (6,), (2, 8, 6), (1, 2, 4, 4), dtype=torch.float32)
    yield from ((ROW_FUNCTIONS[name][0], row_case(name, device, (3, 5))[2]) for name in ROW_FUNCTIONS)
    yield lambda x, w, bias: tw.linear(x, w, bias, activation="swiglu"), (x, w, bias)
    yield lambda x, w: tw.matmul(x, w.T, activation="relu"), (x, w)
    q, k, v, sinks = leaves(device, (2, 4, 5, 8), (2, 2, 7, 8), (2, 2, 7, 8), (4,), dtype=torch.float32)
    yield lambda q, k, v: tw.attention(q, k, v, causal=True), (q, k, v)
    yield lambda q, k, v, x: tw.attention(q, k, v, window=(2, 1), sinks=x, return_lse=True), (q, k, v, sinks)
    yield lambda x, w: tw.elementwise(lambda a, b: a + b)(x, w[:4]), (x, w)
    (head,) = leaves(device, (32, 8), dtype=torch.float32)  # Its logits have no padding, which is left unwritten.
    yield tw.linear_cross_entropy, (x, head, torch.arange(4, device=device))
    yield tw.rope, (q, *torch.ones(2, 5, 4, device=device))
    yield tw.grouped_matmul, (x, experts, torch.tensor([1, 4], dtype=torch.int32, device=device))
    yield lambda x, w, bias: tw.linear(x, tw.quantize(w, groups), bias), (x, w.detach(), bias)
    yield lambda x, w: quantizing_linear(x, tw.quantize(w, rows), None, rows), (x, w.detach())
    yield lambda x: tw.topk(x, 3)[0], (x,)
    x, w, image = (each.detach() for each in (x, w, image))
    yield lambda x: (tw.argmax(x, 1), tw.argmin(x)), (x,)
    yield lambda x, u: tw.sample(x, u, temperature=u, top_k=3, top_p=0.9), (x, torch.full((4,), 0.5, device=device))
    yield lambda x: tw.quantize(x, groups).dequantize(), (x,)
    yield lambda x, w: tw.linear(x, tw.quantize(w, rows), quantize=rows).values, (x, w)
    yield lambda image: tw.conv(image, image[:, :, :3, :3], padding=1), (image,)


@pytest.mark.parametrize(
    "checks",
    [
        pytest.param(("test_schema", "test_autograd_registration", "test_faketensor"), id="eager"),
        pytest.param(("test_aot_dispatch_dynamic",), id="compiled", marks=pytest.mark.exhaustive),
    ],
)
def test_opcheck_passes_every_operator(device, checks):
    calls = [call for program in programs(device) for call in calls_of(*program)]
    defined = {x for x in torch._C._dispatch_get_all_op_names() if x.startswith("tilewright::")}
    unreachable = {"tilewright::argmax_backward", "tilewright::argmin_backward"}
    assert {operator.name() for operator, _ in calls} == defined - unreachable
    for operator, args in calls:
        if operator.name().endswith("_backward"):  # there is no second derivative
            args = tree_map_only(torch.Tensor, torch.detach, args)
        assert set(torch.library.opcheck(operator, args, test_utils=checks).values()) == {"SUCCESS"}, operator
