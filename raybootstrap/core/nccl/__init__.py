"""Reads what NCCL says."""
