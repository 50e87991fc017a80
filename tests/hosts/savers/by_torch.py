"""Saves with torch alone, in the way that its argument names."""

import os
import sys
import time
from pathlib import Path

import common
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

way = sys.argv[1]
if way == "dcp-back-to-back":
    # A disk so slow that each save lasts until the next is due.
    os.fsync = lambda descriptor: time.sleep(4)
dist.init_process_group("gloo")
rank, side = dist.get_rank(), dist.new_group(backend="gloo")
network = torch.nn.parallel.DistributedDataParallel(common.model())
optimizer = torch.optim.SGD(network.parameters(), lr=0.01)
state, pending = {"model": network.state_dict(), "step": torch.tensor(0)}, None
file = {"one-file": "ckpt.pt", "loose-shards": f"runs/shard{rank}.pth.tar"}.get(way)
if file and os.path.exists(file):
    state = torch.load(file)
    network.load_state_dict(state["model"])
elif folder := max(Path().glob("out/*"), default=None):
    dcp.load(state, checkpoint_id=folder)
print("starts at step", int(state["step"]))

for step in range(int(state["step"]) + 1, common.STEPS + 1):
    optimizer.zero_grad()
    common.loss(network, step, rank).backward()
    optimizer.step()
    state = {"model": network.state_dict(), "step": torch.tensor(step)}
    if step % common.EVERY:
        continue
    if way in ("dcp-async", "dcp-back-to-back"):
        if pending:
            pending.result()
        pending = dcp.async_save(state, checkpoint_id=f"out/step-{step}", process_group=side)
    elif way == "dcp-one-folder":
        dcp.save(state, checkpoint_id="out/last")
    elif way == "loose-shards" or rank == 0:
        Path(file).parent.mkdir(exist_ok=True)
        torch.save(state, file)
if pending:
    pending.result()
common.report(network)
dist.destroy_process_group()
