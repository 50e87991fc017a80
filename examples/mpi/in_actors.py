"""The same exchange among live Ray actors, which keep their shards and their communicator from call to call.

raybootstrap submit --working-dir examples/mpi -- python in_actors.py
"""

import numpy as np
from shards import DIMENSIONS, LOOKUPS, check, shard_of, wanted_rows

from raybootstrap.job import WorkerGroup


class Table:
    def __init__(self) -> None:
        # Not at the top, where it would start MPI in the driver too.
        from mpi4py import MPI

        self.world = MPI.COMM_WORLD
        self.shard = shard_of(self.world.rank)

    def look_up(self) -> str:
        wanted = wanted_rows(self.world.rank, self.world.size)
        asked = np.empty_like(wanted)
        self.world.Alltoall(wanted, asked)
        received = np.empty((self.world.size, LOOKUPS, DIMENSIONS), np.float32)
        self.world.Alltoall(self.shard[asked], received)
        return check(self.world.rank, wanted, received)


with WorkerGroup(Table, use_gpus=False, mpi=True) as table:
    for _ in range(2):
        print("\n".join(table.call("look_up")))
