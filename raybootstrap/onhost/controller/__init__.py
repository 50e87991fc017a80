"""Runs a job, from the head."""
