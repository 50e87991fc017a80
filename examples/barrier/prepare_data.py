"""Ranks agree on a seed, each prepares a shard, and none goes on until all are done. No torch is needed.

raybootstrap submit --launcher torch -- python examples/barrier/prepare_data.py
"""

import random
import socket

from raybootstrap.job import all_gather, barrier, broadcast

seed = broadcast(random.randrange(10**9))
hosts = all_gather(socket.gethostname())
for epoch in range(3):
    shard = random.Random(seed + epoch).sample(range(1000), 10)
    barrier("epoch", timeout=120)
    assert all_gather(shard) == [shard] * len(hosts)
print(f"seed {seed} on {' '.join(hosts)}")
