"""CUDA for test hosts: the real NCCL library connects, logs and fails, and the CPU does the arithmetic."""
