# Eight-GPU servers with a module system, and one smaller machine.
name: on-prem
hosts:
  - gpu[01-03]
  - host: gpu04
    gpus: 4
gpus: 8
setup: |
  if type module >/dev/null 2>&1; then module load cuda; fi
network: 10.78.0.0/24
env:
  NCCL_IB_TC: 160
