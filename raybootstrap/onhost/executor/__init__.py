"""Runs a job's processes on one host."""
