# The folder of this file is shipped, and the command runs in it.
name: rl
command: >
  python train.py
  --steps 30
  --lr 0.3
timeout: 20m
