"""An embedding table that is split over ranks, and the rows that each rank wants from each other."""

import numpy as np

ROWS, DIMENSIONS, LOOKUPS = 10_000, 64, 512


def shard_of(rank: int) -> np.ndarray:
    return np.random.default_rng(rank).standard_normal((ROWS, DIMENSIONS), dtype=np.float32)


def wanted_rows(rank: int, size: int) -> np.ndarray:
    return np.random.default_rng([rank, size]).integers(ROWS, size=(size, LOOKUPS))


def check(rank: int, wanted: np.ndarray, received: np.ndarray) -> str:
    for owner, rows in enumerate(wanted):
        np.testing.assert_array_equal(received[owner], shard_of(owner)[rows])
    return f"rank {rank} got the right {wanted.size} embeddings from {len(wanted)} shards"
