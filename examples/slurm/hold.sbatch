#!/bin/sh
# Holds a cluster up until scancel or the time limit. Meanwhile, on the login node:
#   raybootstrap submit --launcher torch -- python examples/ddp/train.py
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --time=08:00:00

exec raybootstrap slurm
