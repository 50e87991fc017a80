"""DeepSpeed ZeRO-3 as a plain class: one instance is one rank. Run as a script, it is launched by torch.

raybootstrap submit --working-dir examples/deepspeed --launcher torch -- python zero3.py
"""

CONFIG = {
    "train_micro_batch_size_per_gpu": 32,
    # torch's own Adam, so that no optimizer extension has to be compiled.
    "optimizer": {"type": "Adam", "params": {"lr": 0.003, "torch_adam": True}},
    "zero_optimization": {
        "stage": 3,
        "stage3_param_persistence_threshold": 0,
        "reduce_bucket_size": 500_000,
        "stage3_prefetch_bucket_size": 500_000,
    },
}


class Learner:
    def __init__(self) -> None:
        import deepspeed
        import torch

        # On CPUs, DeepSpeed would spend minutes compiling a kernel that serves only ranks on one host.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        # This reads RANK, WORLD_SIZE, LOCAL_RANK and MASTER_ADDR, which are already right.
        deepspeed.init_distributed("nccl" if torch.cuda.is_available() else "gloo")
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(64, 512), torch.nn.ReLU(), torch.nn.Linear(512, 1))
        self.engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=CONFIG)
        torch.manual_seed(self.engine.global_rank + 1)

    def train(self, steps: int) -> str:
        import torch

        losses = []
        for _ in range(steps):
            inputs = torch.randn(32, 64, device=self.engine.device)
            loss = (self.engine(inputs) - inputs[:, :4].sum(1, keepdim=True)).square().mean()
            self.engine.backward(loss)
            self.engine.step()
            losses.append(loss.item())
        held = sum(parameter.ds_tensor.numel() for parameter in self.engine.parameters())
        whole = sum(parameter.ds_numel for parameter in self.engine.parameters())
        rank = self.engine.global_rank
        return f"rank {rank} holds {held} of {whole} parameters; loss {losses[0]:.3f} -> {losses[-1]:.3f}"


if __name__ == "__main__":
    import torch.distributed

    print(Learner().train(steps=30))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
