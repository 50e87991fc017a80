import torch.distributed as dist
from steps import median_step

from raybootstrap.job import barrier

dist.init_process_group("gloo")
ours, gloo = median_step(barrier), median_step(dist.barrier)
if dist.get_rank() == 0:
    print("ours", ours, "gloo", gloo)
dist.barrier()
dist.destroy_process_group()
