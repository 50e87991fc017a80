"""A stock Ray Train script, with checkpoints. Nothing in it knows of raybootstrap.

    raybootstrap submit -- python examples/ray_train/train.py --storage /shared/runs --workers 4

--storage must be a folder that every host shares (`raybootstrap plan` lists them), or an s3:// address.
"""

import argparse
import tempfile
from pathlib import Path

import ray.train
import ray.train.torch
import torch
from ray.train import Checkpoint, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer


def train() -> None:
    context, device = ray.train.get_context(), ray.train.torch.get_device()
    torch.manual_seed(context.get_world_rank())
    inputs = torch.randn(256, 8, device=device)
    targets = inputs @ torch.arange(8.0, device=device).unsqueeze(1)
    model = ray.train.torch.prepare_model(torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    first = 0
    if last := ray.train.get_checkpoint():
        with last.as_directory() as folder:
            saved = torch.load(Path(folder, "model.pt"), map_location=device)
        model.load_state_dict(saved["model"])
        first = saved["epoch"] + 1
    for epoch in range(first, 2):
        for _ in range(25):
            loss = torch.nn.functional.mse_loss(model(inputs), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        with tempfile.TemporaryDirectory() as folder:
            checkpoint = None
            if context.get_world_rank() == 0:
                torch.save({"model": model.state_dict(), "epoch": epoch}, Path(folder, "model.pt"))
                checkpoint = Checkpoint.from_directory(folder)
            ray.train.report({"epoch": epoch, "loss": loss.item()}, checkpoint=checkpoint)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--storage", required=True)
    parser.add_argument("--name", help="a run of the same name goes on from its last checkpoint")
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args()
    scaling = ScalingConfig(num_workers=options.workers, use_gpu=torch.cuda.is_available())
    run = RunConfig(name=options.name, storage_path=options.storage)
    result = TorchTrainer(train, scaling_config=scaling, run_config=run).fit()
    print(f"final loss {result.metrics['loss']:.4f}, checkpoint {result.checkpoint.path}")
