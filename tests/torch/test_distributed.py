"""Two ranks on gloo, over loopback, that compile into one empty cache."""

from pathlib import Path

import pytest

from support.ranks import two_ranks


@pytest.mark.exhaustive
def test_ddp_fsdp2_and_tensor_parallel_match_pytorchs_losses(tmp_path):
    for runs in two_ranks(Path(__file__).with_name("distributed_steps.py"), tmp_path):
        assert list(runs) == ["data_parallel", "sharded", "tensor_parallel"]
        for name, run in runs.items():
            assert run["ours"] == pytest.approx(run["theirs"], rel=1e-5), name
            assert run["ours"][-1] < 0.9 * run["ours"][0], name
            assert {"aten::addmm", "aten::mm", "aten::gelu_backward", "aten::add_.Tensor"} <= run["served"].keys(), name
