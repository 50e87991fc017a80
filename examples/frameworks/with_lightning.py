"""A stock Lightning script.

raybootstrap submit --launcher torch -- python examples/frameworks/with_lightning.py
"""

import os

import lightning
import torch


class Regression(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.linear = torch.nn.Linear(8, 1)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        loss = torch.nn.functional.mse_loss(self.linear(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1)


torch.manual_seed(0)
inputs = torch.randn(512, 8)
data = torch.utils.data.TensorDataset(inputs, inputs.sum(1, keepdim=True))
# As under torchrun, Lightning wants to be told the shape of the job.
shape = {"num_nodes": int(os.environ["GROUP_WORLD_SIZE"]), "devices": int(os.environ["LOCAL_WORLD_SIZE"])}
quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
trainer = lightning.Trainer(strategy="ddp", max_epochs=3, **shape, **quiet)
trainer.fit(Regression(), torch.utils.data.DataLoader(data, batch_size=16))
if trainer.is_global_zero:
    print(f"{trainer.world_size} processes, loss {trainer.callback_metrics['loss']:.4f}")
trainer.strategy.barrier()
