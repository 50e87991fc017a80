import os
import sys

import torch
import torch.distributed as dist

on_gpus = "nccl" in sys.argv
if on_gpus:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if on_gpus else "gloo")
total = torch.ones(1, device="cuda" if on_gpus else "cpu")
dist.all_reduce(total)
assert total.item() == dist.get_world_size()
dist.barrier()
dist.destroy_process_group()
