import ctypes
import os

import torch
import torch.distributed as dist
from steps import median_step_in_turns

# By chance of the heap's layout, glibc returns each step's tensors to the kernel in some runs, at a cost of 10%.
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 1 << 30)
ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 24)
# Test hosts share their cores.
torch.set_num_threads(1)
dist.init_process_group("gloo")
weights, inputs = torch.randn(256, 256, requires_grad=True), torch.randn(2048, 256)
os.makedirs("saved", exist_ok=True)
torch.save(weights, f"saved/rank-{dist.get_rank()}.pt")


def step():
    (gradient,) = torch.autograd.grad((inputs @ weights).tanh().square().mean(), weights)
    dist.all_reduce(gradient)
    weights.data -= 0.01 * gradient


seconds = median_step_in_turns(step)
if dist.get_rank() == 0:
    print("step", seconds)
dist.barrier()
dist.destroy_process_group()
