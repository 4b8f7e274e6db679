"""The fused head and loss of `optimize_`, and whatever reads the logits afterwards."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F

import tilewright as tw

pytest.importorskip("transformers")

from tilewright.transformers.blocks import embedding
from tilewright.transformers.deferred import logits
from tilewright.transformers.deferred.kept_operands import KeptOperands

from support.tiny_models import Trio, tiny_model


@pytest.fixture
def computed(monkeypatch):
    """Gets an item each time that deferred logits are computed."""
    calls, compute = [], KeptOperands.logits
    monkeypatch.setattr(KeptOperands, "logits", lambda kept: calls.append(1) or compute(kept))
    return calls


def trio_of(device, name="llama", dtype=None, **changes):
    """Only the head and the embedding are optimized."""
    model = tiny_model(name, **{"num_hidden_layers": 1, "tie_word_embeddings": True} | changes)
    ends = model.get_output_embeddings(), model.get_input_embeddings()
    return Trio(model, device, dtype, include=[name for name, x in model.named_modules() if x in ends])


def output_of(trio, model, **inputs):
    return model(**trio.batch(model) | inputs)


def assert_close(found, expected):
    tolerance = 1e-5 if found.is_cpu else 3e-2
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", {}),
        ("llama", {"tie_word_embeddings": False}),
        ("gemma2", {}),
        ("bert", {}),
        ("gpt2", {}),
        ("granite", {"logits_scaling": 3.0}),
        ("cohere", {"logit_scale": 0.3}),
    ],
)
def test_the_models_own_loss_computes_no_logits(name, changes, device, computed):
    trio = trio_of(device, name, **changes)
    labels = trio.tokens.masked_fill(trio.tokens % 3 == 0, -100)
    trio.compare(input_ids=trio.tokens % 7, labels=labels)
    ours, eager = (output_of(trio, model) for model in (trio.ours, trio.eager))
    assert "head and loss" in trio.report.replaced.values() and not computed
    assert [(x.shape, x.dtype, x.requires_grad) for x in ours[:2]] == [(x.shape, x.dtype, True) for x in eager[:2]]
    assert_close(ours.logits, eager.logits)
    trio.compare(lambda model: [(x := output_of(trio, model)).loss + x.logits.float().square().mean()])


def test_micro_batches_add_up_to_one_batch(device, computed):
    trio = trio_of(device)
    tokens, labels = trio.tokens[:2], torch.full_like(trio.tokens[:2], -100)
    labels[0, 3:5], labels[1, 2:8] = tokens[0, 3:5], tokens[1, 2:8]

    def loss(model):
        if model is not trio.ours:
            return [model(tokens, labels=labels).loss]
        return [sum(model(x[None], labels=y[None], num_items_in_batch=8).loss for x, y in zip(tokens, labels))]  # noqa: B905

    trio.compare(loss)
    assert not computed


def deferred(x, weight):
    (kept := KeptOperands(x, weight, None)).watch()
    return logits.deferred_linear(kept, lambda: (x, weight, None))


def unreduced(x, weight, target):
    return F.cross_entropy(deferred(x, weight).float(), target, reduction="none")


def test_each_row_has_a_weight_of_its_own(device, computed):
    x, weight = torch.ones(4, 8, device=device), torch.zeros(4, 8, device=device, requires_grad=True)
    target, factors = torch.tensor([[-100, 1, 2, 3], [0, 1, 2, 5]], device=device)
    (unreduced(x, weight, target) * factors).sum().backward()
    assert weight.grad[:, 0].tolist() == pytest.approx([2, 1, 0, -3], abs=1e-6) and not computed


def test_thousands_of_rows_are_added_in_float32(device, computed):
    x, weight = (torch.ones(n, 8, device=device, dtype=torch.bfloat16) for n in (4096, 4))
    unreduced(x, weight.requires_grad_(), torch.zeros(4096, device=device, dtype=torch.int64)).sum().backward()
    assert weight.grad[:, 0].tolist() == [-3072, 1024, 1024, 1024] and not computed


def written(x):
    doubled, rows = x * 2, x.view(-1, 50)
    x[..., 3] = -4
    return rows + doubled.view(-1, 50)


class Reversed(torch.autograd.Function):
    forward, backward = staticmethod(lambda _, x: x.clone()), staticmethod(lambda _, x: -x)


@pytest.mark.parametrize(
    ("change", "settings", "is_fused"),
    [
        (lambda x: x[..., :-1, :].contiguous(), {"ignore_index": 5}, True),
        (lambda x: x[1:, ::2].to(x.device, torch.float32), {"reduction": "sum"}, True),
        (lambda x: 0.5 * x[1].unsqueeze(0), {"reduction": "none"}, True),
        (lambda x: (x / 3).tanh() * -2, {}, True),
        (lambda x: x.float(), {"label_smoothing": 0.1}, True),
        (lambda x: x.double(), {}, False),
        (lambda x: x[..., :40], {}, False),
        (lambda x: x.tanh().tanh(), {}, False),
        (lambda x: x * 0 + x.detach(), {}, False),
        (written, {}, False),
        (Reversed.apply, {}, False),
    ],
)
def test_a_loss_of_the_users_own(change, settings, is_fused, device, computed):
    def loss(logits, labels, **_):
        rows = change(logits).flatten(0, -2)
        return F.cross_entropy(rows, labels.flatten()[: len(rows)] % 9, **settings)

    trio = trio_of(device)
    for model in trio:
        model.loss_function = loss
    trio.compare()
    assert (
        bool(computed) != is_fused and output_of(trio, trio.ours).loss.dtype is output_of(trio, trio.eager).loss.dtype
    )


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_the_logits_survive_what_is_done_to_outputs(mode, device, computed):
    accelerate = pytest.importorskip("accelerate")
    trio = trio_of(device, dtype=torch.bfloat16)
    with mode():
        outputs = accelerate.utils.convert_to_fp32(output_of(trio, trio.ours))
        as_tuple, expected = output_of(trio, trio.ours, return_dict=False), output_of(trio, trio.eager).logits.float()
    assert outputs.logits.dtype is torch.float32 and not computed
    found = [outputs.logits, as_tuple[1].float(), pickle.loads(pickle.dumps(outputs.logits))]
    found += copy.deepcopy(outputs.logits), torch.from_numpy(outputs.logits.detach().cpu().numpy()).to(device)
    for x in found:
        torch.testing.assert_close(x, expected, rtol=0.02, atol=0.02)
    assert "logits=tensor([[[" in repr(outputs) and len(computed) == 2


def test_a_compiled_function_reads_the_logits(device):
    trio, function = trio_of(device), torch.compile(lambda x: x.float().sin().mean(), backend="eager")
    trio.compare(lambda model: [function(output_of(trio, model).logits)])


@pytest.mark.parametrize("length", [2, 12])
def test_the_logits_are_those_of_the_weights_before_a_step(length, device):
    trio = trio_of(device)
    trio.tokens = trio.tokens[:, :length].contiguous()
    optimizer = torch.optim.AdamW(trio.ours.parameters(), lr=1.0, fused=True)
    outputs = output_of(trio, trio.ours, output_hidden_states=True)
    outputs.loss.backward()
    optimizer.step()
    outputs.hidden_states[-1].data.zero_()
    assert_close(outputs.logits, output_of(trio, trio.eager).logits)


@pytest.mark.parametrize(
    "change", [lambda w: w.detach().neg_(), lambda w: w.data[7, 3].add_(1), lambda w: w.untyped_storage().resize_(0)]
)
def test_logits_of_a_changed_weight_are_refused(change, device):
    trio = trio_of(device)
    outputs = output_of(trio, trio.ours)
    change(trio.ours.lm_head.weight)
    with pytest.raises(tw.Error, match=r"has since changed or been freed.*exclude="):
        outputs.logits.argmax()


@pytest.mark.parametrize("length", [2, 12])
def test_a_weight_that_changes_before_the_backward_pass_is_noticed(length, device):
    trio = trio_of(device)
    trio.tokens = trio.tokens[:, :length].contiguous()
    outputs = output_of(trio, trio.ours)
    trio.ours.lm_head.weight.data[7, 3] += 1
    outputs.loss.backward()
    with pytest.raises(tw.Error, match="has since changed"):
        outputs.logits.argmax()


def test_what_is_kept_of_the_logits_holds_no_weight_and_no_graph(device):
    trio, inputs = trio_of(device), []
    trio.ours.model.norm.register_forward_hook(lambda _, __, x: inputs.append(weakref.ref(x)))
    outputs = output_of(trio, trio.ours)
    kept, detached = weakref.ref(outputs.logits.recipe.kept), outputs.logits.detach()
    del outputs
    assert inputs[0]() is None and kept() is not None
    row = detached[0, -1].clone()
    assert type(row) is torch.Tensor and kept() is None
    with torch.no_grad():
        assert output_of(trio, trio.ours).logits.recipe.kept._weight is None  # These logits are the smaller.


def test_the_gradient_of_the_logits_is_given_or_refused(device):
    trio, gradients = trio_of(device), []
    outputs = output_of(trio, trio.ours)
    for ask in (torch.Tensor.retain_grad, lambda x: x.register_hook(print), lambda x: torch.autograd.grad(x.sum(), x)):
        with pytest.raises(tw.Error, match="exclude="):
            ask(outputs.logits)
    for model in (trio.ours, trio.eager):
        model.lm_head.register_forward_hook(lambda _, __, x: x.register_hook(gradients.append) and None)
        output_of(trio, model).loss.backward()
    assert_close(*gradients)


def test_nothing_outlives_the_outputs(device):
    trio = trio_of(device, "gemma2")
    gc.disable()
    try:
        outputs = output_of(trio, trio.ours)
        head, loss = weakref.ref(outputs.logits.recipe.kept), outputs.loss
        del outputs
        loss.backward()
        assert head() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.exhaustive_on_host)])
def test_autocast_over_float32_weights_with_a_loss_scale(dtype, device, computed):
    trio = trio_of(device, "bert", torch.float32)

    def loss(model):
        with torch.autocast(device, dtype, enabled=model is not trio.exact):
            found = output_of(trio, model).loss
        assert found.dtype is torch.float32
        return [found * 1024, found]

    trio.dtype = dtype
    trio.compare(loss)
    assert not computed


def test_a_frozen_head_has_no_gradient(device, computed):
    trio = trio_of(device)
    for model in trio:
        model.lm_head.requires_grad_(False)
    trio.compare()
    assert trio.ours.lm_head.weight.grad is None and not computed


@pytest.mark.parametrize("is_tied", [True, False])
def test_an_embedding_adds_its_rows_to_any_gradient_of_the_heads(device, monkeypatch, is_tied):
    trio, calls, add_rows = trio_of(device, tie_word_embeddings=is_tied), [], embedding.add_rows
    monkeypatch.setattr(embedding, "add_rows", lambda *arguments: calls.append(1) or add_rows(*arguments))
    for tokens in (trio.tokens, trio.tokens % 3, torch.ones_like(trio.tokens)):  # Token 0 is the padding.
        trio.compare(input_ids=tokens)
    trio.compare(lambda model: [output_of(trio, model, output_hidden_states=True).hidden_states[-1][..., :9]])
    assert len(calls) == 4


def test_without_labels_the_logits_are_plain(device):
    trio = trio_of(device)
    assert type(trio.ours(trio.tokens).logits) is torch.Tensor
    trio.compare(lambda model: [model(trio.tokens).logits])


def test_a_head_of_another_kind_is_left_alone(device):
    class Doubled(torch.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = tiny_model("llama", num_hidden_layers=1)
    model.lm_head.__class__ = Doubled
    trio = Trio(model, device, include="lm_head")
    assert trio.report.skipped["lm_head"] == "it is a Doubled, and not a plain linear layer"
    trio.compare()


def test_the_trainer_evaluates_with_the_logits(tmp_path):
    pytest.importorskip("accelerate")
    from transformers import Trainer, TrainingArguments

    trio, settings = trio_of("cpu"), TrainingArguments(tmp_path, use_cpu=True, per_device_eval_batch_size=2)
    examples = [{"input_ids": x, "labels": x} for x in trio.tokens]
    ours, eager = (Trainer(model, settings).predict(examples) for model in (trio.ours, trio.eager))
    assert ours.predictions == pytest.approx(eager.predictions, abs=1e-5)
    assert ours.metrics["test_loss"] == pytest.approx(eager.metrics["test_loss"])


@pytest.mark.gpu
def test_data_parallel_gathers_the_logits():
    trio = trio_of("cuda")
    trio.compare(lambda model: [torch.nn.parallel.gather([output_of(trio, model).logits] * 2, 0)])


@pytest.mark.gpu
def test_a_graph_refuses_logits_that_its_replays_would_not_follow():
    trio, graph = trio_of("cuda"), torch.cuda.CUDAGraph()
    head, x = trio.ours.lm_head, torch.randn(8, 64, device="cuda", dtype=torch.bfloat16)

    def step():
        found = deferred(x, head.weight)
        return found, F.cross_entropy(found.float(), trio.tokens[0, :8])

    with torch.no_grad():
        step()
        with torch.cuda.graph(graph):
            found, loss = step()
        x.mul_(3)
        graph.replay()
        assert_close(loss, F.cross_entropy(head(x).float(), trio.tokens[0, :8]))
    with pytest.raises(tw.Error, match="CUDA graph"):
        found.sum()


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_a_wrappers_walk_over_the_outputs_computes_nothing(wrapper, tmp_path, monkeypatch, computed):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    trio = trio_of("cpu")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        if wrapper == "ddp":
            model = torch.nn.parallel.DistributedDataParallel(trio.ours, find_unused_parameters=True)
        else:
            model = fully_shard(trio.ours, mesh=init_device_mesh("cpu", (1,)), reshard_after_forward=True)
        for share in (0, 1):
            pair = [x(input_ids=trio.tokens, labels=trio.tokens) for x in (model, trio.eager)]
            for outputs in pair:
                (outputs.loss + outputs.logits.square().mean() if share else outputs.loss).backward()
            assert len(computed) == 2 * share
            assert_close(pair[0].logits, pair[1].logits)
            gradient = trio.ours.lm_head.weight.grad
            assert_close(gradient if wrapper == "ddp" else gradient.full_tensor(), trio.eager.lm_head.weight.grad)
    finally:
        torch.distributed.destroy_process_group()
