"""Runs a script as two ranks on gloo, over loopback, that compile into one empty cache."""

import json
import os
import subprocess
import sys

import torch
import torch.distributed as distributed
from torch.distributed.device_mesh import init_device_mesh


def two_ranks(script, folder):
    """Returns what each rank gave to `serve_rank`."""
    variables = {"GLOO_SOCKET_IFNAME": "lo", "TILEWRIGHT_CACHE_DIR": str(folder / "cache"), "OMP_NUM_THREADS": "1"}
    variables |= {
        "CUDA_VISIBLE_DEVICES": "",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    commands = [[sys.executable, "-P", script, rank, folder / "store"] for rank in "01"]
    ranks = [subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.PIPE) for command in commands]
    try:
        outputs = [rank.communicate(timeout=240)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0]
    return [json.loads(output.splitlines()[-1]) for output in outputs]


def descend(model, loss_of, rate, steps):
    """Takes steps of SGD on `loss_of()`, and returns the losses."""
    optimizer, history = torch.optim.SGD(model.parameters(), lr=rate, foreach=False), []
    for _ in range(steps):
        loss = loss_of()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        history.append(loss.item())
    return history


def serve_rank(work):
    """Is the body of such a script. It prints `work(mesh, rank)` as JSON, and ends the process."""
    rank, store = int(sys.argv[1]), sys.argv[2]
    distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    outcome = work(init_device_mesh("cpu", (2,)), rank)
    distributed.destroy_process_group()
    print(json.dumps(outcome), flush=True)
    os._exit(0)  # A gloo thread that drops a tensor while Python shuts down aborts the process.
