"""A stock Hugging Face Accelerate script. Either launcher runs it:

raybootstrap submit --launcher torch -- python examples/frameworks/with_accelerate.py
raybootstrap submit --launcher node -- sh examples/frameworks/torchrun.sh examples/frameworks/with_accelerate.py
"""

import torch
from accelerate import Accelerator

accelerator = Accelerator(cpu=not torch.cuda.is_available())
torch.manual_seed(0)
inputs = torch.randn(512, 8)
data = torch.utils.data.TensorDataset(inputs, inputs.sum(1, keepdim=True))
model = torch.nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
model, optimizer, loader = accelerator.prepare(model, optimizer, torch.utils.data.DataLoader(data, batch_size=16))
for _ in range(3):
    for features, targets in loader:
        loss = torch.nn.functional.mse_loss(model(features), targets)
        optimizer.zero_grad()
        accelerator.backward(loss)
        optimizer.step()
accelerator.print(f"{accelerator.num_processes} processes, loss {loss.item():.4f}")
accelerator.wait_for_everyone()
accelerator.end_training()
