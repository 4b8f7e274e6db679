"""Reductions, softmax, norms, NLL loss and embedding. A `sum` or `mean` of everything arrives as one over axes."""

from tilewright.torch.takeover.entries import Entry
from tilewright.torch.takeover.families import indexed, norms
from tilewright.torch.takeover.families import reductions as r
from tilewright.torch.takeover.families.reductions import reduction

ENTRIES = [
    reduction("sum.dim_IntList", "sum", r.total),
    reduction("prod", "prod", r.total),
    reduction("prod.dim_int", "prod", r.total),
    reduction("mean.dim", "mean", r.average),
    reduction("amax", "amax", r.same),
    reduction("amin", "amin", r.same),
    reduction("max", "amax", r.same),
    reduction("min", "amin", r.same),
    reduction("max.dim", "max", r.value_and_position),
    reduction("min.dim", "min", r.value_and_position),
    reduction("argmax", "argmax", r.position),
    reduction("argmin", "argmin", r.position),
    *(reduction(f"any{overload}", "any", r.truth, r.read_truth) for overload in ("", ".dim", ".dims")),
    *(reduction(f"all{overload}", "all", r.truth, r.read_truth) for overload in ("", ".dim", ".dims")),
    reduction("var.correction", "var", r.same_float, r.read_spread),
    reduction("std.correction", "std", r.same_float, r.read_spread),
    reduction("var_mean.correction", "var", r.two_floats, r.read_spread),
    reduction("std_mean.correction", "std", r.two_floats, r.read_spread),
    reduction("linalg_vector_norm", "norm", r.same_float, r.read_norm),
    reduction("logsumexp", "logsumexp", r.same_float, r.read_logsumexp),
    norms.softmax("_softmax", "softmax"),
    norms.softmax("_log_softmax", "log_softmax"),
    norms.softmax_backward("_softmax_backward_data", "softmax_backward"),
    norms.softmax_backward("_log_softmax_backward_data", "log_softmax_backward"),
    Entry("native_layer_norm", norms.read_layer_norm, norms.prepare_layer_norm),
    Entry("native_layer_norm_backward", norms.read_layer_norm_backward, norms.prepare_norm_backward),
    Entry("_fused_rms_norm", norms.read_rms_norm, norms.prepare_rms_norm),
    Entry("_fused_rms_norm_backward", norms.read_rms_norm_backward, norms.prepare_norm_backward),
    Entry("nll_loss_forward", indexed.read_loss, indexed.prepare_loss),
    Entry("nll_loss_backward", indexed.read_loss_backward, indexed.prepare_loss_backward),
    Entry("embedding", indexed.read_embedding, indexed.prepare_embedding),
]
