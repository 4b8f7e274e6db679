"""Two ranks on gloo, over loopback, that compile into one empty cache."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.exhaustive
def test_ddp_fsdp2_and_tensor_parallel_match_pytorchs_losses(tmp_path):
    variables = {"GLOO_SOCKET_IFNAME": "lo", "TILEWRIGHT_CACHE_DIR": str(tmp_path / "cache"), "OMP_NUM_THREADS": "1"}
    variables["CUDA_VISIBLE_DEVICES"] = ""
    command = [sys.executable, Path(__file__).with_name("distributed_steps.py")]
    ranks = [
        subprocess.Popen([*command, rank, tmp_path / "store"], env=os.environ | variables, stdout=subprocess.PIPE)
        for rank in "01"
    ]
    try:
        outputs = [rank.communicate(timeout=240)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0]
    for output in outputs:
        runs = json.loads(output.splitlines()[-1])
        assert list(runs) == ["data_parallel", "sharded", "tensor_parallel"]
        for name, run in runs.items():
            assert run["ours"] == pytest.approx(run["theirs"], rel=1e-5), name
            assert run["ours"][-1] < 0.9 * run["ours"][0], name
            assert {"aten::addmm", "aten::mm", "aten::gelu_backward", "aten::add_.Tensor"} <= run["served"].keys(), name
