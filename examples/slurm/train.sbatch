#!/bin/sh
# From the root of the clone: sbatch examples/slurm/train.sbatch
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --time=01:00:00

# No srun: raybootstrap starts its own step on every node.
exec raybootstrap slurm --launcher torch -- python examples/ddp/train.py "$@"
