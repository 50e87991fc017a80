"""Endless all-reduces on gloo. Rank 0 writes down when each ended, and on which hosts.

stamps.py FILE [WORKERS]    with WORKERS, as a Ray Train driver

With SAVE_MIB set, the ranks first save that much between them, or load what they saved before.
"""

import os
import socket
import sys
import time

import torch
import torch.distributed as dist


def save_or_load(mebibytes):
    shard = f"step-1/rank-{dist.get_rank()}.pt"
    if os.environ["RAYBOOTSTRAP_ATTEMPT"] == "0":
        os.makedirs("step-1", exist_ok=True)
        torch.save(torch.rand((mebibytes << 18) // dist.get_world_size()), shard)
    else:
        torch.load(shard, mmap=True)


def train(config):
    if mebibytes := int(os.environ.get("SAVE_MIB", 0)):
        save_or_load(mebibytes)
    hosts = [None] * dist.get_world_size()
    dist.all_gather_object(hosts, socket.gethostname())
    while True:
        dist.all_reduce(torch.ones(1))
        if dist.get_rank() == 0:
            with open(config["file"], "a") as stamps:
                print(time.time(), *hosts, file=stamps)
        time.sleep(0.2)


if sys.argv[2:]:
    from ray.train import FailureConfig, RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    TorchTrainer(
        train,
        train_loop_config={"file": sys.argv[1]},
        scaling_config=ScalingConfig(num_workers=int(sys.argv[2]), placement_strategy="STRICT_SPREAD"),
        run_config=RunConfig(storage_path="/opt/shared/runs", failure_config=FailureConfig(max_failures=-1)),
    ).fit()
else:
    dist.init_process_group("gloo")
    train({"file": sys.argv[1]})
