import os

# Test hosts share their cores.
os.environ["OMP_NUM_THREADS"] = "1"

import numpy as np
from mpi4py import MPI
from steps import median_step_in_turns

weights, inputs = (np.random.default_rng(0).standard_normal((rows, 256), np.float32) for rows in (256, 2048))


def step():
    gradient = inputs.T @ np.tanh(inputs @ weights) / len(inputs)
    MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, gradient)
    weights[:] -= 0.01 * gradient


seconds = median_step_in_turns(step)
if MPI.COMM_WORLD.rank == 0:
    print("step", seconds)
