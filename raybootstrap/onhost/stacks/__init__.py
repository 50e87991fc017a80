"""Reads the stacks of a running job."""
