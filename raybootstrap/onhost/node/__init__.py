"""This host's Ray node."""
