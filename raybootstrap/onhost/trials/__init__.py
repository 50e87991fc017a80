"""Runs the collective test in any group of ranks."""
