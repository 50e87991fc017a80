"""Trains a small classifier with DistributedDataParallel. It runs the same under torchrun.

    raybootstrap submit --launcher torch -- python examples/ddp/train.py

Rank 0 keeps a checkpoint, so with --max-restarts a new attempt goes on where the last one ended.
"""

import argparse
import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def spirals(count: int, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Points on three interleaved arms, which no straight line can part."""
    generator = torch.Generator().manual_seed(seed)
    arm = torch.randint(3, (count,), generator=generator)
    radius = torch.rand(count, generator=generator) * 0.9 + 0.1
    angle = arm * 2 * torch.pi / 3 + radius * 5 + torch.randn(count, generator=generator) * 0.15
    return torch.stack([radius * angle.cos(), radius * angle.sin()], dim=1), arm


def resume(path: Path, model: nn.Module, optimizer: torch.optim.Optimizer) -> int:
    """Rank 0 hands its checkpoint to the rest, so the hosts need no shared folder."""
    box = [torch.load(path, map_location="cpu") if dist.get_rank() == 0 and path.exists() else None]
    dist.broadcast_object_list(box)
    if not box[0]:
        return 0
    model.load_state_dict(box[0]["model"])
    optimizer.load_state_dict(box[0]["optimizer"])
    return box[0]["step"]


def save(path: Path, model: nn.Module, optimizer: torch.optim.Optimizer, step: int) -> None:
    draft = path.with_suffix(".part")
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, draft)
    draft.replace(path)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--checkpoint", type=Path, default=Path("checkpoint.pt"))
    options = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    stop_requests: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: stop_requests.append(number))

    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3))
    model = DistributedDataParallel(layers.to(device))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    done = resume(options.checkpoint, model, optimizer)
    if rank == 0:
        print(f"{size} ranks on {dist.get_backend()}, from step {done}")

    for step in range(done + 1, options.steps + 1):
        points, arms = spirals(128, seed=step * size + rank)
        loss = nn.functional.cross_entropy(model(points.to(device)), arms.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step == 1 or step % 25 == 0:
            # Ranks agree on whether to stop, so that none is left waiting in a collective.
            totals = torch.tensor([loss.item() / size, len(stop_requests)], device=device)
            dist.all_reduce(totals)
            if rank == 0:
                save(options.checkpoint, model, optimizer, step)
                print(f"step {step} loss {totals[0]:.4f}")
            if totals[1]:
                break

    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
