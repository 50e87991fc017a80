"""The same exchange without MPI: gloo, inside a WorkerGroup.

raybootstrap submit --working-dir examples/mpi -- python exchange_on_gloo.py
"""

from shards import DIMENSIONS, LOOKUPS, check, shard_of, wanted_rows

from raybootstrap.job import WorkerGroup


class EmbeddingShard:
    def exchange(self) -> str:
        import torch
        import torch.distributed as dist

        dist.init_process_group("gloo")
        rank, size = dist.get_rank(), dist.get_world_size()
        wanted = torch.from_numpy(wanted_rows(rank, size))
        asked = torch.empty_like(wanted)
        dist.all_to_all_single(asked, wanted)
        received = torch.empty(size, LOOKUPS, DIMENSIONS)
        dist.all_to_all_single(received, torch.from_numpy(shard_of(rank))[asked])
        return check(rank, wanted.numpy(), received.numpy())


if __name__ == "__main__":
    with WorkerGroup(EmbeddingShard, use_gpus=False) as group:
        print("\n".join(group.call("exchange")))
