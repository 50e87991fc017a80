"""An all-to-all exchange of embedding shards on CPU, with mpi4py.

raybootstrap submit --launcher mpi -- python examples/mpi/exchange.py
"""

import numpy as np
from mpi4py import MPI
from shards import DIMENSIONS, LOOKUPS, check, shard_of, wanted_rows

world = MPI.COMM_WORLD
wanted = wanted_rows(world.rank, world.size)
asked = np.empty_like(wanted)
world.Alltoall(wanted, asked)
received = np.empty((world.size, LOOKUPS, DIMENSIONS), np.float32)
world.Alltoall(shard_of(world.rank)[asked], received)
print(check(world.rank, wanted, received))
