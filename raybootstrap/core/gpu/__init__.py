"""Reads what nvidia-smi says, and judges it."""
