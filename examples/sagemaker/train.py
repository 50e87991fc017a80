"""Fits a line on all ranks, and saves it where SageMaker collects the model."""

import argparse
import os

import torch
import torch.distributed as dist

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--learning-rate", type=float, default=0.1)
options = parser.parse_args()

device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if torch.cuda.is_available() else torch.device("cpu")
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
torch.manual_seed(dist.get_rank())
inputs = torch.randn(256, 8, device=device)
weights = torch.zeros(8, device=device, requires_grad=True)
for _ in range(options.steps):
    loss = (inputs @ weights - inputs.sum(1)).square().mean()
    (gradient,) = torch.autograd.grad(loss, weights)
    dist.all_reduce(gradient)
    weights.data -= options.learning_rate * gradient / dist.get_world_size()
print(f"{os.environ['SM_CURRENT_HOST']}: loss {loss:.4f} after {options.steps} steps on {dist.get_world_size()} ranks")
if dist.get_rank() == 0:
    torch.save(weights, os.path.join(os.environ["SM_MODEL_DIR"], "model.pt"))
dist.barrier()
dist.destroy_process_group()
