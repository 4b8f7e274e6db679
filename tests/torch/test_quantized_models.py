"""`quantize_`, and quantizing under `torch.compile`."""

import copy
import io
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tilewright as tw
from tilewright import QuantFormat
from tilewright.torch import quantize_

from support.matmuls import assert_equal, exact, refused
from support.quantizing import assert_quantizes, dequantized

ROWS, GROUPS = QuantFormat("int8", (1, -1)), QuantFormat("int4", (1, 32), zero_points=True)
BLOCKS, TILES = QuantFormat("float8_e4m3fn", (1, 128)), QuantFormat("float8_e4m3fn", (128, 128))


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def mlp(device="cpu"):
    return nn.Sequential(nn.Linear(160, 160), nn.ReLU(), nn.Linear(160, 48)).to(device, torch.bfloat16)


def inputs(device="cpu"):
    return torch.randn(2, 3, 160).to(device, torch.bfloat16)


@pytest.mark.parametrize(("weights", "activations"), [(ROWS, None), (GROUPS, None), (TILES, BLOCKS)], ids=str)
def test_a_layer_multiplies_by_its_quantized_weight(device, weights, activations):
    model, x = mlp(device), inputs(device)
    original = model[0]
    assert quantize_(model, weights, activations=activations) == ["0", "2"]
    assert_quantizes(weight := model[0].weight.quantized(), original.weight)
    assert model[0].bias is original.bias and (model[2].in_features, model[2].out_features) == (160, 48)
    factor = exact(x) if activations is None else dequantized(tw.quantize(x, activations))
    expected = F.linear(factor, dequantized(weight), exact(original.bias))
    assert model[0](x).dtype == x.dtype
    torch.testing.assert_close(exact(model[0](x)), expected, rtol=2**-7, atol=0.01)


def test_include_and_exclude_take_names_parents_and_patterns():
    def swapped(**keywords):
        return quantize_(nn.ModuleDict({"first": mlp(), "second": mlp()}), ROWS, **keywords)

    assert swapped(include="first") == ["first.0", "first.2"]
    assert swapped(exclude=["*.2", "first.0"]) == ["second.0"]
    assert swapped(include=("*.0",), exclude="second") == ["first.0"]
    assert swapped(include=iter(["first"]), exclude=frozenset(["*.2"])) == ["first.0"]


def test_tied_weights_stay_tied_and_one_that_an_embedding_shares_stays_unless_included():
    model = nn.ModuleDict({"a": mlp()[0], "b": mlp()[0], "head": mlp()[0], "words": nn.Embedding(160, 160)})
    model["again"], model.b.weight, model.words.weight = model.a, model.a.weight, model.head.weight
    assert quantize_(model, ROWS) == ["a", "b", "again"]
    assert model.a.weight is model.b.weight and model.a is model.again and model.a.bias is not model.b.bias
    assert quantize_(model, ROWS, include="head") == ["head"] and model.words.weight.dtype == torch.bfloat16


def test_a_state_dict_comes_back_through_torch_and_safetensors(device):
    safetensors = pytest.importorskip("safetensors.torch")
    model, x = mlp(device), inputs(device)
    quantize_(model, GROUPS)
    torch.save(model.state_dict(), file := io.BytesIO())
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    quantize_(other := mlp(device), GROUPS)
    other.load_state_dict(safetensors.load(safetensors.save(model.state_dict())))
    quantize_(empty := mlp("meta"), GROUPS)
    empty.load_state_dict(state, assign=True)
    for each in (other, empty, copy.deepcopy(model)):
        assert torch.equal(each(x), model(x))


@pytest.mark.parametrize(
    ("saved", "words"),
    [
        ({"weights": QuantFormat("int8", (1, 100))}, r"0.weight was saved as .*\(1, 100\)"),
        ({"weights": QuantFormat("int8", (1, 128)), "scale_dtype": "float16"}, "scales was saved as torch.float16"),
        ({"weights": QuantFormat("int8", (1, 128)), "activations": ROWS}, "the model has activations=None"),
        (None, "0.weight is not quantized"),
    ],
)
def test_a_state_of_another_format_is_refused(saved, words):
    quantize_(model := mlp(), QuantFormat("int8", (1, 128)))
    other, before = mlp("meta"), model[0].weight.values.clone()
    if saved:
        quantize_(other, **saved)
    with pytest.raises(RuntimeError, match=words):
        model.load_state_dict(other.to_empty(device="cpu").state_dict(), strict=False)
    assert torch.equal(model[0].weight.values, before)


def test_a_state_needs_the_same_activations_if_it_records_them():
    for model, activations in ((saved := mlp(), ROWS), (same := mlp(), ROWS), (weights_only := mlp(), None)):
        quantize_(model, ROWS, activations=activations)
    with pytest.raises(RuntimeError, match=r"0\.weight was saved with activations=None"):
        same.load_state_dict(weights_only.state_dict())
    same.load_state_dict(saved.state_dict())
    assert torch.equal(same(x := inputs()), saved(x))


def test_adapters_stay_trainable_and_only_their_base_layers_are_swapped():
    model = nn.ModuleDict({"base_layer": nn.Linear(8, 8), "lora_A": mlp(), "lora_B": nn.Linear(2, 8), "other": mlp()})
    model.adapter_layer_names = ("other",)
    assert quantize_(model, ROWS) == ["base_layer"]
    assert model.lora_A[0].weight.requires_grad
    with refused(ValueError, r"lora_B.*\(part of an adapter\)"):
        quantize_(model, ROWS)


def test_the_arrays_follow_the_device_and_not_the_dtype(device):
    quantize_(model := mlp(), TILES)
    before = dequantized(model[0].weight.quantized())
    weight = model.to(device, torch.float16).double().type(torch.float32)[0].weight
    assert (weight.values.dtype, weight.scales.dtype) == (torch.float8_e4m3fn, torch.float32)
    assert weight.values.device.type == device and torch.equal(dequantized(weight.quantized()), before)
    assert model.to("meta")[0].weight.scales.is_meta


def test_gpt2s_conv1d_is_a_transposed_linear_layer():
    convolution = pytest.importorskip("transformers.pytorch_utils").Conv1D(48, 160).bfloat16()
    quantize_(model := nn.Sequential(convolution), ROWS)
    assert_quantizes(model[0].weight.quantized(), convolution.weight.T)
    torch.testing.assert_close(model(x := inputs()), convolution(x), rtol=0, atol=0.02)


def test_pytorchs_own_encoder_calls_the_swapped_layers():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(160, 2, 48, batch_first=True), 1).bfloat16().eval()
    x, padding = inputs(), torch.zeros(2, 3, dtype=torch.bool)
    expected = model(x)
    assert quantize_(model, ROWS) == ["layers.0.linear1", "layers.0.linear2"]
    torch.testing.assert_close(model(x, src_key_padding_mask=padding), expected, rtol=0.03, atol=0.05)
    with refused(TypeError, "a quantized weight has been passed to linear"):
        F.linear(x, model.layers[0].linear1.weight)


def test_autocast_is_followed():
    quantize_(model := mlp().float(), ROWS)
    with torch.autocast("cpu"):
        assert model(inputs().float()).dtype == model(inputs().half()).dtype == torch.bfloat16
        assert model[0](inputs().double()).dtype == torch.float64


def test_after_a_refusal_the_model_is_as_it_was():
    model = mlp()
    layers = list(model)
    model[2].weight[0, 0] = torch.nan
    hooked = mlp()
    hooked[2].register_forward_hook(print)
    masked = mlp()
    masked[2].register_buffer("mask", torch.ones(3))
    masked[2].gain = nn.Parameter(torch.ones(3))
    for call, builtin, words in (
        (lambda: quantize_(model, ROWS), ValueError, "cannot quantize 2: its weight holds NaN"),
        (lambda: quantize_(model, ROWS, exclude="head"), ValueError, "exclude has 'head', which matches no"),
        (lambda: quantize_(model, ROWS, include=[0]), TypeError, "include holds 0"),
        (lambda: quantize_(model, "int8"), TypeError, "weights is of type str"),
        (lambda: quantize_(model, ROWS, activations=True), TypeError, "activations is of type bool"),
        (lambda: quantize_(model, ROWS, scale_dtype=torch.int8), TypeError, "scale_dtype is int8"),
        (lambda: quantize_(model[0], ROWS), ValueError, "itself a linear layer"),
        (lambda: quantize_(model.state_dict(), ROWS), TypeError, "model is of type OrderedDict"),
        (lambda: quantize_(hooked, ROWS), ValueError, "2 has hooks"),
        (lambda: quantize_(masked, ROWS), ValueError, "2 also holds gain, mask"),
    ):
        with refused(builtin, words):
            call()
    assert list(model) == layers


def test_torch_compile_needs_no_graph_break(device):
    def function(x, weight):
        q, summed = tw.add_rms_norm(x, x, weight, quantize=ROWS)
        return tw.quantize(summed, GROUPS).mT.dequantize(), q

    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in (5, 9):
        x = torch.randn(rows, 160).to(device, torch.bfloat16)
        (ours, q), (expected, eager) = compiled(x, x[0].clone()), function(x, x[0])
        assert torch.equal(ours, expected) and ours.stride() == expected.stride()
        assert (q.shape, q.dtype, q.format) == (eager.shape, eager.dtype, ROWS)
        assert_equal(dequantized(q), dequantized(eager))


@pytest.mark.parametrize("finish", [tw.Quantized.dequantize, lambda q: tw.linear(q, q)], ids=["dequantize", "linear"])
def test_the_planner_is_not_traced_after_a_graph_break(device, finish):
    def function(x):
        q = tw.quantize(x, ROWS)
        torch._dynamo.graph_break()
        return finish(q)

    torch.compiler.reset()
    compiled, frames = torch.compile(function, backend="aot_eager"), torch._dynamo.utils.counters["frames"]
    before = frames["total"]
    for rows in (3, 5):
        x = torch.randn(rows, 160).to(device, torch.bfloat16)
        assert torch.equal(compiled(x), function(x))
    assert frames["total"] - before < 50


def test_a_swapped_model_compiles(device):
    quantize_(model := mlp(device), TILES, activations=BLOCKS)
    assert torch.equal(torch.compile(model, fullgraph=True, backend="aot_eager")(x := inputs(device)), model(x))


def test_finding_nothing_to_swap_is_an_error_that_names_what_was_skipped():
    quantize_(done := mlp(), ROWS)
    tied = nn.ModuleDict({"head": nn.Linear(8, 8), "words": nn.Embedding(8, 8)})
    tied.head.weight = tied.words.weight
    for model, keywords, words in (
        (done, {}, r"0, 2 \(already quantized\)"),
        (nn.Sequential(*[type("Own", (nn.Linear,), {})(8, 8)] * 5), {}, r"0, 1, 2 and 2 more \(Own, a subclass"),
        (tied, {}, r"head \(tied"),
        (mlp(), {"include": "0", "exclude": "0"}, r"0 \(excluded\); 2 \(not included\)"),
        (nn.ReLU(), {}, "has no nn.Linear"),
    ):
        with refused(ValueError, f"no layer to quantize.*{words}"):
            quantize_(model, ROWS, **keywords)


def test_a_weight_stands_for_the_models_dtype():
    quantize_(model := mlp(), ROWS)
    assert model[0].weight.quantized().dequantize().dtype == torch.bfloat16
    assert model.half().cpu()[0].weight.quantized().dequantize().dtype == torch.float16


def test_using_a_weight_as_a_tensor_says_to_exclude_its_layer():
    quantize_(model := mlp(), ROWS)
    weight, x = model[0].weight, torch.ones(160, 160)
    for use in (lambda: weight @ x, lambda: x @ weight, lambda: setattr(model[0], "weight", nn.Parameter(x))):
        with refused(TypeError, "exclude of quantize_"):
            use()
    with pytest.raises(AttributeError, match=r"has no size.*exclude of quantize_"):
        weight.size()
    assert model[0].weight is weight


def test_a_plain_model_refuses_a_quantized_state_however_leniently_it_loads():
    quantize_(model := mlp(), ROWS)
    with pytest.raises(RuntimeError, match=r"size mismatch for 0\.weight"):
        mlp().load_state_dict(state := model.state_dict(), strict=False)
    model.load_state_dict(state)
    assert "0.weight" in state


def test_a_hugging_face_model_reloads_as_the_manual_says_and_not_plainly(tmp_path):
    library, safetensors = pytest.importorskip("transformers"), pytest.importorskip("safetensors.torch")
    build, tokens = library.AutoModelForCausalLM.from_config, torch.arange(6)[None]
    quantize_(model := build(library.GPT2Config(vocab_size=96, n_embd=32, n_layer=1, n_head=2)).eval(), ROWS)
    model.save_pretrained(tmp_path / "plainly")
    with pytest.raises(RuntimeError, match="mismatch"):
        type(model).from_pretrained(tmp_path / "plainly")
    model.config.save_pretrained(tmp_path)
    safetensors.save_model(model, tmp_path / "model.safetensors")
    quantize_(other := build(library.AutoConfig.from_pretrained(tmp_path)).eval(), ROWS)
    safetensors.load_model(other, tmp_path / "model.safetensors")
    assert torch.equal(other(tokens).logits, model(tokens).logits)


def test_integers_are_no_input():
    model = nn.Sequential(nn.Linear(32, 8, bias=False))
    quantize_(model, QuantFormat("int8", (1, -1)))
    with pytest.raises(TypeError, match="takes floats"):
        model(torch.ones(2, 32, dtype=torch.int8))


def test_stacked_expert_weights_are_named_in_a_warning_unless_they_are_left_out():
    def model():
        experts = nn.ParameterDict({"up": torch.ones(4, 32, 8), "down": torch.ones(4, 8, 32)})
        others = nn.ParameterList([torch.ones(1, 8, 32)]), nn.Conv1d(4, 4, 16, bias=False)
        return nn.ModuleDict({"router": nn.Linear(32, 8, bias=False), "experts": experts, "x": nn.ModuleList(others)})

    with pytest.warns(UserWarning, match=r"skipped experts\.\w+, experts\.\w+, 73% of the model's") as caught:
        assert quantize_(model(), ROWS) == ["router"]
    assert [x.filename for x in caught] == [__file__]
    with warnings.catch_warnings(action="error"):
        assert quantize_(model(), ROWS, exclude="experts") == quantize_(model(), ROWS, include="router") == ["router"]
        with pytest.raises(UserWarning, match=r"skipped experts\.up, 36%"):
            quantize_(unchanged := model(), ROWS, exclude="*.down")
    assert type(unchanged.router) is nn.Linear
    with refused(ValueError, r"no layer to quantize.*experts\.\w+ \(stacked weights"):
        quantize_(model(), ROWS, include="experts")
